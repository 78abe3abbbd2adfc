"""Identifies and checks one weights file by its bytes, since a suffix says little about the format."""

import re
from functools import partial
from typing import IO, cast

from artsync._checkpoints import names, probes, vocabulary
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext, WeightsInfo
from artsync._checkpoints.formats import keras, msgpack, pytorch, safetensors
from artsync._checkpoints.vocabulary import parse_suffixes
from artsync._limits import MAX_OPERATIONS, LimitExceededError

TOPIC = "weights-2"
_LEGACY_TOPIC = "weights"

# Only models have these suffixes.
MODEL_SUFFIXES = parse_suffixes(
    "pth.tar ckpt.tar weights.h5 ckpt chkpt checkpoint keras pdparams caffemodel weights mdl"
)
TENSOR_SUFFIXES = parse_suffixes("pt.tar pt pth pyth th safetensors h5 hdf5")
# Many other kinds of file have these suffixes.
GENERIC_SUFFIXES = parse_suffixes("bin tar pkl pickle npz zip msgpack model eqx flax pdz t7 joblib")
SUFFIXES = MODEL_SUFFIXES + TENSOR_SUFFIXES + GENERIC_SUFFIXES
STATE_SUFFIXES = parse_suffixes("state states pdopt pdema pdstates opt optim solverstate")
TEXT_SUFFIXES = parse_suffixes("json yaml yml txt toml cfg ini py jsonl")
TEXT_FILE_INFO = WeightsInfo(kind="", whole=False, model=False)
MAGIC_BYTES = 16  # Enough of a file to identify its format.

# A file with one of these suffixes is incomplete if its format is not recognized.
_STRICT_SUFFIXES = (*TENSOR_SUFFIXES, ".pth.tar", ".keras", ".npz", ".zip")
_SUFFIX = re.compile(f"(?:{'|'.join(map(re.escape, SUFFIXES + STATE_SUFFIXES))})$")
_UNAMBIGUOUS_FORMATS = ("torch", "lightning", "safetensors", "keras")  # Raw bytes cannot be mistaken for these.
_TEXT_START = re.compile(r"[^\0-\x08\x0e-\x1f\ufffd]+\ufffd?")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
_PICKLE_END = re.compile(rb"(?:[usbeaR\x94]|q.|r...\0)\.\Z", re.DOTALL)
_PICKLE_END_BYTES = 6
_PARAMETER_KEY = re.compile(
    rb"\.weight|\.bias|state_dict|torch\.nn\.|[\x06\xa6]kernel.{0,9}(?:[\xc7-\xc9]|numpy|jax)", re.DOTALL
)
_PARAMETER_SEARCH_BYTES = 64 * 2**10
# The counters in such a file are not the trainer's.
_SEPARATE_COUNTER_WORDS = frozenset({"data", "dataloader", "loader", "sampler", "scheduler", "buffer"})


def split_suffix(name: str) -> tuple[str, str]:
    """Split `name` into its stem and its weights or state suffix, which is empty if it has none."""
    match = _SUFFIX.search(name)
    if match is None:
        return name, ""
    return name[: match.start()], match[0]


def get_weights_info(context: DiscoveryContext, path: str) -> WeightsInfo:
    """Return the probe result for `path`. An archived file is never opened, so only its recorded result is used."""
    if context.is_archived_without_result(path, TOPIC):
        legacy_info = context.get_cached_result(path, _LEGACY_TOPIC)
        return cast(WeightsInfo, legacy_info or WeightsInfo(kind="", whole=True))
    info = context.get_probe_result(path, TOPIC, partial(probe_file, max_operations=context.max_operations))
    if not info:
        return WeightsInfo(kind="unreadable", whole=False)
    if "limit" in info:
        context.record_limit(path, info["limit"])
    return info


def check_file(context: DiscoveryContext, owner: Candidate, path: str) -> bool:
    """Return whether the file at `path` may be complete, and give `owner` the progress that it records.

    If its bytes cannot show completeness, add it to the `unchecked_files` of `owner`, whose sizes are compared later.
    """
    words = names.split_masked_words(path.rpartition("/")[2])
    is_main_file = path == owner.path and owner.has_model
    if not is_main_file and not path.endswith(SUFFIXES + STATE_SUFFIXES):
        if path.endswith(TEXT_SUFFIXES):
            return True
        has_weights_name = words & (vocabulary.TRAINED | vocabulary.OPTIMIZER)
        if not has_weights_name or get_weights_info(context, path)["kind"] not in _UNAMBIGUOUS_FORMATS:
            owner.unchecked_files.append(path)
            return True

    info = get_weights_info(context, path)
    if not owner.recorded_counters and not words & _SEPARATE_COUNTER_WORDS:
        owner.recorded_counters = info.get("progress", {})
    if info["kind"] or "limit" in info:
        return info["whole"]
    owner.unchecked_files.append(path)
    return context.get_size(path) > 0 and (info["whole"] or not path.endswith(_STRICT_SUFFIXES))


def probe_file(file: IO[bytes], size: int, max_operations: int = MAX_OPERATIONS) -> WeightsInfo:
    """Describe the `size` bytes of `file`. Past a limit, such as `max_operations`, their format stays unknown."""
    try:
        return _read_weights_info(file, size, max_operations)
    except LimitExceededError as error:
        return WeightsInfo(kind="", whole=False, model=True, limit=str(error))


def _read_weights_info(file: IO[bytes], size: int, max_operations: int) -> WeightsInfo:
    header = file.read(MAGIC_BYTES)
    file.seek(0)
    if header and pytorch.ZIP_MAGIC.startswith(header[:4]):
        return pytorch.probe_zip(file, max_operations)
    if header.startswith(pytorch.LEGACY_MAGIC):
        return pytorch.probe_legacy_file(file, size, max_operations)
    if header.startswith(keras.HDF5_MAGIC):
        return keras.probe_hdf5(file, size)
    if safetensors.has_signature(header):
        return safetensors.probe_file(file, size)

    is_pickle = _PICKLE_START.match(header) and size > len(header)
    if not is_pickle and not msgpack.FILE_START.match(header):
        if _TEXT_START.fullmatch(header.decode(errors="replace")):
            return TEXT_FILE_INFO.copy()
        return WeightsInfo(kind="", whole=False)
    has_parameters = _PARAMETER_KEY.search(file.read(_PARAMETER_SEARCH_BYTES))
    if is_pickle:
        tail = probes.read_tail(file, size, _PICKLE_END_BYTES)
        info = WeightsInfo(kind="pickle", whole=_PICKLE_END.search(tail) is not None)
    else:
        info = msgpack.probe_file(file, size, max_operations)
    if has_parameters:
        info["model"] = True
    return info
