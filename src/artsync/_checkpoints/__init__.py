"""Finds, validates and orders checkpoints, with no framework imported and nothing unpickled.

`find_checkpoints` in `catalog` runs these stages in order:

1. `formats` finds the components: each file or directory that holds weights. `names` and `directory_names` parse
   their paths, and `weights` probes their bytes. The user's `patterns` override all of that.
2. `assembly` merges the components of each step, and `sidecars` adds the files without a model, such as an optimizer.
3. `pointers` reads what the trainer has committed, and `completeness` marks the steps with a missing file.
4. `lineage`, `links` and `latest` select the latest checkpoint, and `best` the best. `validation` checks those two,
   and `dependencies` finds the other files that a resume requires.
"""

from artsync._checkpoints.catalog import find_checkpoints
from artsync._checkpoints.dependencies import list_inference_files
from artsync._checkpoints.discovery_context import format_limit_warnings
from artsync._checkpoints.formats.directory_contents import is_save_marker
from artsync._checkpoints.formats.huggingface import find_final_trainer_state
from artsync._checkpoints.lineage import LineageAttempts, extend_lineage
from artsync._checkpoints.model import Checkpoint, CheckpointCatalog, TrainingProgress, is_behind
from artsync._checkpoints.patterns import check_pattern
from artsync._checkpoints.pointers import build_pointer_files
from artsync._checkpoints.shards import (
    NODE_TOPIC,
    find_checkpoints_with_missing_ranks,
    find_truncated_files,
    get_recorded_counters,
    has_rank_numbers,
    is_sharded,
    is_weights_file,
)

__all__ = [
    "NODE_TOPIC",
    "Checkpoint",
    "CheckpointCatalog",
    "LineageAttempts",
    "TrainingProgress",
    "build_pointer_files",
    "check_pattern",
    "extend_lineage",
    "find_checkpoints",
    "find_checkpoints_with_missing_ranks",
    "find_final_trainer_state",
    "find_truncated_files",
    "format_limit_warnings",
    "get_recorded_counters",
    "has_rank_numbers",
    "is_behind",
    "is_save_marker",
    "is_sharded",
    "is_weights_file",
    "list_inference_files",
]
