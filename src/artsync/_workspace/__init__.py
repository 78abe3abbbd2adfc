"""What is on disk: discovering, scanning and reading runs, their sync state, and whether they have finished."""
