"""Reads and validates decisions.csv, the reviewer's corrections, which persist across reruns."""

import copy
import csv
import functools
import io
import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from typing import NamedTuple

import numpy as np

from synvis.errors import SynvisError, require
from synvis.results.outputs import Outputs
from synvis.review.merge_constraints import require_consistent
from synvis.store import records, storage
from synvis.store.runs import compute_digest, read_run
from synvis.store.spreadsheet import unescape_formulas
from synvis.text.keys import make_identity_key

DECISIONS_FILE = "decisions.csv"
COLUMNS = ("action", "tag", "other", "uri")
# The columns that each action requires. All others must be empty, except _OPTIONAL_COLUMNS.
COLUMNS_BY_ACTION = {
    "merge": ("tag", "other"),
    "separate": ("tag", "other"),
    "detach": ("tag",),
    "rename": ("tag", "other"),
    "parent": ("tag",),
    "drop_tag": ("tag",),
    "keep_tag": ("tag",),
    "keep": ("tag", "uri"),
    "drop": ("tag", "uri"),
    "retag": ("tag", "other", "uri"),
    "add": ("tag", "uri"),
    "duplicate": ("uri",),
    "distinct": ("uri",),
}
# An empty `other` means no parent, or all the images of the duplicate group.
_OPTIONAL_COLUMNS = {("parent", "other"), ("duplicate", "other"), ("distinct", "other")}
PAIR_ACTIONS, IMAGE_TAG_ACTIONS = ("merge", "separate"), ("keep", "drop", "retag", "add")
DUPLICATE_ACTIONS = ("duplicate", "distinct")
SYNSET_ACTIONS = (*PAIR_ACTIONS, "detach", "rename")
_MAX_FILE_BYTES = 256 << 20
_CODE_BY_ACTION = {action: code for code, action in enumerate(COLUMNS_BY_ACTION)}
# Each action with which columns it requires. A line of such a shape needs no check per column.
_VALID_SHAPES = {
    (action, *(column in required for column in COLUMNS[1:]))
    for action, required in COLUMNS_BY_ACTION.items()
}


