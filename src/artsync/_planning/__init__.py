"""Pure functions that decide what a push or a pull does. Nothing here reads a disk or a destination."""
