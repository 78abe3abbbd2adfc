"""Reads tables of metrics, for both the comparison of runs and the choice of the best checkpoint."""
