"""One module for each operation. Each takes its locks, loads its input, plans, and executes the plan."""
