"""Explicit keys for what is stored or printed as JSON, so that renaming a Python field changes no byte."""
