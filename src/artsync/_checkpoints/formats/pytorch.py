"""`torch.save`: a zip around a pickle or, before version 1.6, five pickles followed by the tensors."""

import io
import math
import re
import struct
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple, cast

from artsync._checkpoints import pickles, probes, vocabulary
from artsync._checkpoints.discovery_context import WeightsInfo
from artsync._checkpoints.formats import lightning
from artsync._limits import (
    MAX_PICKLE_BYTES,
    MAX_ZIP_DIRECTORY_BYTES,
    LimitExceededError,
    charge_operations,
    check_limit,
)

ZIP_MAGIC = b"PK\3\4"
LEGACY_MAGIC = bytes.fromhex("80028a0a6cfc9c46")
BAD_ZIP_ERRORS = (zipfile.BadZipFile, ValueError, EOFError, RuntimeError, OverflowError)

_LOCAL_HEADER_BYTES = 30  # Its last four bytes are the lengths of the name and of the extra field.
_DIRECTORY_BYTES_PER_OPERATION = 12
_PREAMBLE_PICKLE_COUNT = 3  # The magic number, the protocol version and the system information.
_MAX_PREAMBLE_OPCODES = 1000
_STORAGE_LENGTH_BYTES = 8
_MAX_SCALAR_BYTES = 8
_MAX_SEARCHED_CHARACTERS = 100
_DTYPE_BY_STORAGE_TYPE = {"Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16"}
_ITEM_BYTES_BY_STORAGE_TYPE = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_MODEL_STRING = re.compile(r"(?:\.weight|\.bias|state_dict|^bias|^param_groups|^_modules)$|^torch\.nn\.")
_MODEL_MEMBER = re.compile(r"^policy\.pth$|[./](?:weight|bias|kernel)\.npy$")


class _TensorStorage(NamedTuple):
    storage_type: str
    item_count: int


class _BoundedReader:
    """A file wrapper that refuses the very large read that a corrupt zip directory can request."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek = file.seek
        self.tell = file.tell
        self.seekable = file.seekable

    def read(self, size: int = -1) -> bytes:
        check_limit(size, MAX_ZIP_DIRECTORY_BYTES, "bytes of zip directory")
        charge_operations(max(size, 0) // _DIRECTORY_BYTES_PER_OPERATION)
        return self._file.read(size)


def list_members(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    """List the members of the zip `file`. Raises one of BAD_ZIP_ERRORS."""
    with zipfile.ZipFile(cast(IO[bytes], _BoundedReader(file))) as archive:
        return archive.infolist()


def read_data_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Return the offset of the data of `member` in the zip `file`."""
    header_end = member.header_offset + _LOCAL_HEADER_BYTES
    file.seek(header_end - 4)
    name_length = int.from_bytes(file.read(2), "little")
    extra_length = int.from_bytes(file.read(2), "little")
    return header_end + name_length + extra_length


def probe_zip(file: IO[bytes], max_opcodes: int) -> WeightsInfo:
    """Describe `file`, a zip from PyTorch, Keras, Stable-Baselines3 or NumPy, decoding at most `max_opcodes`."""
    try:
        zip_members = list_members(file)
        if min((member.header_offset for member in zip_members), default=-1) != 0:
            return WeightsInfo(kind="torch", whole=False)  # The end record is that of a zip inside a truncated file.
        for member in zip_members:
            if member.filename.startswith("model.weights."):
                return WeightsInfo(kind="keras", whole=True, model=True)
            if _MODEL_MEMBER.search(member.filename[-_MAX_SEARCHED_CHARACTERS:]):
                return WeightsInfo(kind="zip", whole=True, model=True)
            if _is_main_pickle(member):
                return _probe_pickle(file, member, _index_storage_members(zip_members), max_opcodes)
    except LimitExceededError:
        raise
    except BAD_ZIP_ERRORS:
        return WeightsInfo(kind="torch", whole=False)
    return WeightsInfo(kind="torch", whole=True)


def probe_legacy_file(file: IO[bytes], size: int, max_opcodes: int) -> WeightsInfo:
    """Describe `file`, of `size` bytes, decoding at most `max_opcodes` of each pickle.

    The format has no end marker, but the pickles give the size of every tensor that follows them.
    """
    stream = io.BytesIO(file.read(MAX_PICKLE_BYTES))
    try:
        for _ in range(_PREAMBLE_PICKLE_COUNT):
            pickles.read_outline(stream, _MAX_PREAMBLE_OPCODES)
        state_outline = pickles.read_outline(stream, max_opcodes)
        storages = _parse_storages(state_outline)
        if storages:
            pickles.read_outline(stream, max_opcodes)  # The list of storage keys.
    except LimitExceededError as error:
        return WeightsInfo(kind="torch", whole=stream.tell() < size, limit=str(error))
    except ValueError:
        return WeightsInfo(kind="torch", whole=stream.tell() < size)
    expected_size = stream.tell()
    for storage in storages.values():
        item_bytes = _ITEM_BYTES_BY_STORAGE_TYPE.get(storage.storage_type, 1)
        expected_size += _STORAGE_LENGTH_BYTES + storage.item_count * item_bytes
    info = _describe_outline(state_outline)
    info["whole"] = size >= expected_size
    return info


