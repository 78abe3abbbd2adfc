"""A directory beside its archive: loads the input of the planners, and executes their plans."""
