"""Write small checkpoints of each format with no framework installed. Each function returns the checkpoint's path."""

import json
import os
import pickle
import struct
import zipfile
from pathlib import Path


def write_file(path: Path, content: bytes | str) -> Path:
    """Write `content` to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def truncate_file(path: Path, length: int | None = None) -> Path:
    """Truncate `path` to `length` bytes (by default half its size), as an interrupted write would."""
    os.truncate(path, path.stat().st_size // 2 if length is None else length)
    return path


def set_mtime(path: Path, seconds: float) -> Path:
    """Set the modification time of `path` and all its descendants to `seconds`."""
    for descendant in (path, *path.rglob("*")):
        os.utime(descendant, (seconds, seconds), follow_symlinks=False)
    return path


def _write_zip(path: Path, members: dict[str, bytes]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return path


def write_torch(path: Path, payload: bytes = b"weights!", **state: object) -> Path:
    """Write a torch file at `path` with the tensor bytes `payload` and the extra top-level keys `state`."""
    return write_torch_data(path, {"model": {"layer.weight": 0}, **state}, payload)


def write_torch_data(path: Path, value: object, payload: bytes = b"") -> Path:
    """Write `value` and the tensor bytes `payload` at `path`, in the format of `torch.save`."""
    return _write_zip(path, {"archive/data.pkl": pickle.dumps(value, 2), "archive/data/0": payload})


def write_legacy_torch(path: Path, payload: bytes = b"weights!") -> Path:
    """Write the tensor bytes `payload` at `path`, in the format that preceded torch's zip files."""

    def encode_string(value: str) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value.encode()

    item_count = b"J" + struct.pack("<i", len(payload))
    storage = (
        b"("
        + encode_string("storage")
        + b"ctorch\nByteStorage\n"
        + encode_string("0")
        + encode_string("cpu")
        + item_count
        + b"NtQ"
    )
    header = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
    state = b"\x80\x02}" + encode_string("layer.weight") + storage + b"s."
    return write_file(path, header + state + pickle.dumps(["0"], 2) + struct.pack("<Q", len(payload)) + payload)


def write_lightning(path: Path, step: int, best: dict[str | None, Path | str] | None = None) -> Path:
    """Write a Lightning checkpoint of `step` at `path`. `best` maps each monitored metric to its best path."""
    callbacks = {
        f"ModelCheckpoint{{'monitor': {metric!r}}}": {"monitor": metric, "best_model_path": str(target)}
        for metric, target in (best or {}).items()
    }
    return write_torch(path, global_step=step, callbacks=callbacks, **{"pytorch-lightning_version": "2.6.6"})


def write_safetensors(path: Path, payload: bytes = b"weights!") -> Path:
    """Write a safetensors file at `path` with one tensor of the bytes `payload`."""
    tensor = {"dtype": "U8", "shape": [len(payload)], "data_offsets": [0, len(payload)]}
    header = json.dumps({"layer.weight": tensor}).encode()
    return write_file(path, struct.pack("<Q", len(header)) + header + payload)


def write_keras(path: Path, payload: bytes = b"weights!") -> Path:
    """Write a Keras zip file at `path` with the weights `payload`."""
    return _write_zip(path, {"metadata.json": b"{}", "config.json": b"{}", "model.weights.h5": payload})


def write_hdf5(path: Path, payload: bytes = b"model_weights", is_open: bool = False) -> Path:
    """Write an HDF5 file of `payload` at `path`. `is_open` sets the flag of an unfinished write."""
    superblock = b"\x89HDF\r\n\x1a\n" + bytes([0, 0, 0, 0, 0, 8, 8, 0]) + struct.pack("<HHI", 4, 16, is_open)
    return write_file(
        path, (superblock + struct.pack("<QqQq", 0, -1, 96 + len(payload), -1)).ljust(96, b"\0") + payload
    )


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _encode_table_block(values: list[bytes]) -> bytes:
    entries = b"".join(b"\0\1" + _encode_varint(len(value)) + bytes([key]) + value for key, value in enumerate(values))
    return entries + struct.pack("<II", 0, 1)


def write_tensorflow(prefix: Path, payload: bytes = b"weights!", shards: int = 1, meta: bool = False) -> Path:
    """Write an index and `shards` data files of `payload` at `prefix`, and a graph file if `meta` is true."""
    for shard in range(shards):
        write_file(Path(f"{prefix}.data-{shard:05d}-of-{shards:05d}"), payload)
    data = _encode_table_block(
        [b"\x18" + _encode_varint(shard) + b"\x28" + _encode_varint(len(payload)) for shard in range(shards)]
    )
    index = _encode_table_block([b"\0" + _encode_varint(len(data))])
    trailer = bytes(5)
    footer = (b"\0\0" + _encode_varint(len(data + trailer)) + _encode_varint(len(index))).ljust(40, b"\0")
    write_file(Path(f"{prefix}.index"), data + trailer + index + trailer + footer + bytes.fromhex("57fb808b247547db"))
    if meta:
        write_file(Path(f"{prefix}.meta"), b"graph")
    return prefix


def write_tensorflow_state(directory: Path, *paths: Path | str) -> Path:
    """Write a TensorFlow state file that lists `paths`, oldest first."""
    history = "".join(f'all_model_checkpoint_paths: "{path}"\n' for path in paths)
    return write_file(directory / "checkpoint", f'model_checkpoint_path: "{paths[-1]}"\n{history}')


