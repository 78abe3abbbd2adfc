"""Simulated nodes of a multi-node job. Each has its own home and run directory, and uses only the command line."""

import shutil
import sys

from support import append_text, hash_files, make_torch_file, write_files
from users import User

SHARD_SIZE_BYTES = 50_000
RANKED_PATH = "step_{step}/model_rank{node}.pt"
SHARED_PATH = "ckpt_{step}.pt"  # The same on every node.
TRAINER_MARKER = "trainer-arguments:"
ECHO_COMMAND = [sys.executable, "-S", "-c", f"import sys; print('{TRAINER_MARKER}', *sys.argv[1:])"]
ECHO_CHECKPOINT_COMMAND = [*ECHO_COMMAND, "{checkpoint}"]


class SimulatedNode:
    """Node `index` of `count`, which saves its shards at `shard_path`. Each `job` saves different weights."""

    def __init__(self, destination, index, count, job=0, shard_path=RANKED_PATH, extra_config=""):
        self.user = User(destination, extra_config)
        self.run = self.user.home / "run"
        self.index = index
        self.count = count
        self.job = job
        self.shard_path = shard_path

    def __call__(self, command, *arguments, **options):
        """Run `command` with this node's --node and `arguments`. `options` are those of a User's call."""
        return self.user(command, "--node", f"{self.index}/{self.count}", *arguments, **options)

    def get_shard_path(self, step):
        """Return the path of this node's shard of `step`, relative to the run directory."""
        return self.shard_path.format(step=step, node=self.index)

    def save(self, *steps, keep=2):
        """Save a shard for each of `steps`, and return self. Rotate to `keep` checkpoints, unless that is None."""
        for step in steps:
            write_files(self.run, {self.get_shard_path(step): make_shard(self.job, step, self.index)})
            append_text(self.run / "train.log", f"node {self.index} step {step}\n")
            if keep:
                self._delete_checkpoint(step - keep)
        return self

    def _delete_checkpoint(self, step):
        checkpoint_path = self.run / self.get_shard_path(step).partition("/")[0]
        if checkpoint_path.is_dir():
            shutil.rmtree(checkpoint_path)
        else:
            checkpoint_path.unlink(missing_ok=True)

    def push(self, *arguments, **options):
        """Push the run directory with `arguments`, and return the CliProcess."""
        return self("push", self.run, *arguments, **options)

    def start_push(self):
        """Start a push in the background, and return the CliProcess."""
        return self.user.start("push", self.run, "--node", f"{self.index}/{self.count}")

    def resume(self, **options):
        """Run `artsync run --resume`, and return the relative path of the checkpoint that the trainer received."""
        process = self("run", self.run, "--resume", "--", *ECHO_CHECKPOINT_COMMAND, **options)
        text_after_marker = process.stdout_path.read_text().partition(TRAINER_MARKER)[2]
        checkpoint_path = text_after_marker.partition("\n")[0].strip()
        return checkpoint_path.removeprefix(f"{self.run}/")

    def get_completeness(self):
        """Return whether each archived checkpoint is complete, by step."""
        checkpoints = self.user("checkpoints", "run", "--json").json["checkpoints"]
        return {checkpoint["step"]: checkpoint["complete"] for checkpoint in checkpoints}


def create_nodes(destination, count, **options):
    """Return the `count` nodes of one job. `options` are those of SimulatedNode."""
    return [SimulatedNode(destination, index, count, **options) for index in range(count)]


def save_and_push(nodes, *steps, keep=2):
    """Make each of `nodes` save and push each of `steps`, sequentially. `keep` is that of SimulatedNode.save."""
    for step in steps:
        for node in nodes:
            node.save(step, keep=keep).push()


def push_concurrently(nodes):
    """Push all `nodes` at the same time, and assert that each push succeeds."""
    processes = [node.start_push() for node in nodes]
    for process in processes:
        assert process.wait().status == 0, process.output


def make_shard(job, step, index):
    """Return the content that node `index` of `job` saves at `step`."""
    return make_torch_file(job * 10_000 + step * 100 + index, SHARD_SIZE_BYTES)


def hash_shards(job, step, count):
    """Return the hashes, by path, of the shards that the `count` nodes of `job` save at `step`."""
    files = {RANKED_PATH.format(step=step, node=index): make_shard(job, step, index) for index in range(count)}
    return hash_files(write_files(f"expected-{job}-{step}-{count}", files))


def select_shards(hashes):
    """Return the items of `hashes` whose paths are checkpoint files."""
    return {path: digest for path, digest in hashes.items() if path.endswith(".pt")}
