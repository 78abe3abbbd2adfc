"""A seeded state machine in which a simulated trainer on three clusters is killed, rolled back and restarted.

A resume never returns less than the last archived valid checkpoint of the lineage without a warning, nor files of two
lineages. Each checkpoint and each log line names its save, and each save has a parent. The oracle uses nothing else.
A cluster is a single machine, or one or two nodes that use --node.

HISTORIES sets the number of histories for each checkpoint style, and SEED the first seed.
"""

import json
import math
import os
import random
import re
import shutil
import struct
import time
import zipfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

import pytest
from checkpoint_fixtures import writers
from support import USE_LONG_HISTORIES, append_text, make_random_bytes, run_and_kill_at
from trainers import remove_paths

from artsync._commands.rollback import roll_back_archive
from artsync._config.node import Node
from artsync._errors import CorruptArchiveError, RefusedError
from artsync._service.supervisor import Supervisor
from artsync._sync.archive_resolver import ArchiveResolver

HISTORY_COUNT = int(os.environ.get("HISTORIES", 1))
FIRST_SEED = int(os.environ.get("SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + HISTORY_COUNT)
ACTION_COUNT = 24 if USE_LONG_HISTORIES else 12
STYLES = ("ckpt-{}.pt", "last.pt", "model-{}.safetensors", "checkpoint-{}", "global_step{}")
SHARDED_STYLES = ("step_{}", "global_step{}")
SAFETENSORS_STYLES = ("model-{}.safetensors", "checkpoint-{}", "step_{}")
HOUR_SECONDS = 3600
PAYLOAD_BYTES = 64
SIGTERM_STATUS = 143
SAVE_TAG_PATTERN = re.compile(rb"<save (\d+)>")
SUPERSEDED_MESSAGE = "Another job has taken over"
ROLLED_BACK_MESSAGE = "has been rolled back"
RESTART_MESSAGE = "To go back, use"


@dataclass(eq=False)
class Save:
    """One save of the trainer. Its repr is the tag that its files and its log line contain."""

    number: int
    step: int
    parent: Save | None
    is_valid: bool = True
    is_abandoned: bool = False  # By a rollback.
    is_lost: bool = False  # At the destination, at any time.

    def __repr__(self):
        return f"<save {self.number}> of step {self.step}"

    @property
    def lineage(self):
        """This save and its ancestors, latest first."""
        ancestors = self.parent.lineage if self.parent else []
        return [self, *ancestors]


@dataclass(eq=False)
class Cluster:
    """The machines that one trainer runs on, with one run directory each."""

    name: str
    machine_count: int
    clock_skew_seconds: int = 0
    supervisors: dict[Path, Supervisor] = field(default_factory=dict)  # By run directory, while a trainer runs.
    current_save: Save | None = None  # The state that the trainer has in memory.
    step: int = 0
    bypassed_save: Save | None = None  # The run's latest, which this trainer had a reason not to continue from.
    has_missed_rollback: bool = False
    was_killed_in_resume: bool = False

    @property
    def runs(self):
        return [Path(f"{self.name}{index}", "run") for index in range(self.machine_count)]


def write_safetensors(path, save, is_valid):
    """Write a safetensors file with the tag of `save` at `path`. Its values are NaN unless `is_valid`."""
    tensor = {"dtype": "F32", "shape": [16], "data_offsets": [0, 64]}
    header = json.dumps({"__metadata__": {"tag": repr(save)}, "layer.weight": tensor}).encode()
    values = struct.pack("<f", save.number if is_valid else math.nan) * 16
    return writers.write_file(path, struct.pack("<Q", len(header)) + header + values)


def make_payload(save):
    """Return the tensor bytes of a torch file of `save`."""
    return repr(save).encode() + make_random_bytes(PAYLOAD_BYTES, save.number)


def write_checkpoint(style, path, save, is_valid):
    """Write all of `save` at `path` in `style`, with NaN unless `is_valid`. Return the file with the weights."""
    tag = repr(save).encode()
    if style.endswith(".pt"):
        return writers.write_torch(path, make_payload(save), step=save.step)
    if style == "global_step{}":
        writers.write_deepspeed(path.parent, save.step, make_payload(save), write_pointer=False)
        for optimizer_path in path.glob("*optim*"):
            writers.write_torch_data(optimizer_path, {}, tag)
        return path / "mp_rank_00_model_states.pt"
    if style == "checkpoint-{}":
        writers.write_huggingface(path.parent, save.step)
        writers.write_torch_data(path / "optimizer.pt", {"param_groups": []}, tag)
        return write_safetensors(path / "model.safetensors", save, is_valid)
    return write_safetensors(path, save, is_valid)


def write_shard(style, path, save, is_valid, rank):
    """Write the files of `rank` as `write_checkpoint` writes all, and return the rank's own file."""
    if style == "step_{}":
        return write_safetensors(path / f"model_rank{rank}.safetensors", save, is_valid)
    if rank == 0:
        writers.write_torch(path / "mp_rank_00_model_states.pt", make_payload(save))
    optimizer_path = path / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    return writers.write_torch_data(optimizer_path, {}, make_payload(save))


class Simulation:
    """The actions, the trainer and the checks of a resume. A subclass predicts the result of pushes."""

    def __init__(self, seed, style, client, caplog, monkeypatch, machine_count=1):
        self.random = random.Random(seed)
        self.style = style
        self.client = client
        self.caplog = caplog
        self.monkeypatch = monkeypatch
        self.machine_count = machine_count
        self.saves = []
        self.trace = []
        self.observer_count = 0
        self.latest = None  # The last archived valid checkpoint of the run's lineage.
        self.keep_count = self.random.choice([2, 3, 100])
        clock_skews = [0, 0, -5 * HOUR_SECONDS, 5 * HOUR_SECONDS]
        self.clusters = [Cluster(name, machine_count, self.random.choice(clock_skews)) for name in "abc"]
        self.now = time.time() - 24 * HOUR_SECONDS

    def run_history(self):
        """Perform ACTION_COUNT random actions, and then resume on every cluster. Print the trace."""
        try:
            self.start(self.clusters[0])
            self.train_and_push(self.clusters[0])
            for _ in range(ACTION_COUNT):
                training_clusters = [cluster for cluster in self.clusters if cluster.supervisors]
                cluster = self.random.choice(self.clusters + training_clusters)
                weights = self.get_action_weights(cluster)
                (action,) = self.random.choices(list(weights), list(weights.values()))
                action(cluster)
            for cluster in self.clusters:
                self.start(cluster)
        finally:
            print(*self.trace, sep="\n")

    def get_action_weights(self, cluster):
        """Return the relative probability of each action that is possible on `cluster`."""
        if cluster.supervisors:
            weights = {
                self.train_and_push: 12,
                self.train: 3,
                self.kill: 2,
                self.kill_during_save: 2,
                self.kill_during_push: 2,
                self.preempt: 2,
                self.diverge_to_nan: 1,
                self.roll_back_manually: 2,
                self.reset_step_counter: 1,
            }
        else:
            weights = {self.start: 8, self.replace_machine: 1, self.kill_during_resume: 1}
        return weights | {self.roll_back: 1.5, self.delete_part: 1}

    def record(self, cluster, message):
        self.trace.append(f"{cluster.name} {message}")

    def choose_run(self, cluster):
        """Return the run directory of a random machine of `cluster`."""
        return self.random.choice(cluster.runs) if cluster.machine_count > 1 else cluster.runs[0]

    def switch_machine(self, cluster, run):
        """Use the home directory and the clock of the machine of `cluster` that has `run`."""
        self.monkeypatch.setenv("HOME", str(run.parent.absolute()))
        self.client.clock.offset_seconds = cluster.clock_skew_seconds

    def read_tags(self, path):
        """Return the saves that the file `path`, or the files under it, name."""
        file_paths = [path] if path.is_file() else [child for child in path.rglob("*") if child.is_file()]
        saves = []
        for file_path in file_paths:
            saves += [self.saves[int(number)] for number in SAVE_TAG_PATTERN.findall(file_path.read_bytes())]
        return saves

    def find_local_saves(self, run):
        """Return the save of each checkpoint in `run`, by path."""
        saves_by_path = {}
        for path in sorted(run.glob(self.style.format("*"))):
            if saves := self.read_tags(path):
                saves_by_path[path] = saves[0]
        return saves_by_path

    def find_archived_saves(self):
        """Return the saves that are not lost, by the path of each zip that holds them. This does not use artsync."""
        destination = self.client.settings["to"]
        saves_by_zip = {}
        for zip_path in sorted([*destination.glob("*.parts-*/*.zip"), destination / "run.zip"]):
            with zipfile.ZipFile(zip_path) as archive:
                names = [name for name in archive.namelist() if name.endswith((".pt", ".safetensors"))]
                content = b"".join(archive.read(name) for name in names)
            saves = {self.saves[int(number)] for number in SAVE_TAG_PATTERN.findall(content)}
            saves_by_zip[zip_path] = {save for save in saves if not save.is_lost}
        return saves_by_zip

    def allow_after_loss(self, *error_types):
        """Return a context that suppresses `error_types`, but only once a part has been deleted."""
        has_lost_saves = any(save.is_lost for save in self.saves)
        return suppress(*error_types) if has_lost_saves else nullcontext()

    # The trainer.

    def write_save(self, cluster, invalid_run=None):
        """Write the next save of `cluster`, which is invalid in `invalid_run`. Return it and each run's weights."""
        cluster.step += self.random.choice([10, 10, 20, 30])
        parent = cluster.current_save
        has_valid_parent = not parent or parent.is_valid
        save = Save(len(self.saves), cluster.step, parent, is_valid=has_valid_parent and not invalid_run)
        self.saves.append(save)
        self.record(cluster, f"saves {save} after {parent}{'' if save.is_valid else ' (invalid)'}")

        weights_paths = {}
        for rank, run in enumerate(cluster.runs):
            path = run / self.style.format(save.step)
            is_valid = has_valid_parent and run != invalid_run
            if cluster.machine_count == 1:
                weights_paths[run] = write_checkpoint(self.style, path, save, is_valid)
            else:
                weights_paths[run] = write_shard(self.style, path, save, is_valid, rank)
            append_text(run / "train.log", f"{save} after {parent.number if parent else 'none'}\n")
            self.set_mtimes(cluster, path, run / "train.log")
        return save, weights_paths

    def set_mtimes(self, cluster, *paths):
        self.now += 100
        for path in paths:
            writers.set_mtime(path, self.now + cluster.clock_skew_seconds)

    def write_pointer(self, cluster):
        if self.style == "global_step{}":
            name = self.style.format(cluster.current_save.step)
            self.set_mtimes(cluster, writers.write_file(cluster.runs[0] / "latest", name))

    def train(self, cluster, invalid_run=None):
        cluster.current_save, _ = self.write_save(cluster, invalid_run)
        self.write_pointer(cluster)
        for run in cluster.runs:
            local_saves = self.find_local_saves(run)
            oldest_first = sorted(local_saves, key=lambda path: local_saves[path].number)
            remove_paths(*oldest_first[: -self.keep_count])

    def train_and_push(self, cluster):
        self.train(cluster)
        self.push(cluster)

    def diverge_to_nan(self, cluster):
        if self.style in SAFETENSORS_STYLES:
            self.train(cluster, invalid_run=self.choose_run(cluster))
            self.push(cluster)

    def reset_step_counter(self, cluster):
        self.start(cluster)
        if cluster.supervisors:
            self.record(cluster, "counts from zero")
            cluster.step = 0
            self.train_and_push(cluster)

    # Failures and rollbacks.

    def kill(self, cluster):
        self.record(cluster, "is killed")
        cluster.supervisors = {}

    def replace_machine(self, cluster):
        run = self.choose_run(cluster)
        self.record(cluster, f"replaces the machine {run.parent}")
        shutil.rmtree(run.parent, ignore_errors=True)

    def kill_during_save(self, cluster):
        run = self.choose_run(cluster)
        save, weights_paths = self.write_save(cluster, invalid_run=run)
        path = weights_paths[run]
        if path.suffix == ".pt" and self.random.random() < 0.5:
            tensor_bytes = make_random_bytes(PAYLOAD_BYTES, save.number)
            path.write_bytes(path.read_bytes().replace(tensor_bytes, bytes(PAYLOAD_BYTES)))
        else:
            writers.truncate_file(path, path.stat().st_size - 30)
        self.set_mtimes(cluster, path)
        if self.random.random() < 0.5:
            self.push(cluster)
        self.kill(cluster)

    def kill_during_push(self, cluster):
        self.train(cluster)
        self.push_and_kill(cluster, self.random.randrange(30))
        cluster.supervisors = {}

    def kill_during_resume(self, cluster):
        kill_step = self.random.randrange(20)
        run = self.choose_run(cluster)
        self.record(cluster, f"is killed at step {kill_step} of a resume of {run}")

        def resume_unless_lost():
            with self.allow_after_loss(CorruptArchiveError, RefusedError):
                self.resume(cluster, run)

        cluster.was_killed_in_resume |= run_and_kill_at(kill_step, resume_unless_lost)

    def preempt(self, cluster):
        self.train(cluster)
        self.record(cluster, "is preempted")
        self.push(cluster, self.send_final_state)
        cluster.supervisors = {}

    def roll_back(self, cluster):
        """Run `artsync rollback` to an earlier checkpoint of the lineage, if one has an unambiguous step."""
        lineage = self.latest.lineage
        self.switch_machine(cluster, cluster.runs[0])
        context = self.client.create_context()
        archive = context.repository.open_archive(context.repository.require_archive("run"))
        checkpoints = context.find_checkpoints(archive.get_tree()).checkpoints
        complete_steps = {checkpoint.step for checkpoint in checkpoints if checkpoint.complete}
        saved_steps = [save.step for save in self.saves]
        candidates = []
        for save in lineage[1:]:
            is_available = save.step in complete_steps and not save.is_lost
            if is_available and save.step < self.latest.step and saved_steps.count(save.step) == 1:
                candidates.append(save)
        if not candidates:
            return

        target = self.random.choice(candidates)
        self.record(cluster, f"rolls back to {target}")
        roll_back_archive(context, "run", str(target.step), None, dry_run=False)
        self.record_rollback(lineage[: lineage.index(target)], self.clusters)
        self.latest = target

    def roll_back_manually(self, cluster):
        """Delete the local checkpoints after an earlier one, and continue from that."""
        local_saves = self.find_local_saves(cluster.runs[0]).values()
        candidates = [save for save in self.latest.lineage[1:] if save in local_saves and save.step < self.latest.step]
        if cluster.current_save is not self.latest or not candidates:
            return

        self.push(cluster)
        target = self.random.choice(candidates)
        cluster.current_save = target
        cluster.step = target.step
        cluster.bypassed_save = self.latest
        self.record(cluster, f"deletes all saves after {target}, and continues from it")
        for run in cluster.runs:
            remove_paths(*[path for path, save in self.find_local_saves(run).items() if save not in target.lineage])
        self.write_pointer(cluster)
        self.train_and_push(cluster)

    def record_rollback(self, abandoned_saves, clusters):
        """Record a rollback that abandons `abandoned_saves`, and that `clusters` have not seen."""
        for save in abandoned_saves:
            save.is_abandoned = True
        for cluster in clusters:
            cluster.has_missed_rollback = True

    def delete_part(self, cluster):
        """Delete each part that holds the latest checkpoint."""
        for zip_path, saves in self.find_archived_saves().items():
            if self.latest in saves and zip_path.name != "run.zip":
                self.record(cluster, f"deletes the part {zip_path.name}")
                zip_path.unlink()
                for save in saves:
                    save.is_lost = True

    # The calls of artsync, and their checks.

    def send_snapshot(self, cluster, run):
        self.switch_machine(cluster, run)
        with self.allow_after_loss(CorruptArchiveError):  # It is raised after all available files have been sent.
            self.client.push(run, snapshot=True, unattended=True, training_since=0)

    def send_final_state(self, cluster, run):
        self.switch_machine(cluster, run)
        supervisor = cluster.supervisors[run]
        supervisor.end_training(SIGTERM_STATUS, is_preempted=True)
        error = supervisor.push_final_state(is_preempted=True).error
        if error:
            with self.allow_after_loss(CorruptArchiveError):
                raise error

    def resume(self, cluster, run):
        """Prepare `run` as `run --resume` does, and return the checkpoint that the trainer receives."""
        self.switch_machine(cluster, run)
        resolver = ArchiveResolver(run, [], f"{run.name}.zip", is_resuming=True)
        supervisor = Supervisor(self.client.create_context(), run, resolver)
        checkpoint = supervisor.prepare_run([], True, None)
        cluster.supervisors[run] = supervisor
        return checkpoint

    def start(self, cluster):
        self.record(cluster, "starts")
        cluster.supervisors = {}
        expected_saves = self.predict_resume(cluster)
        save = self.check_resumes(cluster, self.resume, expected_saves)
        cluster.current_save = save
        cluster.step = save.step if save else 0
        cluster.has_missed_rollback &= save is not self.latest
        is_fallback = save and self.latest.is_lost and save not in expected_saves
        cluster.bypassed_save = self.latest if is_fallback else None

    def update_latest(self, expected_saves, resume):
        """Call `resume` on a new cluster, to see which of `expected_saves` a push has made the latest."""
        self.observer_count += 1
        observer = Cluster(f"observer-{self.observer_count}-", self.machine_count)
        save = self.check_resumes(observer, resume, expected_saves)
        if save in expected_saves:
            self.latest = save
        elif self.latest not in expected_saves:
            self.latest = max(expected_saves, key=repr)

    def check_resumes(self, cluster, resume, expected_saves):
        """Call `resume` on each machine of `cluster`, check that all receive the same save, and return that."""
        runs = cluster.runs
        if cluster.machine_count > 1:
            self.random.shuffle(runs)
        saves = {self.check_resume(cluster, run, resume, expected_saves) for run in runs}
        assert len(saves) == 1, "the nodes received different checkpoints"
        return saves.pop()

    def check_resume(self, cluster, run, resume, expected_saves):
        """Call `resume` on `run`, check the checkpoint against `expected_saves`, and return its save."""
        self.caplog.clear()
        try:
            checkpoint = resume(cluster, run)
        except (CorruptArchiveError, RefusedError) as error:
            self.record(cluster, f"is not started in {run}: {error}")
            assert any(save and save.is_lost for save in expected_saves), "refused, though the checkpoint is not lost"
            return None
        if not checkpoint:
            assert expected_saves == {None}, "the trainer received no checkpoint"
            return None

        save, *other_saves = set(self.read_tags(checkpoint))
        self.record(cluster, f"receives {save} in {run}, of {expected_saves}")
        assert not other_saves, "the checkpoint has files of two saves"
        self.check_resumed_save(cluster, save, expected_saves)
        self.check_resumed_directory(run, checkpoint, save)
        return save

    def check_resumed_save(self, cluster, save, expected_saves):
        log_text = self.caplog.text
        is_passed_ancestor = self.latest and save in self.latest.lineage and save.step > self.latest.step
        if is_passed_ancestor and "has got further" in log_text:
            # A killed resume does not record that the directory's checkpoints are ancestors.
            assert cluster.was_killed_in_resume, "the trainer received a checkpoint that the lineage has passed"
        elif save not in expected_saves:
            assert any(expected.is_lost for expected in expected_saves), "it is not the latest of the lineage"
            assert not save.is_abandoned
            assert save.is_valid or "are NaN" in log_text
            assert "damaged or gone" in log_text, "the trainer received an earlier checkpoint, with no warning"

    def check_resumed_directory(self, run, checkpoint, save):
        assert save in self.read_tags(run / "train.log"), "the log is of another lineage"
        for local_save in self.find_local_saves(run).values():
            if local_save.is_valid and local_save not in save.lineage:
                assert local_save.step < save.step, "a later checkpoint of another lineage remains"
        pointer_path = run / "latest"
        if pointer_path.exists():
            assert pointer_path.read_text() == checkpoint.name, "the pointer names another checkpoint"


class SingleMachineSimulation(Simulation):
    """Without --node, every push is accepted, and a resume may continue from a local checkpoint."""

    def push(self, cluster, send=None):
        expected_saves = self.predict_resume(cluster)
        self.record(cluster, "pushes")
        send = send or self.send_snapshot
        send(cluster, cluster.runs[0])
        self.check_push(cluster, expected_saves)

    def push_and_kill(self, cluster, kill_step):
        expected_saves = {self.latest, *self.predict_resume(cluster)}
        self.record(cluster, f"is killed at step {kill_step} of a push")
        run_and_kill_at(kill_step, lambda: self.send_snapshot(cluster, cluster.runs[0]))
        self.check_push(cluster, expected_saves)

    def predict_resume(self, cluster):
        """Return the run's latest save once the work of `cluster` counts, or two saves if that is ambiguous."""
        latest = self.latest
        valid_saves = [save for save in self.find_local_saves(cluster.runs[0]).values() if save.is_valid]
        local_save = max(valid_saves, key=lambda save: save.number, default=None)
        if not local_save or not latest:
            return {local_save or latest}
        if local_save in latest.lineage or any(save.is_abandoned for save in local_save.lineage):
            return {latest}
        if cluster.has_missed_rollback or (latest.is_lost and latest not in local_save.lineage):
            return {latest, local_save}
        if latest in local_save.lineage or cluster.bypassed_save is latest or local_save.step > latest.step:
            return {local_save}
        return {latest}

    def check_push(self, cluster, expected_saves):
        """Check that one of `expected_saves` is the latest after a push of `cluster`, and record implied rollbacks."""
        previous = self.latest
        self.update_latest(expected_saves, self.resume)
        latest = self.latest
        other_clusters = [other for other in self.clusters if other is not cluster]
        if previous and cluster.bypassed_save is previous and latest.step < previous.step:
            # Nothing shows how far back the trainer went, so only the steps after its first save are abandoned.
            abandoned = [save for save in previous.lineage if save not in latest.lineage and save.step > latest.step]
            self.record_rollback(abandoned, other_clusters)
        elif latest and any(save.step > latest.step for save in latest.lineage):
            # Once the reset counter has rotated the higher steps away, that is a manual rollback.
            self.record_rollback([], other_clusters)


class Membership(Enum):
    """Whether the archive accepts the pushes of the job that resumed last."""

    CURRENT = auto()
    ROLLED_BACK = auto()
    # Another resume was killed, perhaps after it had joined.
    UNKNOWN = auto()


class NodeSimulation(Simulation):
    """With --node, only the job that resumed last may push, and only what all its nodes have sent is resumed."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.has_numbered_names = "{}" in self.style
        self.current_cluster = None
        self.membership = Membership.CURRENT
        self.sent_saves = {}  # By the run directories of the current job.

    def get_action_weights(self, cluster):
        weights = super().get_action_weights(cluster)
        if cluster.supervisors and cluster.machine_count > 1:
            weights[self.train_and_push_one_node] = 5
        return weights

    def switch_machine(self, cluster, run):
        super().switch_machine(cluster, run)
        self.client.settings["node"] = Node(cluster.runs.index(run), cluster.machine_count)

    def start(self, cluster):
        super().start(cluster)
        if not cluster.supervisors:
            return
        self.current_cluster = cluster
        self.membership = Membership.CURRENT
        self.sent_saves = {run: set() for run in cluster.runs}

    def kill_during_resume(self, cluster):
        super().kill_during_resume(cluster)
        if self.membership is Membership.CURRENT:
            self.membership = Membership.UNKNOWN

    def record_rollback(self, abandoned_saves, clusters):
        super().record_rollback(abandoned_saves, clusters)
        self.membership = Membership.ROLLED_BACK
        self.sent_saves = {run: set() for run in self.sent_saves}

    def train_and_push_one_node(self, cluster):
        self.train(cluster)
        self.push_node(cluster, self.choose_run(cluster), self.send_snapshot)
        self.update_latest(self.predict_latest(), self.pull_for_resume)

    def push(self, cluster, send=None):
        for run in self.random.sample(cluster.runs, cluster.machine_count):
            self.push_node(cluster, run, send or self.send_snapshot)
        self.update_latest(self.predict_latest(), self.pull_for_resume)

    def push_and_kill(self, cluster, kill_step):
        *other_runs, killed_run = self.random.sample(cluster.runs, cluster.machine_count)
        for run in other_runs:
            self.push_node(cluster, run, self.send_snapshot)
        expected_saves = self.predict_latest()
        self.record(cluster, f"is killed at step {kill_step} of a push of {killed_run}")
        run_and_kill_at(kill_step, lambda: self.push_node(cluster, killed_run, self.send_snapshot))
        if None in self.predict_refusals(cluster, killed_run):
            self.sent_saves[killed_run].update(self.find_local_saves(killed_run).values())
        self.update_latest(expected_saves | self.predict_latest(), self.pull_for_resume)

    def push_node(self, cluster, run, send):
        """Call `send` for `run`, and check that it is refused exactly when the model predicts that."""
        expected_refusals = self.predict_refusals(cluster, run)
        self.record(cluster, f"pushes {run}")
        try:
            send(cluster, run)
        except RefusedError as error:
            self.record(cluster, f"is refused: {error}")
            assert any(message in str(error) for message in expected_refusals - {None})
        else:
            assert None in expected_refusals, "the push was not refused"
            self.sent_saves[run].update(self.find_local_saves(run).values())

    def predict_refusals(self, cluster, run):
        """Return the messages that a push of `run` in `cluster` may be refused with. None stands for acceptance."""
        if cluster is not self.current_cluster:
            return {SUPERSEDED_MESSAGE}
        if self.membership is Membership.ROLLED_BACK:
            return {ROLLED_BACK_MESSAGE, SUPERSEDED_MESSAGE}
        local_steps = [save.step for save in self.find_local_saves(run).values()]
        is_behind = self.has_numbered_names and self.latest and max(local_steps) < self.latest.step
        refusals = {RESTART_MESSAGE if is_behind else None}
        if is_behind and (self.latest.is_lost or not self.saves[-1].is_valid):
            refusals.add(None)  # A damaged checkpoint is not the latest, and a truncated save is not sent.
        if is_behind and any(save.step == cluster.step for save in self.latest.lineage):
            refusals.add(None)  # A step that an earlier job has completed is skipped, not refused.
        if self.membership is Membership.UNKNOWN:
            refusals.add(SUPERSEDED_MESSAGE)
        return refusals

    def predict_latest(self):
        """Return the saves that may be the run's latest, given what the nodes have sent."""
        expected_saves = self.predict_latest_sent()
        if self.latest and self.style == "global_step{}":
            # After a reset of the step counter, only the pointer ranks the new saves first. While that names an
            # incomplete checkpoint, the highest step is the latest again.
            highest_ancestor = max(self.latest.lineage, key=lambda save: save.step)
            if highest_ancestor is not self.latest:
                expected_saves.add(highest_ancestor)
        return expected_saves

    def predict_latest_sent(self):
        """Return the valid save with the highest step that all nodes have sent, or two saves of the same step."""
        complete_saves = {save for save in set.intersection(*self.sent_saves.values()) if save.is_valid}
        if self.latest:
            complete_saves -= set(self.latest.lineage)
        if not complete_saves:
            return {self.latest}
        newest_save = max(complete_saves, key=lambda save: save.number)
        if not self.has_numbered_names:
            return {newest_save}
        if self.style == "global_step{}" and self.latest and newest_save.step <= self.latest.step:
            return {self.latest, newest_save}  # The pointer names it, unless an earlier job has completed its step.
        sent_save = max(complete_saves, key=lambda save: (save.step, save.number))
        if not self.latest or sent_save.step > self.latest.step:
            return {sent_save}
        if sent_save.step == self.latest.step or self.latest.is_lost:
            return {self.latest, sent_save}
        return {self.latest}

    def predict_resume(self, cluster):
        """Return the latest save: the unsent checkpoints of `cluster` never count, as another node may lack them."""
        return {self.latest}

    def pull_for_resume(self, cluster, run):
        """Restore `run` with `pull --resume`, which does not end the current job, and return the checkpoint."""
        self.switch_machine(cluster, run)
        checkpoint = self.client.pull("run", run, resume=True).checkpoint
        return Path(checkpoint) if checkpoint else None

    def check_resumed_directory(self, run, checkpoint, save):
        super().check_resumed_directory(run, checkpoint, save)
        if self.machine_count > 1:
            assert len(list(checkpoint.glob("*rank*"))) >= self.machine_count, "a shard is missing"
            assert self.style == "step_{}" or len(self.read_tags(checkpoint)) == 3, "a shard is missing"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("style", STYLES)
def test_single_machine_resumes_from_latest_valid_checkpoint(local_client, caplog, monkeypatch, style, seed):
    local_client.settings |= {"layout": "whole" if seed % 3 == 1 else "parts", "provenance": "no"}
    SingleMachineSimulation(f"{style} {seed}", style, local_client, caplog, monkeypatch).run_history()


@pytest.mark.default_cases("last.pt-1-0", "step_{}-2-0")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("style", "node_count"), [(style, 1) for style in STYLES] + [(style, 2) for style in SHARDED_STYLES]
)
def test_nodes_resume_from_latest_complete_checkpoint(local_client, caplog, monkeypatch, style, node_count, seed):
    local_client.settings["provenance"] = "no"
    NodeSimulation(f"{style} {seed}", style, local_client, caplog, monkeypatch, node_count).run_history()
