"""Selects the best checkpoint: by the run's own record, else by its name, else by a metric. It never guesses."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from artsync._checkpoints import metric_tables, vocabulary
from artsync._checkpoints.discovery_context import Candidate, DiscoveryContext
from artsync._checkpoints.formats.huggingface import UNNAMED_METRIC
from artsync._checkpoints.latest import get_sort_key, group_by_directory, group_by_series, group_sorted
from artsync._checkpoints.names import UNNAMED_METRIC_PREFIX, normalize_metric_name

type _Extremes = dict[str, dict[str, Candidate]]  # By metric, then by mode: "min" or "max".

_NEUTRAL_WORDS = vocabulary.GENERIC | vocabulary.EPOCH | vocabulary.STEP | {"best", "v"}
_VERSION_SUFFIX = re.compile(r"-v\d+(?=\.\w+$|$)")


@dataclass(frozen=True)
class BestSelection:
    """The best checkpoint and the metric that selected it."""

    candidate: Candidate | None
    metric: str | None
    keep_reasons: dict[Candidate, str]  # Every candidate that may be the best by some measure, with the reason.


def select_best(
    context: DiscoveryContext,
    newest_by_directory: dict[str, Candidate],
    latest: Candidate | None,
    best_link_targets: list[Candidate],
    best_metric: tuple[str, str] | None,
) -> BestSelection:
    """Select the best candidate in `context`, preferring the directory of `latest`.

    The records are read from `newest_by_directory`. `best_link_targets` count as named best. `best_metric` is the
    configured metric and its mode.
    """
    selector = _BestSelector(context, latest, best_link_targets, best_metric)
    complete_candidates = [candidate for candidate in context.candidates.values() if candidate.is_complete]
    for directory, candidates in group_by_directory(complete_candidates).items():
        selector.add_directory(candidates, newest_by_directory[directory])
    return selector.select_candidate()


def get_score(candidate: Candidate, metric: str) -> float | None:
    """Return the finite value of `metric` for `candidate`, if it has one."""
    normalized_metric = normalize_metric_name(metric)
    for name, value in (candidate.logged_metrics | candidate.scores).items():
        if _is_same_metric(name, normalized_metric) and math.isfinite(value):
            return value
    return None


class _BestSelector:
    """Collects the evidence for the best checkpoint, one directory at a time."""

    def __init__(
        self,
        context: DiscoveryContext,
        latest: Candidate | None,
        best_link_targets: list[Candidate],
        best_metric: tuple[str, str] | None,
    ) -> None:
        self._context = context
        self._latest = latest
        self._configured_metric, self._mode = best_metric or ("", "")
        self._metric = normalize_metric_name(self._configured_metric)
        self._named_best = [*filter(_is_named_best, context.candidates.values()), *best_link_targets]
        self._named_best_directories = {candidate.directory for candidate in self._named_best}
        self._keep_reasons = dict.fromkeys(self._named_best, "named best")
        # A metric and its best candidate, by the directory whose checkpoints hold that record.
        self._records: dict[str, tuple[str, Candidate]] = {}
        self._series_winners: list[Candidate] = []  # The best of each series by the configured metric.

    def add_directory(self, candidates: list[Candidate], newest: Candidate) -> None:
        """Collect the records and metrics of `candidates`, the complete ones in the directory of `newest`."""
        records = self._read_records(candidates, newest)
        if records:
            matching_metrics = [metric for metric in records if _is_same_metric(metric, self._metric)]
            metric = next(iter(matching_metrics or records))
            self._records[newest.directory] = (metric, records[metric])

        logger_files = metric_tables.LoggerFiles()
        if any(candidate.format in metric_tables.COUNTER_BY_FORMAT for candidate in candidates):
            logger_files = metric_tables.find_logger_files(self._context, newest.directory)
        for series in group_by_series(candidates).values():
            self._add_series(series, logger_files, has_records=bool(records))

    def select_candidate(self) -> BestSelection:
        """Return the best candidate by the strongest evidence that identifies exactly one."""
        # Lightning's `hpc_ckpt_1.ckpt` is far from the best that it records, so the record holder's directory decides.
        records = list(self._records.values())
        if self._latest and self._latest.directory in self._records:
            records = [self._records[self._latest.directory]]
        if best := _get_unique(self._prefer_latest_directory([target for _, target in records])):
            metric = next(metric for metric, target in records if target is best)
            return BestSelection(best, None if metric == UNNAMED_METRIC else metric, self._keep_reasons)

        named_best = [candidate for candidate in self._named_best if candidate.is_complete]
        if best := _select_by_name(self._prefer_latest_directory(named_best), self._metric):
            return BestSelection(best, _get_metric_in_name(best), self._keep_reasons)

        best = self._select_by_value() or _get_unique(self._prefer_latest_directory(self._series_winners))
        return BestSelection(best, self._configured_metric if best else None, self._keep_reasons)

    def _read_records(self, candidates: list[Candidate], newest: Candidate) -> dict[str, Candidate]:
        """Return, by metric, the best that the newest of `candidates` record. Older ones hold stale records."""
        if newest.best_records:
            # Callbacks save one after another, so files of the same step can disagree.
            holders = [newest]
            for candidate in candidates:
                if candidate.recorded_counters and candidate.recorded_counters == newest.recorded_counters:
                    holders.append(candidate)
        else:
            holders = [candidate for candidate in candidates if candidate.best_records][-1:]

        targets_by_metric: dict[str, list[Candidate]] = defaultdict(list)
        for holder in holders:
            for metric, path in holder.best_records:
                if not metric:
                    continue
                target = self._context.resolve_recorded_path(path, holder.directory)
                if target and target.is_complete:
                    targets_by_metric[metric].append(target)
                elif holder is holders[0] and newest is self._latest:
                    problem = "incomplete" if target else "not in this run"
                    self._context.add_warning(
                        f"{holder.path} records {path} as the best checkpoint, but that is {problem}"
                    )

        series_heads = [series[-1] for series in group_by_series(candidates).values()]
        for holder in holders + series_heads:
            for metric, path in holder.best_records:
                if metric and (target := self._context.resolve_recorded_path(path, holder.directory)):
                    self._keep_reasons.setdefault(target, f"recorded as best ({metric})")

        records = {}
        for metric, targets in targets_by_metric.items():
            records[metric] = max(targets, key=lambda target: target.recorded_counters.get("step", 0))
        return records

    def _add_series(
        self, series: list[Candidate], logger_files: metric_tables.LoggerFiles, *, has_records: bool
    ) -> None:
        """Find the best of `series` by the configured metric. With no such evidence, keep each metric's extremes."""
        unparsed_paths = []
        if series[0].format in metric_tables.COUNTER_BY_FORMAT:
            unparsed_paths = logger_files.unparsed_paths
        elif self._metric and all(get_score(candidate, self._metric) is None for candidate in series):
            unparsed_paths = self._load_table_values(series)

        score_extremes = _find_extremes({candidate: candidate.scores for candidate in series})
        has_scores = any(_is_same_metric(name, self._metric) for name in score_extremes)
        if self._metric and unparsed_paths and not has_scores:
            reason = f"it may be the best, since {unparsed_paths[0]} exceeds a limit on parsing"
            for candidate in series:
                self._keep_reasons.setdefault(candidate, reason)

        embedded_extremes = _find_extremes({candidate: candidate.logged_metrics for candidate in series})
        if series[0].format == "huggingface":
            log_extremes = embedded_extremes
        else:
            log_extremes = metric_tables.rank_candidates(logger_files.summaries, series)
        if winner := self._get_winner(embedded_extremes | log_extremes | score_extremes):
            self._series_winners.append(winner)
            self._keep_reasons.setdefault(winner, f"best {self._metric} of its series")
        elif not has_records:
            if series[0].directory not in self._named_best_directories:
                for name, extremes in log_extremes.items():
                    if name.startswith(("val", "eval")):
                        score_extremes[name] = extremes
            self._keep_extremes(score_extremes)

    def _load_table_values(self, series: list[Candidate]) -> list[str]:
        """Give `series` the configured metric's values from a table. Return the tables that exceed a limit."""
        column = metric_tables.find_metric_column(self._context, series, self._metric)
        # The first alignment is applied last, so that its values remain. The best of each is kept.
        for values in reversed(column.alignments):
            self._keep_reasons.setdefault(_get_extreme(values, self._mode), f"best {self._metric}")
            for candidate in series:
                candidate.logged_metrics = candidate.logged_metrics | {self._metric: values.get(candidate, math.nan)}
        return column.unparsed_paths

    def _get_winner(self, extremes_by_metric: _Extremes) -> Candidate | None:
        for name, extremes in extremes_by_metric.items():
            if _is_same_metric(name, self._metric):
                return extremes.get(self._mode)
        return None

    def _keep_extremes(self, extremes_by_metric: _Extremes) -> None:
        for name, extremes in extremes_by_metric.items():
            for mode, candidate in extremes.items():
                adjective = "lowest" if mode == "min" else "highest"
                self._keep_reasons.setdefault(candidate, f"{adjective} {name}")

    def _prefer_latest_directory(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return those of `candidates` in the directory of the latest checkpoint, or all if there are none."""
        if self._latest is None:
            return candidates
        return [candidate for candidate in candidates if candidate.directory == self._latest.directory] or candidates

    def _select_by_value(self) -> Candidate | None:
        """Return the best of the series' winners, if each has a value of the configured metric."""
        values = {}
        for winner in self._series_winners:
            for name, value in (winner.logged_metrics | winner.scores).items():
                if _is_same_metric(name, self._metric):
                    values[winner] = value
        if not values or len(values) < len(self._series_winners):
            return None
        return _get_extreme(values, self._mode)


def _select_by_name(named_best: list[Candidate], metric: str) -> Candidate | None:
    """Select one of `named_best`. The later of a series wins, and `metric` decides `best_acc` or `best_loss`."""
    heads = []
    for series in group_sorted(named_best, lambda candidate: _VERSION_SUFFIX.sub("", candidate.series)).values():
        if len({(candidate.name.version, candidate.name.order) for candidate in series}) < len(series):
            return None  # Only their metrics differ, and the names do not give the direction.
        heads.append(max(series, key=lambda candidate: (candidate.name.version, get_sort_key(candidate))))

    matching_heads = []
    unlabeled_heads = []
    for head in heads:
        label = "".join(word for word in head.name.words if word not in _NEUTRAL_WORDS)
        if not label:
            unlabeled_heads.append(head)
        elif metric.endswith(label):
            matching_heads.append(head)
    unnumbered_heads = [head for head in unlabeled_heads if not head.name.order]
    for group in (heads, matching_heads, unlabeled_heads, unnumbered_heads):
        if best := _get_unique(group):
            return best
    return None


def _is_named_best(candidate: Candidate) -> bool:
    """Return whether the name of `candidate` or of its directory says so: `best_model/`, `checkpoints_best/`."""
    directory_name = candidate.directory.rpartition("/")[2]
    directory_words = set(re.split(r"[-_.]", directory_name.lower()))
    return candidate.name.is_best or directory_words - vocabulary.MODEL == {"best"}


def _get_metric_in_name(candidate: Candidate) -> str | None:
    """Return the metric in the name of `candidate`, if there is exactly one and it is labeled."""
    metrics = list(candidate.name.metrics)
    if len(metrics) == 1 and not metrics[0].startswith(UNNAMED_METRIC_PREFIX):
        return metrics[0]
    return None


def _is_same_metric(name: str, normalized_metric: str) -> bool:
    return bool(normalized_metric) and normalize_metric_name(name) == normalized_metric


def _find_extremes(metrics_by_candidate: dict[Candidate, dict[str, float]]) -> _Extremes:
    values_by_metric: dict[str, dict[Candidate, float]] = defaultdict(dict)
    for candidate, metrics in metrics_by_candidate.items():
        for name, value in metrics.items():
            if not math.isnan(value):
                values_by_metric[name][candidate] = value
    extremes = {}
    for name, values in values_by_metric.items():
        extremes[name] = {"min": _get_extreme(values, "min"), "max": _get_extreme(values, "max")}
    return extremes


def _get_extreme(values: Mapping[Candidate, float], mode: str) -> Candidate:
    if mode == "min":
        return min(values, key=values.__getitem__)
    return max(values, key=values.__getitem__)


def _get_unique(candidates: list[Candidate]) -> Candidate | None:
    return candidates[0] if len(set(candidates)) == 1 else None