def write_trainer_state(
    directory: Path, step: int, max_steps: int = 10**6, best: Path | str | None = None, **metrics
) -> Path:
    """Write the Trainer state of `step` out of `max_steps` in `directory`, with the `best` path and `metrics`."""
    state = {
        "global_step": step,
        "max_steps": max_steps,
        "best_model_checkpoint": best and str(best),
        "log_history": [{"step": step, **metrics}],
    }
    return write_file(directory / "trainer_state.json", json.dumps(state))


def write_huggingface(run: Path, step: int, payload: bytes = b"weights!", shards: int = 1, **state) -> Path:
    """Write the Trainer checkpoint of `step` in `run`, passing `state` to `write_trainer_state`."""
    directory = run / f"checkpoint-{step}"
    write_file(directory / "config.json", "{}")
    if shards == 1:
        write_safetensors(directory / "model.safetensors", payload)
    else:
        for shard in range(1, shards + 1):
            write_safetensors(directory / f"model-{shard:05d}-of-{shards:05d}.safetensors", payload)
        write_file(directory / "model.safetensors.index.json", "{}")
    write_torch_data(directory / "training_args.bin", {})
    write_torch_data(directory / "optimizer.pt", {"param_groups": []})
    write_trainer_state(directory, step, **state)
    return directory


def write_orbax(run: Path, step: int, payload: bytes = b"weights!", committed: bool = True, **metrics: float) -> Path:
    """Write the Orbax checkpoint of `step` in `run`, under a temporary name unless `committed` is true."""
    directory = run / (str(step) if committed else f"{step}.orbax-checkpoint-tmp")
    write_file(directory / "_CHECKPOINT_METADATA", json.dumps({"commit_timestamp_nsecs": 1 if committed else None}))
    write_file(directory / "default" / "d" / "0", payload)
    if metrics:
        write_file(directory / "metrics" / "metrics", json.dumps(metrics))
    return directory


def write_distributed(directory: Path, payload: bytes = b"weights!", ranks: int = 2) -> Path:
    """Write a torch.distributed checkpoint in `directory`, with one shard of `payload` for each of `ranks`."""
    files = [write_torch_data(directory / f"__{rank}_0.distcp", 0, payload).name for rank in range(ranks)]
    write_file(directory / ".metadata", pickle.dumps(files))
    return directory


def write_deepspeed(
    run: Path, step: int, payload: bytes = b"weights!", ranks: int = 2, write_pointer: bool = True
) -> Path:
    """Write the DeepSpeed checkpoint of `step` in `run` for `ranks` ranks, and optionally its pointer file."""
    directory = run / f"global_step{step}"
    write_torch(directory / "mp_rank_00_model_states.pt", payload)
    for rank in range(ranks):
        write_torch_data(directory / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", {})
    if write_pointer:
        write_file(run / "latest", directory.name)
    return directory


def write_megatron(
    run: Path, step: int, payload: bytes = b"weights!", ranks: int = 2, write_pointer: bool = True
) -> Path:
    """Write the Megatron checkpoint of `step` in `run` for `ranks` ranks, and optionally its pointer file."""
    directory = run / f"iter_{step:07d}"
    for rank in range(ranks):
        write_torch(directory / f"mp_rank_{rank:02d}" / "model_optim_rng.pt", payload)
    if write_pointer:
        write_file(run / "latest_checkpointed_iteration.txt", str(step))
    return directory


def write_mxnet(prefix: Path, epoch: int, payload: bytes = b"weights!") -> Path:
    """Write the MXNet symbol file and the parameters of `epoch` at `prefix`."""
    write_file(Path(f"{prefix}-symbol.json"), '{"nodes": []}')
    content = struct.pack("<QQQ", 0x112, 0, 1) + payload + struct.pack("<QQ", 1, 10) + b"arg:weight"
    return write_file(Path(f"{prefix}-{epoch:04d}.params"), content)


def write_ultralytics(run: Path, epoch: int, payload: bytes = b"weights!", is_best: bool = False) -> Path:
    """Write the Ultralytics weights of `epoch` in `run`, including best.pt if `is_best` is true."""
    write_file(run / "args.yaml", "task: detect\n")
    stems = ["last", "best"] if is_best else ["last"]
    for stem in (*stems, f"epoch{epoch}"):
        write_torch(run / "weights" / f"{stem}.pt", payload, epoch=epoch)
    return run / "weights" / "last.pt"


def write_detectron2(run: Path, iteration: int, payload: bytes = b"weights!") -> Path:
    """Write the Detectron2 checkpoint of `iteration` in `run`, and its pointer file."""
    path = write_torch(run / f"model_{iteration:07d}.pth", payload, iteration=iteration)
    write_file(run / "last_checkpoint", path.name)
    return path


def write_mmengine(run: Path, epoch: int, payload: bytes = b"weights!") -> Path:
    """Write the MMEngine checkpoint of `epoch` in `run`, and its pointer file."""
    path = write_torch(run / f"epoch_{epoch}.pth", payload, meta={"epoch": epoch})
    write_file(run / "last_checkpoint", str(path))
    return path
