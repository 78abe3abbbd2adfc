"""A trainer that takes one step for each line of stdin, until EOF. On SIGTERM it saves and exits with 0."""

import argparse
import io
import os
import random
import re
import shutil
import signal
import sys
import zipfile
from pathlib import Path


def save_checkpoint(run, step, size=2000, keep_count=None, as_directory=False):
    """Log a row and save the checkpoint of `step` in `run`. With `keep_count`, delete the older checkpoints."""
    run = Path(run)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), b"\x80\x02}q\x00.")
        archive.writestr(zipfile.ZipInfo("archive/data/0"), random.Random(step).randbytes(size))
    path = run / (f"ckpt-{step}/model.pt" if as_directory else f"ckpt-{step}.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(run / "metrics.csv", "a") as log:
        if log.tell() == 0:
            log.write("step,loss\n")
        log.write(f"{step},{1 / step:.3f}\n")
    path.write_bytes(content.getvalue())
    if keep_count:
        rotate_checkpoints(run, keep_count)
    return run


def rotate_checkpoints(run, keep):
    """Delete all but the last `keep` checkpoints of `run`. Like a naive script, fail if one vanishes meanwhile."""
    for path in sorted(Path(run).glob("ckpt-*"), key=parse_step)[:-keep]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def parse_step(path):
    """Return the step in the checkpoint's `path`."""
    return int(re.search(r"ckpt-(\d+)", str(path))[1])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("run")
    parser.add_argument("--resume-from", type=Path, default=os.environ.get("ARTSYNC_CHECKPOINT"))
    parser.add_argument("--size", type=int, default=2000)
    parser.add_argument("--keep", type=int)
    parser.add_argument("--folders", action="store_true")
    arguments = parser.parse_args()
    assert not arguments.resume_from or arguments.resume_from.exists()
    step = parse_step(arguments.resume_from) if arguments.resume_from else 0

    def save_and_exit(*_):
        save_checkpoint(arguments.run, step + 1, arguments.size, arguments.keep, arguments.folders)
        sys.exit(0)

    signal.signal(signal.SIGTERM, save_and_exit)
    print(f"training from step {step}", flush=True)
    for _ in sys.stdin:
        step += 1
        save_checkpoint(arguments.run, step, arguments.size, arguments.keep, arguments.folders)
        print(f"saved step {step}.", flush=True)


if __name__ == "__main__":
    main()
