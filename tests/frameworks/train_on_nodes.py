"""A job for torchrun. Each rank trains its own half of a model, and saves that with torch.distributed.checkpoint.

After each step in PAUSE_AT it waits for a file `go-on-STEP`.
"""

import argparse
import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

MAX_STEPS = 60
SAVE_INTERVAL_STEPS = 10
KEEP_LAST = 2


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("--resume-from")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    run_directory = arguments.run
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64) for _ in range(dist.get_world_size())]
    optimizer = torch.optim.Adam(layers[rank].parameters(), lr=1e-2)

    def train_step(step):
        batch = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
        local_output = layers[rank](batch)
        summed_output = torch.zeros(8, 64)
        dist.all_reduce(summed_output.add_(local_output.detach()))
        loss = (summed_output - local_output.detach() + local_output - batch.flip(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    def build_state(step):
        moments = {name: optimizer.state[parameter] for name, parameter in layers[rank].named_parameters()}
        return {f"layer{rank}": layers[rank].state_dict(), f"adam{rank}": moments, "step": torch.tensor(step)}

    resumed_step = 0
    if arguments.resume_from:
        train_step(0)  # So that the optimizer has a state to load into.
        loaded_state = build_state(0)
        dcp.load(loaded_state, checkpoint_id=arguments.resume_from)
        resumed_step = int(loaded_state["step"])
    run_directory.mkdir(parents=True, exist_ok=True)
    for step in range(resumed_step + 1, MAX_STEPS + 1):
        with open(run_directory / "train.log", "a") as log:
            print(f"rank {rank} step {step} loss {train_step(step):.4f}", file=log)
        if step % SAVE_INTERVAL_STEPS == 0:
            dcp.save(build_state(step), checkpoint_id=run_directory / f"step_{step}")
            shutil.rmtree(run_directory / f"step_{step - KEEP_LAST * SAVE_INTERVAL_STEPS}", ignore_errors=True)
        while str(step) in os.environ.get("PAUSE_AT", "").split() and not os.path.exists(f"go-on-{step}"):
            time.sleep(0.1)
    gathered = [None] * len(layers)
    dist.all_gather_object(gathered, layers[rank].state_dict())
    if rank == 0:
        torch.save(gathered, run_directory / "weights.bin")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
