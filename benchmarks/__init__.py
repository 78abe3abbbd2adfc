"""Benchmarks of whole processes against local test servers. `make bench` runs all; `ONLY=weights` selects some."""
