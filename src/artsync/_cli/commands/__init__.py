"""One module for each command. A command function's docstring is its `--help` text.

The implementation is imported lazily, because `artsync --help` and shell completion load every module here.
"""
