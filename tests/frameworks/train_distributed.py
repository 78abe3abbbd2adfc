"""A tiny regression whose weights are sharded over torchrun's ranks, and saved by torch.distributed.checkpoint.

Each row of the weights learns by itself, so the result does not depend on the number of ranks.
"""

import argparse
import signal
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from pausing import pause_if_requested
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--resume-from")
arguments = parser.parse_args()

received_signals = []
signal.signal(signal.SIGTERM, lambda *_: received_signals.append(True))
distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
torch.manual_seed(0)
weight, target, momentum = (distribute_tensor(torch.randn(12, 8), mesh, [Shard(0)]) for _ in range(3))
state = {"model": {"weight": weight}, "optimizer": {"momentum": momentum}, "step": 0}
if arguments.resume_from:
    dcp.load(state, checkpoint_id=arguments.resume_from)
print(f"training from step {state['step']}", flush=True)

while state["step"] < 60:
    distributed.barrier()
    pause_if_requested(state["step"], lambda: received_signals)
    momentum.mul_(0.9).add_(weight - target)
    weight.sub_(momentum * 0.01)
    state["step"] += 1
    is_stopping = torch.tensor(len(received_signals))
    distributed.all_reduce(is_stopping)
    if is_stopping or state["step"] % 10 == 0:
        dcp.save(state, checkpoint_id=arguments.out / f"checkpoints/step-{state['step']}")
    if is_stopping:
        break
else:
    full_weight = weight.full_tensor()
    if distributed.get_rank() == 0:
        torch.save(full_weight, arguments.out / "weights.bin")
distributed.destroy_process_group()
