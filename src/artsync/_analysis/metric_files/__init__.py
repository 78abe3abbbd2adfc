"""Parsers of the files to which trainers log their metrics."""
