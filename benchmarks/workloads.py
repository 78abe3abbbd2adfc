"""The directories to push. Each is generated once, and cached in the scratch directory."""

import io
import json
import os
import random
import shutil
import zipfile
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

lazy from huggingface_hub import hf_hub_download

from benchmarks.harness import SCRATCH_DIRECTORY

EMPTY_DICT_PICKLE = b"\x80\x02}q\x00."

_MODEL_NAMES = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")  # fp32 and bf16.
_SHARD_COUNT = 8
_SHARD_COPY_OFFSET_BYTES = 4
_SMALL_FILE_BYTES = 4096
_FILES_PER_DIRECTORY = 1000
_SAFETENSORS_LENGTH_BYTES = 8


def _prepare_directory(name: str, write_files: Callable[[Path], None]) -> Path:
    """Return the workload `name` without the state of earlier pushes. `write_files` generates it if it is missing."""
    directory = SCRATCH_DIRECTORY / name
    if not directory.exists():
        temporary_directory = SCRATCH_DIRECTORY / "incomplete"
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        write_files(temporary_directory)
        temporary_directory.rename(directory)
        os.sync()
    for metadata_directory in [*directory.glob(".artsync"), *directory.glob("*/.artsync")]:
        shutil.rmtree(metadata_directory)
    return directory


def prepare_weights(copy_count: int = 1) -> Path:
    """Return a run with `copy_count` copies of each model's safetensors file."""

    def write_files(directory: Path) -> None:
        for index, model_name in enumerate(_MODEL_NAMES * copy_count):
            model_directory = directory / str(index)
            model_directory.mkdir()
            shutil.copyfile(hf_hub_download(model_name, "model.safetensors"), model_directory / "model.safetensors")

    return _prepare_directory(f"weights-{copy_count}", write_files)


def _concatenate_weights(weights_directory: Path) -> memoryview:
    paths = sorted(weights_directory.glob("*/model.safetensors"))
    return memoryview(b"".join(path.read_bytes() for path in paths))


def prepare_shards(copy_count: int = 1) -> Path:
    """Return a run with the weights as eight files, `copy_count` times.

    Each further copy starts a few bytes later, so that no two files are identical.
    """
    weights_directory = prepare_weights()

    def write_files(directory: Path) -> None:
        content = _concatenate_weights(weights_directory)
        shard_bytes = len(content) // _SHARD_COUNT
        for file_index in range(_SHARD_COUNT * copy_count):
            copy_index, shard_index = divmod(file_index, _SHARD_COUNT)
            offset = shard_index * shard_bytes + copy_index * _SHARD_COPY_OFFSET_BYTES
            (directory / f"shard-{file_index}.dat").write_bytes(content[offset : offset + shard_bytes])

    return _prepare_directory(f"shards-{copy_count}", write_files)


def prepare_one_file(copy_count: int = 1) -> Path:
    """Return a run whose `weights.dat` holds the weights `copy_count` times.

    Each further copy starts a byte later, so that it shares no chunk with the others.
    """
    weights_directory = prepare_weights()

    def write_files(directory: Path) -> None:
        content = _concatenate_weights(weights_directory)
        with (directory / "weights.dat").open("wb") as file:
            for copy_index in range(copy_count):
                file.write(content[copy_index:])

    return _prepare_directory(f"one-file-{copy_count}", write_files)


class Model:
    """The real weights of SmolLM2-135M. A simulated training step changes the low byte of each value."""

    def __init__(self) -> None:
        content = memoryview((prepare_weights() / "1/model.safetensors").read_bytes())
        data_offset = _SAFETENSORS_LENGTH_BYTES + int.from_bytes(content[:_SAFETENSORS_LENGTH_BYTES], "little")
        entries = json.loads(bytes(content[_SAFETENSORS_LENGTH_BYTES:data_offset]))
        entries.pop("__metadata__", None)
        self._header = content[:data_offset]
        self.tensors: dict[str, memoryview] = {}  # In file order.
        for name in sorted(entries, key=lambda name: entries[name]["data_offsets"]):
            start, end = entries[name]["data_offsets"]
            self.tensors[name] = content[data_offset + start : data_offset + end]

    def get_size_bytes(self, names: Iterable[str]) -> int:
        """Return the total size of the tensors in `names`."""
        return sum(len(self.tensors[name]) for name in names)

    def generate_tensors(self, trained_names: Container[str], step: int) -> Iterator[bytes]:
        """Yield every tensor as it is at `step`, when only those in `trained_names` change."""
        translation_table = bytes(byte ^ step for byte in range(256))
        for name, tensor in self.tensors.items():
            values = bytearray(tensor)
            if name in trained_names:
                values[::2] = values[::2].translate(translation_table)
            yield bytes(values)

    def write_safetensors(self, path: Path, trained_names: Container[str], step: int) -> None:
        """Write the model at `step` to `path`, when only the tensors in `trained_names` change."""
        path.parent.mkdir()
        with path.open("wb") as file:
            file.write(self._header)
            file.writelines(self.generate_tensors(trained_names, step))


def build_checkpoint(seed: int, size_bytes: int) -> bytes:
    """Return a complete file in torch.save's format, with `size_bytes` of incompressible data from `seed`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), EMPTY_DICT_PICKLE)
        archive.writestr(zipfile.ZipInfo("archive/data/0"), random.Random(seed).randbytes(size_bytes))
    return buffer.getvalue()


def prepare_small_files(file_count: int) -> Path:
    """Return a run with `file_count` small files of random bytes."""

    def write_files(directory: Path) -> None:
        generator = random.Random(0)
        for index in range(file_count):
            subdirectory = directory / str(index // _FILES_PER_DIRECTORY)
            subdirectory.mkdir(exist_ok=True)
            (subdirectory / f"{index}.dat").write_bytes(generator.randbytes(_SMALL_FILE_BYTES))

    return _prepare_directory(f"files-{file_count}", write_files)


def prepare_small_runs(run_count: int, *, with_checkpoint: bool = False) -> Path:
    """Return a directory of `run_count` finished runs of small files, each with a checkpoint if `with_checkpoint`."""

    def write_files(directory: Path) -> None:
        generator = random.Random(0)
        for index in range(run_count):
            run = directory / f"run{index}"
            run.mkdir()
            for name in ("events", "train.log", "plot.png", "metrics.json"):
                (run / name).write_bytes(generator.randbytes(_SMALL_FILE_BYTES))
            if with_checkpoint:
                (run / "ckpt-1.pt").write_bytes(build_checkpoint(index, _SMALL_FILE_BYTES))
            (run / "DONE").touch()

    suffix = "-ckpt" if with_checkpoint else ""
    return _prepare_directory(f"runs-{run_count}{suffix}", write_files)