class Decision(NamedTuple):
    action: str
    tag: str = ""
    other: str = ""
    uri: str = ""
    line: int = 0

    @property
    def target_key(self) -> tuple[str, ...]:
        """The key of the pair, image or tag. The last decision per key overrides the others."""
        if self.action in PAIR_ACTIONS:
            return "pair", *sorted((self.tag, self.other))
        if self.action in DUPLICATE_ACTIONS:
            return "duplicate", *sorted((self.other, self.uri))
        if self.action == "keep_tag":
            return "drop_tag", self.tag, ""
        return "image" if self.uri else self.action, self.tag, self.uri

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that must exist for the decision to apply. `add` may create its tag."""
        if self.action in PAIR_ACTIONS or (self.action == "parent" and self.other):
            return self.tag, self.other
        return (self.tag,) if self.tag and self.action != "add" else ()


class DecisionError(SynvisError):
    """`decision`, a line of the file at `location`, is invalid or contradicts other lines."""

    def __init__(self, location: str, decision: Decision, problem: str) -> None:
        super().__init__(location, decision, problem)
        self.location, self.decision, self.problem = location, decision, problem

    def __str__(self) -> str:
        return f"{self.location}, line {self.decision.line}: {self.problem}"


class TagNormalizer:
    """Gives decisions the letter case and spacing of `tags`, where that is unambiguous."""

    def __init__(self, tags: Collection[str]) -> None:
        self._tags = tags if isinstance(tags, Mapping | Set) else set(tags)

    @functools.cached_property
    def _tag_by_key(self) -> dict[str, str | None]:
        """The tag of each identity key; None if several tags share the key."""
        tag_by_key: dict[str, str | None] = {}
        for tag in self._tags:
            key = make_identity_key(tag)
            tag_by_key[key] = None if key in tag_by_key else tag
        return tag_by_key

    def _normalize_tag(self, text: str) -> str:
        if not text or text in self._tags:
            return text
        return self._tag_by_key.get(make_identity_key(text)) or text

    def normalize_decision(self, decision: Decision) -> Decision:
        action, tag, other, uri, line = decision
        tag = self._normalize_tag(tag)
        if other and action != "rename" and action not in DUPLICATE_ACTIONS:
            other = self._normalize_tag(other)
        # If only one of `Cat` and `cat` remains, do not pair it with itself.
        is_collapsed = tag == other and action in (*PAIR_ACTIONS, "parent")
        if is_collapsed or (tag == decision.tag and other == decision.other):
            return decision
        return Decision(action, tag, other, uri, line)


class Decisions:
    """A validated, immutable list of decisions. Invalid or conflicting lines raise SynvisError."""

    def __init__(self, lines: Iterable[Decision] = (), location: str = DECISIONS_FILE) -> None:
        self.location, self.lines = location, list[Decision]()
        # Only grows, and is shared with derived copies, so that no edit copies it.
        self._id_by_key: dict[tuple[str, ...], int] = {}
        self._action_codes, self._key_ids = np.empty(0, np.int8), np.empty(0, np.int32)
        self._assign_suffix(0, list(lines))
        require_consistent(self)

    def _assign_suffix(self, start: int, new_lines: list[Decision]) -> None:
        """Replace `lines[start:]` with `new_lines`, without modifying the previous list."""
        id_by_key, key_ids = self._id_by_key, []
        for decision in new_lines:
            self._validate_columns(decision)
            key_ids.append(id_by_key.setdefault(decision.target_key, len(id_by_key)))
        codes = np.array([_CODE_BY_ACTION[decision.action] for decision in new_lines], np.int8)
        self.lines = self.lines[:start]
        self.lines += new_lines
        self._action_codes = np.append(self._action_codes[:start], codes)
        self._key_ids = np.append(self._key_ids[:start], np.array(key_ids, np.int32))
        indices = np.arange(len(self.lines), dtype=np.int32)
        self._last_indices = np.full(len(id_by_key), -1, np.int32)  # by key id
        np.maximum.at(self._last_indices, self._key_ids, indices)
        self.is_effective: np.ndarray = self._last_indices.take(self._key_ids) == indices

    def replace_suffix(self, start: int, lines: Iterable[Decision]) -> Decisions:
        """Return a copy with `lines` in place of those from index `start`, which alone are read."""
        updated, new_lines = copy.copy(self), list(lines)
        updated._assign_suffix(start, new_lines)
        if any(decision.action in SYNSET_ACTIONS for decision in self.lines[start:] + new_lines):
            require_consistent(updated)
        return updated

    def count_common_prefix(self, other: Decisions) -> int:
        """Return the number of leading lines that equal those of `other`."""
        count = min(len(self.lines), len(other.lines))
        is_different = map(operator.ne, self.lines, other.lines)
        return next(itertools.compress(range(count), is_different), count)

    def __bool__(self) -> bool:
        return bool(self.lines)

    @property
    def effective(self) -> list[Decision]:
        """The lines that no later line overrides, in file order."""
        return list(itertools.compress(self.lines, self.is_effective.tobytes()))

    @property
    def effective_count(self) -> int:
        return int(np.count_nonzero(self.is_effective))

    def find_effective_index(self, decision: Decision) -> int | None:
        """Return the index of the effective line about the target of `decision`, if any."""
        key_id = self._id_by_key.get(decision.target_key, len(self._last_indices))
        index = int(self._last_indices[key_id]) if key_id < len(self._last_indices) else -1
        return index if index >= 0 else None

    def _mask_actions(self, actions: Collection[str]) -> np.ndarray:
        is_selected = np.array([action in actions for action in COLUMNS_BY_ACTION])
        return np.asarray(is_selected.take(self._action_codes))

    def get_lines(self, indices: np.ndarray) -> list[Decision]:
        return list(map(self.lines.__getitem__, indices.tolist()))

    def filter_by_action(self, *actions: str) -> list[Decision]:
        """Return the effective decisions with one of `actions`, in file order."""
        return self.get_lines(np.flatnonzero(self._mask_actions(actions) & self.is_effective))

    def list_lines(self, *actions: str) -> list[Decision]:
        """Return the lines with one of `actions`, including the overridden ones."""
        return self.get_lines(np.flatnonzero(self._mask_actions(actions)))

    @property
    def fingerprint(self) -> str:
        return compute_digest([decision[:4] for decision in self.effective])

    def create_error(self, decision: Decision, problem: str) -> SynvisError:
        return DecisionError(self.location, decision, problem)

    def normalize_tags(self, tags: Collection[str]) -> Decisions:
        """Return the decisions with the letter case and spacing of `tags`, where unambiguous."""
        lines = list(map(TagNormalizer(tags).normalize_decision, self.lines))
        return self if lines == self.lines else Decisions(lines, self.location)

    def find_missing_tag_decisions(self, tags: Collection[str]) -> list[Decision]:
        """Return the effective decisions that refer to a tag that is not in `tags`."""
        tag_set = set(tags)
        return [d for d in self.normalize_tags(tag_set).effective if not tag_set.issuperset(d.tags)]

    def _validate_columns(self, decision: Decision) -> None:
        action, tag, other, uri, _ = decision
        if (action, bool(tag), bool(other), bool(uri)) in _VALID_SHAPES and tag != other:
            return
        if action not in COLUMNS_BY_ACTION:
            raise self.create_error(
                decision, f"{action!r} is not one of {', '.join(COLUMNS_BY_ACTION)}"
            )
        for column in COLUMNS[1:]:
            if (action, column) in _OPTIONAL_COLUMNS:
                continue
            if (is_required := column in COLUMNS_BY_ACTION[action]) != bool(
                getattr(decision, column)
            ):
                problem = "needs a value in" if is_required else "takes nothing in"
                raise self.create_error(decision, f"{action} {problem} the {column} column")
        if action == "separate" and tag == other:
            raise self.create_error(decision, f"{tag!r} cannot be separated from itself")
        if action == "parent" and tag == other:
            raise self.create_error(decision, f"{tag!r} cannot be its own parent")


def require_size_limit(location: str, byte_count: int) -> None:
    require(byte_count <= _MAX_FILE_BYTES, f"{location} exceeds the limit of 256 MiB")


@functools.lru_cache(64)
def _normalize_action(cell: str) -> str:
    return "_".join(cell.casefold().replace("-", " ").split())


class DecisionsFile(NamedTuple):
    """The lines of a decisions.csv file, with its header index and separator."""

    location: str
    lines: list[str]
    header_index: int
    separator: str

    @classmethod
    def from_location(cls, location: str) -> DecisionsFile:
        """Read the file at `location`. A missing or blank file has only the default header."""
        file = storage.find_file(location)
        require_size_limit(location, file.size if file else 0)
        text = records.read_text(location) if file else ""
        if not text.strip():
            text = ",".join(COLUMNS) + "\r\n"
        lines = list(io.StringIO(text, newline=""))
        if (header := records.find_header(lines, COLUMNS[:1])) is None:
            raise SynvisError(f"{location} has no header; it should be {','.join(COLUMNS)}")
        return cls(location, lines, *header)

    @property
    def columns(self) -> list[str]:
        return [
            n.casefold() for n in records.split_line(self.lines[self.header_index], self.separator)
        ]

    def iter_rows(self, body: Iterable[str], start: int) -> Iterator[tuple[Decision, int]]:
        """Yield each decision in `body`, which follows `start` lines, and its last line number."""
        columns = self.columns
        for column in COLUMNS:
            require(columns.count(column) < 2, f"{self.location} has two {column} columns")
        column_count, offset = len(columns), start
        padding = [""] * (column_count + 1)  # the cell after the last stands for a missing column
        select_cells = operator.itemgetter(
            *(columns.index(column) if column in columns else column_count for column in COLUMNS)
        )
        reader = csv.reader(body, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if len(cells) > column_count and "".join(cells[column_count:]).strip():
                    raise csv.Error(f"{len(cells)} cells under {column_count} columns")
                action, tag, other, uri = [
                    unescape_formulas(cell.strip()) if "'" in cell else cell.strip()
                    for cell in select_cells(cells + padding)
                ]
                action, end = _normalize_action(action), offset + reader.line_num
                if (
                    action or tag or other or uri
                ) and action != "action":  # else empty, or a header
                    yield Decision(action, tag, other, uri, start + 1), end
                start = end
        except csv.Error as error:
            raise SynvisError(f"{self.location}, line {start + 1}: {error}") from error

    def parse_decisions(self) -> Decisions:
        start = self.header_index + 1
        return Decisions((d for d, _ in self.iter_rows(self.lines[start:], start)), self.location)


def locate_decisions(directory: str) -> str:
    """Return the decisions.csv path for the job output `directory`, whether or not it exists."""
    if storage.resolve_links(directory) != directory and not storage.find_file(
        storage.join(directory, DECISIONS_FILE)
    ):
        is_in_run = (read_run(storage.get_parent(directory)) or {}).get("job") == "run"
        target = storage.resolve_links(directory)
        if not is_in_run and (read_run(storage.get_parent(target)) or {}).get("job") == "run":
            directory = target  # a link to one step of a `run`
    parent = storage.get_parent(directory)
    job_file, run_file = (
        storage.join(directory, DECISIONS_FILE),
        storage.join(parent, DECISIONS_FILE),
    )
    if parent.endswith(":/"):  # the output is a whole bucket
        return job_file
    parent_is_run = (read_run(parent) or {}).get("job") == "run"
    # `run` writes its run.json last, so until then only the directory name identifies it.
    if storage.find_file(run_file) and (
        parent_is_run or storage.get_basename(directory) == "synsets"
    ):
        require(
            not storage.find_file(job_file),
            f"both {run_file} and {job_file} exist; merge them into the first",
        )
        return run_file
    return run_file if parent_is_run and not storage.find_file(job_file) else job_file


def read_decisions(directory: str) -> Decisions:
    """Read the decisions for the job output `directory`; empty if there is no file."""
    return DecisionsFile.from_location(locate_decisions(directory)).parse_decisions()


def find_decisions_file(outputs: Outputs) -> str:
    """Return where the decisions.csv of `outputs` is, or would be written."""
    location = locate_decisions(outputs.get_primary_output().directory)
    for other in (storage.join(directory, DECISIONS_FILE) for directory in outputs.directories):
        is_same_file = storage.resolve_links(other) == storage.resolve_links(location)
        require(
            is_same_file or not storage.find_file(other),
            f"{other} is not read by the jobs; move its lines to {location}",
        )
    return location


def read_output_decisions(outputs: Outputs) -> Decisions:
    """Read the decisions about `outputs`; none if there is no file."""
    return DecisionsFile.from_location(find_decisions_file(outputs)).parse_decisions()
