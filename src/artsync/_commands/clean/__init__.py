"""The `clean` command: frees disk space, after verifying that the archive has the same bytes."""
