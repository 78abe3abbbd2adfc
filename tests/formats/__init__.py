"""Tests of stored and printed keys, and the generator of the fixtures in data/releases."""
