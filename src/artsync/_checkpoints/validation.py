"""Validates complete weights files: their checksums must match, and their parameters must not be NaN."""

import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from artsync._checkpoints import names, vocabulary, weights
from artsync._checkpoints.discovery_context import DiscoveryContext
from artsync._checkpoints.formats import pytorch, safetensors
from artsync._checkpoints.probes import Tensor

try:
    from isal.isal_zlib import crc32
except ImportError:
    from zlib import crc32

# Archives store the topic and these two messages, so their text must not change.
_TOPIC = "flaw"
NAN_ERROR = "has weights that are NaN"
CHECKSUM_ERROR = "fails its own checksums"

_MAX_FULL_READ_BYTES = 64 * 2**20  # In a larger file, only members with an all-zero sample are checked.
_BLOCK_BYTES = 2**20
_SAMPLE_BYTES = 512
_MAX_FILES = 64
_MAX_TENSORS = 512
_MIN_SAMPLES = 3
_MAX_SAMPLES = 16
_MIN_NAN_COUNT = 4
_MIN_NAN_FRACTION = 0.25
# By safetensors dtype: the unsigned type code of the same width, and the bits of infinity. A NaN's bits are higher.
_FLOAT_LAYOUTS = {
    "F64": ("Q", 0x7FF << 52),
    "F32": ("I", 0xFF << 23),
    "F16": ("H", 0x1F << 10),
    "BF16": ("H", 0xFF << 7),
}
_PARAMETER_WORDS = frozenset({"weight", "bias", "kernel"})
_NON_PARAMETER_WORDS = vocabulary.METRIC | vocabulary.REPORTS | {"best", "losses", "rewards", "returns"}
_MATRIX_WORD = "w"  # As in `W_enc`.
# A file or directory with one of these words holds optimizer, scaler or metric state, or results.
_AUXILIARY_FILE_WORDS = (
    vocabulary.OPTIMIZER
    | vocabulary.NEVER_WEIGHTS
    | vocabulary.REPORTS
    | {"opt", "amp", "metric", "losses", "rewards", "returns", "normalizer", "vecnormalize", "rms"}
)
# These mean the same, unless the name also says that it is a model, as `model_val_loss_0.3.pt` does.
_NON_MODEL_FILE_WORDS = (vocabulary.METRIC | vocabulary.STATE) - vocabulary.GENERIC


def get_validation_error(
    context: DiscoveryContext, main_path: str, files: Sequence[str], *, may_read: bool = True
) -> str:
    """Return the validation error of the checkpoint at `main_path` with `files`, as words that follow its name.

    The result is empty if it is valid, or archived with no recorded result. Unless `may_read`, no file is opened.
    """
    has_checksum_error = False
    probed_paths = sorted(path for path in files if context.get_cached_result(path, weights.TOPIC))
    sampled_paths = set(_sample_evenly(probed_paths, _MAX_FILES))
    nan_paths = set()
    for path in probed_paths:
        file_errors = context.get_node_results(path, _TOPIC)
        if path in sampled_paths:
            entry = context.get_regular_file(path)
            if may_read and entry and not entry.digest:
                probe = partial(_validate_file, may_parse=not context.exceeds_limit(path))
                with suppress(OSError):  # The trainer may have just deleted it.
                    context.tree.get_probe_result(entry.path, _TOPIC, probe)
            file_errors.append(context.get_cached_result(path, _TOPIC))
        if CHECKSUM_ERROR in file_errors:
            has_checksum_error = True
        if NAN_ERROR in file_errors:
            nan_paths.add(path)
    if has_checksum_error:
        return CHECKSUM_ERROR
    if nan_paths and nan_paths & _select_model_files(context, main_path, probed_paths):
        return NAN_ERROR
    return ""


def _select_model_files(context: DiscoveryContext, main_path: str, probed_paths: Sequence[str]) -> set[str]:
    """Return those of `probed_paths` that hold the parameters of the checkpoint at `main_path`.

    The names of a file's tensors or its own name may show that. If neither does for any file, the largest one that is
    not auxiliary state is the model, together with its other shards.
    """
    model_paths = set()
    unidentified_paths = []
    has_identified_model = False
    for path in probed_paths:
        has_model_content = path == main_path or context.get_cached_result(path, weights.TOPIC).get("model")
        if has_model_content:
            model_paths.add(path)
        relative_path = path.removeprefix(f"{main_path}/")
        if relative_path == path:
            relative_path = path.rpartition("/")[2]
        words = names.split_masked_words(relative_path.rpartition(".")[0] or relative_path)
        if words & _AUXILIARY_FILE_WORDS:
            continue
        if has_model_content or words & vocabulary.MODEL:
            model_paths.add(path)
            has_identified_model = True
        elif not words & _NON_MODEL_FILE_WORDS:
            unidentified_paths.append(path)
    if unidentified_paths and not has_identified_model:
        shard_pattern = names.mask_numbers(max(unidentified_paths, key=context.get_size))
        model_paths.update(path for path in unidentified_paths if names.mask_numbers(path) == shard_pattern)
    return model_paths


