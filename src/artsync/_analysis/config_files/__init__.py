"""Parsers of trainers' config files. None of them executes, imports or unpickles its input."""
