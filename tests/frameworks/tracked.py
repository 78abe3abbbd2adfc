"""Run a training script inside `artsync.track`. Usage: tracked.py SCRIPT DIR [FLAG...]"""

import runpy
import sys

import artsync

del sys.argv[0]
with artsync.track(sys.argv[1], resume=True, keep_last=2) as run:
    if run.checkpoint:
        print(f"Resuming from {run.checkpoint}", file=sys.stderr)
        sys.argv.append(f"--resume-from={run.checkpoint}")
    runpy.run_path(sys.argv[0], run_name="__main__")
