"""Reads MLflow's file store, in which a run's directory has `meta.yaml` and a file for each metric and parameter."""

from contextlib import suppress

from artsync._analysis.metric_files.metric_log import MetricLog
from artsync._tree import Tree

METADATA_FILE = "meta.yaml"
CHARACTER_COSTS = {"\n": 48}


def find_value_files(tree: Tree, subdirectory: str) -> dict[str, str]:
    """Map each file in the `subdirectory` (`metrics` or `params`) of an MLflow run in `tree` to its value's name."""
    run_prefixes = [
        path.removesuffix(METADATA_FILE) for path in tree.entries if f"/{path}".endswith(f"/{METADATA_FILE}")
    ]
    prefixes = tuple(f"{prefix}{subdirectory}/" for prefix in run_prefixes if not _is_hidden(prefix))
    names_by_path = {}
    for path in tree.entries:
        if path.startswith(prefixes) and tree.entries[path].kind == "file":
            names_by_path[path] = _get_value_name(path, subdirectory)
    return names_by_path


def parse_metric_file(text: str, log: MetricLog) -> None:
    """Add the points in `text` to `log`. Each line has a timestamp, a value and a step."""
    series = log.get_or_create_series(_get_value_name(log.path, "metrics"), "step")
    complete_lines = text.split("\n")[:-1]
    for line in complete_lines:
        with suppress(ValueError):
            timestamp, value, step = line.split()[:3]
            series.append_point(float(step), float(value))
            log.start_time = log.start_time or timestamp


def _is_hidden(path: str) -> bool:
    return "/." in f"/{path}"


def _get_value_name(path: str, subdirectory: str) -> str:
    return f"/{path}".split(f"/{subdirectory}/", 1)[1]
