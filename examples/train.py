"""A toy trainer that needs only Python. It fits one weight, and saves to runs/toy after each step."""

import argparse
import json
import math
import struct
import time
from pathlib import Path

RUN = Path("runs/toy")


def save(path: Path, weight: float, step: int) -> None:
    """In the safetensors format."""
    tensor = {"dtype": "F32", "shape": [256], "data_offsets": [0, 1024]}
    header = json.dumps({"__metadata__": {"step": str(step)}, "weight": tensor}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<f", weight) * 256)


def load(path: Path) -> tuple[float, int]:
    saved = path.read_bytes()
    return struct.unpack("<f", saved[-4:])[0], int(json.loads(saved[8:-1024])["__metadata__"]["step"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--resume-from", type=Path)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--pause", type=float, default=1, help="seconds after each step")
parser.add_argument("--hang-at", type=int, help="the step after which it waits to be killed")
parser.add_argument("--diverge-at", type=int, help="the step at which the weight becomes NaN")
options = parser.parse_args()

weight, done = load(options.resume_from) if options.resume_from else (0.0, 0)
RUN.mkdir(parents=True, exist_ok=True)
for step in range(done + 1, options.steps + 1):
    weight = math.nan if step == options.diverge_at else (weight + 1) / 2
    with open(RUN / "metrics.csv", "a") as log:
        log.write("step,loss\n" * (log.tell() == 0) + f"{step},{1 - weight:.4f}\n")
    save(RUN / f"ckpt-{step}.safetensors", weight, step)
    print(f"step {step}, loss {1 - weight:.4f}", flush=True)
    time.sleep(600 if step == options.hang_at else options.pause)
