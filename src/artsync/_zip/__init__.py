"""The zip format: a deterministic streaming writer, a range-based reader, and safe extraction."""