def read_tensors(file: IO[bytes], zip_members: list[zipfile.ZipInfo]) -> Iterator[probes.Tensor]:
    """Yield a tensor for each storage among the `zip_members` of `file`."""
    pickle_member = next(filter(_is_main_pickle, zip_members), None)
    if pickle_member is None:
        return
    state_outline = pickles.read_outline(io.BytesIO(_read_member(file, pickle_member)))
    storages = _parse_storages(state_outline)
    for key, member in _index_storage_members(zip_members).items():
        storage_type = storages[key].storage_type if key in storages else "Float"
        dtype = _DTYPE_BY_STORAGE_TYPE.get(storage_type, "")
        yield probes.Tensor(
            state_outline.tensor_names.get(key, ""), dtype, read_data_offset(file, member), member.file_size
        )


def _is_main_pickle(member: zipfile.ZipInfo) -> bool:
    return member.filename.endswith("/data.pkl") and member.compress_type == zipfile.ZIP_STORED


def _index_storage_members(zip_members: list[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    return {member.filename.rpartition("/")[2]: member for member in zip_members if "/data/" in member.filename}


def _read_member(file: IO[bytes], member: zipfile.ZipInfo) -> bytes:
    """Read the uncompressed `member` without `zipfile`, whose CRC check fails if PyTorch was told to write no CRC."""
    check_limit(member.file_size, MAX_PICKLE_BYTES, "bytes of pickle")
    file.seek(read_data_offset(file, member))
    return file.read(member.file_size)


def _probe_pickle(
    file: IO[bytes], member: zipfile.ZipInfo, storage_members: dict[str, zipfile.ZipInfo], max_opcodes: int
) -> WeightsInfo:
    try:
        state_outline = pickles.read_outline(io.BytesIO(_read_member(file, member)), max_opcodes)
    except LimitExceededError as error:  # The zip directory has shown that the file is complete.
        return WeightsInfo(kind="torch", whole=True, limit=str(error))
    except ValueError:
        return WeightsInfo(kind="torch", whole=True)
    info = _describe_outline(state_outline)
    if info["kind"] == "lightning":
        read_scalar = partial(_read_scalar, file, storage_members)
        info["ranked"] = lightning.extract_newest_scores(state_outline.value, read_scalar)
    return info


def _read_scalar(file: IO[bytes], storage_members: dict[str, zipfile.ZipInfo], tensor: Any) -> float:
    """Return the value of `tensor` if it is a single float, or else NaN."""
    match tensor:
        case (("storage", "torch FloatStorage" | "torch DoubleStorage" as class_name, str(key), _, 1), *_):
            member = storage_members.get(key)
            if member and member.file_size <= _MAX_SCALAR_BYTES:
                struct_format = "<f" if "Float" in class_name else "<d"
                with suppress(struct.error):
                    return float(struct.unpack(struct_format, _read_member(file, member))[0])
    return math.nan


def _parse_storages(state_outline: pickles.PickleOutline) -> dict[str, _TensorStorage]:
    storages = {}
    for persistent_id in state_outline.persistent_ids:
        match persistent_id:
            case ("storage", str(class_name), str(key), _, int(item_count), *_):
                storages[key] = _TensorStorage(class_name.rpartition(" ")[2].removesuffix("Storage"), item_count)
    return storages


def _describe_outline(state_outline: pickles.PickleOutline) -> WeightsInfo:
    info = WeightsInfo(kind="torch", whole=True)
    state = state_outline.value
    if any(_MODEL_STRING.search(text[-_MAX_SEARCHED_CHARACTERS:]) for text in state_outline.strings):
        info["model"] = True
    elif state_outline.persistent_ids and not isinstance(state, dict):
        info["model"] = False  # A single tensor, or a list of tensors.
    if not isinstance(state, dict):
        return info
    if counters := probes.extract_counters(state):
        info["progress"] = counters
    metrics = {}
    for key, value in state.items():
        if isinstance(value, float) and not vocabulary.METRIC.isdisjoint(re.split(r"[^a-z]", key)):
            metrics[key] = value
    if metrics:
        info["metrics"] = probes.extract_metrics(metrics)
    if lightning.is_lightning_state(state):
        info["kind"] = "lightning"
        info["model"] = True
        info["bests"] = lightning.extract_best_records(state)
    return info
