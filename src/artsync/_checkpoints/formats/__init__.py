"""The readers, which find checkpoint components in a directory, and the probes, which check each format's bytes."""
