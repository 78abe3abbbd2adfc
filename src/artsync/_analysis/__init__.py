"""Parses a run's config and metrics, and compares runs by them."""
