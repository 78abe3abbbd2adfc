"""Parses checkpoint names: which number is progress, which are metrics, and which only identify a series."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from artsync._checkpoints import vocabulary

UNNAMED_METRIC_PREFIX = "number "  # Followed by the metric's position in the name.

_TOKEN = re.compile(
    r"""(?P<uuid>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})
      | (?P<date>20\d\d(?P<dash>[-_.]?)(?:0[1-9]|1[0-2])(?P=dash)(?:0[1-9]|[12]\d|3[01])
                 (?:[-_T+ ]?[0-2]\d(?P<colon>[-_:.]?)[0-5]\d(?:(?P=colon)[0-5]\d)?(?:\+\d\d)?)?(?!\d)
               | 1[5-9]\d{5}(?!000)\d{3}(?:\.\d+)?(?!\d))
      | (?P<shard>\d+[-_]of[-_]\d+)
      | (?P<real>(?:(?<=[-=_])-)?(?:(?<![a-zA-Z]\.)(?<!\d)(?<!\.ep)\d+\.\d+(?!\d|\.\d)(?:e-\d+)?|\d+e-\d+)
               | (?<==)(?:nan|-?inf)(?![a-z]))
      | (?P<integer>\d+)
      | (?P<word>[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+)""",
    re.VERBOSE,
)
_VERSION = re.compile(r"-v(\d{1,9})$")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HASH_OR_NUMBER = re.compile(r"[0-9a-f]{16,}|\d+")
_SHARD = re.compile(r"(?<!\d)(?P<index>\d{1,9})[-_]of[-_](?P<total>\d{1,9})(?=\D*$)")
_WORLD_RANK = re.compile(r"world_size_(?P<total>\d{1,9})_rank_(?P<index>\d{1,9})")
_ZERO_RANK = re.compile(r"(?<=zero_pp_rank_)(?P<index>\d{1,9})(?P<total>)")
_INDEXED_NETWORK_WORDS = ("critic", "q", "qf", "value", "target")
_UNIT_WORDS = vocabulary.COUNTED | {"epoch", "step", "iter"}
_IDENTIFYING_WORDS = vocabulary.ARCHITECTURE | vocabulary.METRIC | vocabulary.LABELS | vocabulary.UNFINISHED
_MAX_COUNTER_DIGITS = 18
# A number padded to this width, as in `test-000003`, is a counter, whatever word precedes it.
_MIN_PADDED_COUNTER_DIGITS = 6
_MIN_AGENT_STEP = 100  # `agent_2` is one of several agents, and `agent_4800` is a step.


@dataclass
class ParsedName:
    """The parts of a file or directory name without its suffix."""

    pattern: str = ""  # The name with progress and metrics masked: `net_g_#` for `net_g_500`.
    family: str = ""  # Without component words as well: `cats #` for `cats_g_500` and `cats_optim_500`.
    identity: frozenset[str] = frozenset()  # What may distinguish series: `seed=1`, `qf=2`, `resnet`, `best`, a date.
    settings: frozenset[str] = frozenset()  # The subset of `identity` that all components of one save share.
    words: tuple[str, ...] = ()
    step: int | None = None
    unit: str = ""  # Of `step`: "step", "epoch", or empty if the name has none.
    epoch: int | None = None
    order: tuple[int, ...] = ()  # Every number that may be progress, the most significant first.
    metrics: dict[str, float] = field(default_factory=dict)
    date: str = ""
    version: int = 0  # Lightning's `-v1`.
    is_component: bool = False  # It names one part of a checkpoint, as `G`, `optim` and `rank1` do.

    def has_any_word(self, words: frozenset[str]) -> bool:
        """Return whether the name contains one of `words`."""
        return not words.isdisjoint(self.words)

    @property
    def custom_words(self) -> frozenset[str]:
        """The words that may name a run, so that `cats_optim_5` is not merged with `dogs_5`."""
        return frozenset(self.words) - vocabulary.COMMON

    @property
    def is_best(self) -> bool:
        """Whether the name has the label `best`."""
        return "best" in self.words

    @property
    def is_last(self) -> bool:
        """Whether the name has a label such as `last`, `latest` or `final`, and not `best`."""
        return self.has_any_word(vocabulary.LAST) and not self.is_best


@dataclass
class _Token:
    kind: str  # The name of a group in `_TOKEN`.
    text: str
    separator: str  # The text between the previous token and this one.


class _ProgressCounter(NamedTuple):
    token_index: int
    unit: str  # "epoch", "step", or empty if the number has no label.
    value: int


def parse_name(stem: str) -> ParsedName:
    """Parse `stem`, a file or directory name without its suffix."""
    tokens = _tokenize(stem)
    name = ParsedName(words=tuple(token.text for token in tokens if token.kind == "word"))
    if version := _VERSION.search(stem):
        name.version = int(version[1])

    masks: dict[int, str] = {}  # By token index: "#" for progress, "*" for a metric and "@" for a date.
    counters: list[_ProgressCounter] = []
    component_indexes: set[int] = set()
    for index, token in enumerate(tokens):
        previous_text = tokens[index - 1].text if index else ""
        is_consumed_count = token.kind != "word" and previous_text in vocabulary.CONSUMED
        if token.kind == "date":
            name.date = re.sub(r"\D", "", token.text)
        elif is_consumed_count and any(counter.unit == "step" for counter in counters):
            masks[index] = "*"
        elif token_count := _count_component_tokens(tokens, index):
            component_indexes.update(range(index + 1 - token_count, index + 1))
        elif token.kind == "real":
            metric = _get_metric_name(tokens, index)
            # An unnamed value is a metric after the step, as in `weights.03-0.25`, and a setting in `model_0.1_epoch5`.
            if metric == "" and counters:
                metric = f"{UNNAMED_METRIC_PREFIX}{len(name.metrics) + 1}"
            if metric:
                name.metrics[metric] = float(token.text)
                masks[index] = "*"
            elif token.separator == "=" and previous_text not in vocabulary.SETTING:
                name.metrics[previous_text] = float(token.text)  # Not masked, since `kappa=0.7` may be a setting.
        elif token.kind == "integer" and (counter := _parse_counter(tokens, index)):
            counters.append(counter)

    masks |= dict.fromkeys(_set_progress(name, counters, tokens), "#")
    if not name.order:
        masks |= {index: "@" for index, token in enumerate(tokens) if token.kind == "date"}
    counter_indexes = {counter.token_index for counter in counters}
    _set_identity(name, tokens, component_indexes | masks.keys() | counter_indexes)
    name.is_component = bool(component_indexes)

    family_parts = []
    for index, token in enumerate(tokens):
        masked_text = masks.get(index, token.text)
        name.pattern += token.separator + masked_text
        if index not in component_indexes and token.text not in vocabulary.GENERIC and masked_text != "*":
            family_parts.append(masked_text)
    name.family = " ".join(family_parts)
    return name


def parse_prefix(prefix: str) -> ParsedName:
    """Parse a TensorFlow or MXNet `prefix`. Both append the step to the given name, so the last number is the step."""
    name = parse_name(prefix)
    match = re.fullmatch(r"(.+)-(\d{1,18})", prefix)
    if match and not name.unit and not name.date:
        name.step = int(match[2])
        name.order = (name.step,)
        if "#" not in name.pattern:
            name.pattern = f"{match[1]}-#"
    return name


def mask_numbers(text: str) -> str:
    """Replace each number and hash in `text` with `0`, so that `img_1.pt` to `img_9999.pt` are classified once."""
    return _HASH_OR_NUMBER.sub("0", text)


@lru_cache(maxsize=4096)
def split_words(text: str) -> frozenset[str]:
    """Return the words in `text`, in lower case. This is much faster than `parse_name`."""
    return frozenset(map(str.lower, _WORD.findall(text)))


def split_masked_words(text: str) -> frozenset[str]:
    """Return the words in `text`, without the letters of any hash."""
    return split_words(mask_numbers(text))


def normalize_metric_name(name: str) -> str:
    """Return one spelling of `name` for `val/loss`, `val-loss` and `Val_Loss`."""
    return re.sub(r"[\W_]", "", name.lower())


def has_all_shards(paths: Iterable[str]) -> bool:
    """Return whether `paths` has all of each set: `name-00001-of-00003`, `world_size_2_rank_1` or ZeRO's ranks."""
    indexes_by_set: dict[tuple[str, str, str], set[int]] = defaultdict(set)
    max_zero_rank = 0
    for path in paths:
        if "of" not in path and "rank" not in path:
            continue
        if match := _WORLD_RANK.search(path) or _SHARD.search(path) or _ZERO_RANK.search(path):
            index = int(match["index"])
            indexes_by_set[path[: match.start()], match["total"], path[match.end() :]].add(index)
            if not match["total"]:
                max_zero_rank = max(max_zero_rank, index)
    for (_, total, _), indexes in indexes_by_set.items():
        # ZeRO's names have no total, but all its ranks write each kind of file that one of them does.
        expected_count = int(total) if total else max_zero_rank + 1
        if len(indexes) < expected_count:
            return False
    return True


def _tokenize(stem: str) -> list[_Token]:
    tokens = []
    previous_end = 0
    for match in _TOKEN.finditer(stem):
        tokens.append(_Token(match.lastgroup or "", match[0].lower(), stem[previous_end : match.start()]))
        previous_end = match.end()
    return tokens


def _count_component_tokens(tokens: list[_Token], index: int) -> int:
    """Return how many `tokens`, ending at `index`, say which component of a checkpoint a file is."""
    token = tokens[index]
    previous_text = tokens[index - 1].text if index else ""
    if token.kind == "integer" and previous_text in vocabulary.RANK and not _is_padded_counter(token):
        return 2  # `rank_1`
    if token.kind == "integer" and previous_text == "size" and tokens[index - 2].text == "world":
        return 3  # `world_size_8`
    if token.kind == "shard" or token.text in vocabulary.COMPONENT:
        return 1
    if token.text in ("0", "1", "2") and previous_text in _INDEXED_NETWORK_WORDS:
        # `critic_1_500` is step 500 of the first of two critics.
        return int(any(later.kind == "integer" for later in tokens[index + 1 :]))
    is_decay = token.kind == "real" and previous_text == "ema"  # `ema_0.999`
    is_direction = previous_text in ("g", "d") and token.text in ("a", "b")  # `G_A`
    return int(is_decay or is_direction)


def _get_metric_name(tokens: list[_Token], value_index: int) -> str | None:
    """Return the metric whose value is at `value_index`: empty if unnamed, or None for a setting such as `lr0.1`."""
    label: list[str] = []
    for index in reversed(range(value_index)):
        token = tokens[index]
        is_label_word = token.kind == "word" and token.text not in vocabulary.MODEL and token.text != "best"
        follows_metric = index > 0 and tokens[index - 1].text in vocabulary.METRIC
        is_metric_suffix = token.kind == "integer" and not token.separator and follows_metric  # `top5`
        if not is_label_word and not is_metric_suffix:
            break
        label.insert(0, token.text)
    if not label:
        return ""
    if label[-1] in vocabulary.SETTING:
        return None
    for index, word in enumerate(label):
        if word in vocabulary.METRIC or word == "train":
            return "".join(label[index:])
    return None


def _is_padded_counter(token: _Token) -> bool:
    return len(token.text) >= _MIN_PADDED_COUNTER_DIGITS and token.text.startswith("0")


def _parse_counter(tokens: list[_Token], index: int) -> _ProgressCounter | None:
    """Parse the integer at `index` in `tokens`, if it may count progress."""
    token = tokens[index]
    if len(token.text) > _MAX_COUNTER_DIGITS:
        return None
    previous_word = tokens[index - 1].text if index and tokens[index - 1].kind == "word" else ""
    next_token = tokens[index + 1] if index + 1 < len(tokens) else _Token("", "", " ")
    is_in_thousands = next_token.text == "k" and not next_token.separator
    value = int(token.text)
    if is_in_thousands:
        value *= 1000

    if previous_word in vocabulary.EPOCH:
        return _ProgressCounter(index, "epoch", value)
    if previous_word in vocabulary.STEP:
        return _ProgressCounter(index, "step", value)
    # `model_steps_500` counts, but in `cats_steps_500` the user may have named a setting.
    has_plural_label = previous_word in ("steps", "iters", "iterations")
    if has_plural_label and all(earlier.text in vocabulary.MODEL for earlier in tokens[: index - 1]):
        return _ProgressCounter(index, "step", value)
    if _is_padded_counter(token) and previous_word not in ("seed", "job", "id"):
        return _ProgressCounter(index, "", value)
    if previous_word in ("agent", "wd") and value >= _MIN_AGENT_STEP:
        return _ProgressCounter(index, "", value)
    if previous_word in vocabulary.SETTING or previous_word in vocabulary.METRIC:
        return None  # `seed_42`, `top5`

    # The unit follows the number in `1000_steps`. In `3_epoch_9`, it belongs to the next number.
    has_next_number = index + 2 < len(tokens) and tokens[index + 2].kind == "integer"
    if next_token.text in _UNIT_WORDS and not has_next_number:
        return _ProgressCounter(index, "epoch" if next_token.text.startswith("ep") else "step", value)
    follows_component = index >= 2 and tokens[index - 2].text in ("g", "d")  # `G_B_50`, unlike `vit_b_16`
    if previous_word in vocabulary.ARCHITECTURE and token.text in vocabulary.MODEL_SIZES and not follows_component:
        return None
    if not next_token.separator and not (is_in_thousands and previous_word in vocabulary.MODEL):
        return None  # `7b`, but not `model_20k`
    is_zero_padded = len(token.text) > 2 and token.text.startswith("0")
    if previous_word and not token.separator and previous_word not in vocabulary.MODEL and not is_zero_padded:
        return None  # `cifar10`, but not `model7`
    return _ProgressCounter(index, "", value)


def _set_progress(name: ParsedName, counters: list[_ProgressCounter], tokens: list[_Token]) -> list[int]:
    """Set the progress of `name` from `counters`. Return the indexes of the `tokens` that are certainly progress."""
    if not counters:
        return []
    epochs = [counter for counter in counters if counter.unit == "epoch"]
    steps = [counter for counter in counters if counter.unit == "step"]
    unlabeled = [counter for counter in counters if not counter.unit]
    name.order = tuple(counter.value for counter in epochs + steps + unlabeled)
    if epochs:
        name.epoch = epochs[-1].value

    if steps or epochs:
        step_counters = steps or epochs
        progress_counters = epochs + steps
    else:
        padded = [counter for counter in unlabeled if _is_padded_counter(tokens[counter.token_index])]
        step_counters = padded if padded == unlabeled[-1:] else unlabeled  # `style-2-000003` is step 3.
        progress_counters = step_counters
    name.step = max(counter.value for counter in step_counters)
    name.unit = step_counters[0].unit
    if len(step_counters) > 1 or len(epochs) > 1:
        return []  # In `model_3_1000` either number may be a seed or a rank, so no other name shares its series.
    return [counter.token_index for counter in progress_counters]


def _set_identity(name: ParsedName, tokens: list[_Token], excluded_indexes: set[int]) -> None:
    """Set the `identity` and `settings` of `name` from the `tokens` that are not at `excluded_indexes`."""
    identity = set()
    for index, token in enumerate(tokens):
        if index in excluded_indexes:
            continue
        if token.kind == "date":
            identity.add(f"={token.text}")
        elif token.kind != "word":
            identity.add(f"{tokens[index - 1].text}={token.text}")
        elif token.text in _IDENTIFYING_WORDS:
            identity.add(token.text)
    name.identity = frozenset(identity)
    if name.is_best or name.metrics:  # `best_reward` names a metric, and `reward_5` a network.
        name.settings = name.identity
    else:
        name.settings = frozenset(term for term in identity if not _may_name_component(term))


def _may_name_component(identity_term: str) -> bool:
    """Return True for `lstm`, `reward` and `qf=2`, and False for `last`, `seed=2`, `resnet=50` and a date."""
    word, _, number = identity_term.partition("=")
    if not number:
        return word not in vocabulary.LAST | vocabulary.UNFINISHED
    return word.isalpha() and len(number) <= 2 and word not in vocabulary.RUN_SETTING | vocabulary.ARCHITECTURE