def _validate_file(file: IO[bytes], size: int, *, may_parse: bool = True) -> str:
    """Return the validation error of the `size` bytes of `file`. Unless `may_parse`, only checksums are checked."""
    header = file.read(weights.MAGIC_BYTES)
    file.seek(0)
    with suppress(*pytorch.BAD_ZIP_ERRORS):
        if header.startswith(pytorch.ZIP_MAGIC):
            members = [member for member in pytorch.list_members(file) if member.compress_type == zipfile.ZIP_STORED]
            # With `set_crc32_options(False)`, PyTorch writes 0 for each CRC.
            if any(member.CRC and _is_member_corrupt(file, member, size) for member in members):
                return CHECKSUM_ERROR
            if may_parse and _has_nan_parameters(file, pytorch.read_tensors(file, members)):
                return NAN_ERROR
        elif (
            may_parse
            and safetensors.has_signature(header)
            and _has_nan_parameters(file, safetensors.read_tensors(file))
        ):
            return NAN_ERROR
    return ""


def _is_member_corrupt(file: IO[bytes], member: zipfile.ZipInfo, file_size: int) -> bool:
    data_offset = pytorch.read_data_offset(file, member)
    if file_size > _MAX_FULL_READ_BYTES:
        samples = _read_samples(file, data_offset, member.file_size)
        if all(any(sample) for sample in samples):
            return False
    file.seek(data_offset)
    crc = 0
    for offset in range(0, min(member.file_size, file_size), _BLOCK_BYTES):
        crc = crc32(file.read(min(_BLOCK_BYTES, member.file_size - offset)), crc)
    return crc != member.CRC


def _has_nan_parameters(file: IO[bytes], tensors: Iterable[Tensor]) -> bool:
    """Return whether one of `tensors` starts with NaN values. Buffers of metrics, which may start so, are skipped."""
    float_tensors = [tensor for tensor in tensors if tensor.dtype in _FLOAT_LAYOUTS]
    parameters = []
    for tensor in float_tensors:
        if names.split_words(tensor.name.rpartition(".")[2]) & _PARAMETER_WORDS:
            parameters.append(tensor)
    named_parameters = set(parameters)
    for tensor in float_tensors:
        if tensor in named_parameters or names.split_words(tensor.name) & _NON_PARAMETER_WORDS:
            continue
        if not named_parameters or _MATRIX_WORD in names.split_words(tensor.name.rpartition(".")[2]):
            parameters.append(tensor)

    for tensor in _sample_evenly(parameters, _MAX_TENSORS):
        type_code, infinity_bits = _FLOAT_LAYOUTS[tensor.dtype]
        sample = next(_read_samples(file, tensor.offset, tensor.size), b"")
        aligned_sample = sample[: len(sample) // 8 * 8]
        values = memoryview(aligned_sample).cast(type_code)  # type: ignore[call-overload]
        magnitude_mask = (1 << (8 * values.itemsize - 1)) - 1
        nan_count = sum((value & magnitude_mask) > infinity_bits for value in values)
        threshold = min(len(values), max(_MIN_NAN_COUNT, len(values) * _MIN_NAN_FRACTION))
        if len(values) > 1 and nan_count >= threshold:
            return True
    return False


def _read_samples(file: IO[bytes], start_offset: int, size: int) -> Iterator[bytes]:
    sample_count = min(_MIN_SAMPLES + size // _BLOCK_BYTES, _MAX_SAMPLES)
    for offset in _sample_evenly(range(0, size, _SAMPLE_BYTES), sample_count):
        file.seek(start_offset + offset)
        yield file.read(min(_SAMPLE_BYTES, size - offset))


def _sample_evenly[T](items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return at most `max_count` of `items`: the first, the last, and others evenly spaced."""
    if len(items) <= max_count:
        return items
    return [items[index * (len(items) - 1) // (max_count - 1)] for index in range(max_count)]
