"""One run that several machines write, each from its own disk.

Nodes use the same push and the same restore as a single machine. This package adds only membership (`group`,
`registration`, `admission`), the mapping of each node's paths to stored paths (`files`, `projection`, `shared_run`),
and the completeness of a checkpoint across nodes (`completeness`). `writer` and `reader` supply those to a push and
to a resume, and `duplicates` merges the heads that nodes create at the same time.
"""
