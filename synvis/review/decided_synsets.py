"""Applies `merge`, `separate`, `detach` and `rename` decisions to the model's synsets table."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.errors import require
from synvis.results.outputs import JobOutput
from synvis.results.stored import StoredResults, add_missing_columns
from synvis.results.tagged_images import find_indices
from synvis.review.decisions import PAIR_ACTIONS, SYNSET_ACTIONS, Decision, Decisions, TagNormalizer
from synvis.review.synset_grouping import (
    DETACH,
    DETACHED_PARTNER,
    MERGE,
    RENAME,
    SEPARATE,
    Grouping,
    IncrementalGrouper,
    count_equal_lines,
)
from synvis.review.synset_replay import ModelSynsets, SynsetReplay
from synvis.synsets.stable_ids import match_greedily

DECISION_REASON, SEPARATED_REASON = "your decision", "separated by your decision"
MODEL_TABLE = "model_synsets"
# The state of the last run under its decisions, by tag: the synset's id, the name that it kept from
# an earlier run, and a member of the synset that the tag was detached from.
HISTORY_SCHEMA = pa.schema(
    {"decided_synset": pa.int64(), "kept_name": pa.string(), "detached_from": pa.string()}
)
_NEXT_ID_KEY = b"next_synset"
_NAME_IS_NO_TAG, _NAME_IS_A_RENAME = -1, -2


class DecidedSynsets(NamedTuple):
    table: pa.Table  # in the model's row order
    default_names: pa.Array  # each tag's synset name apart from renames
    is_name_kept: np.ndarray  # whether that differs from the name that the model alone implies
    grouping: Grouping
    # [pairs, 2] rows: a detached tag, and a member of a synset that it left
    detached_pairs: np.ndarray


def _find_first_rows(root: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return, for each tag, the first of `rows` that has the same `root`, or -1."""
    first_indices = np.full(len(root), len(rows))
    np.minimum.at(first_indices, root[rows], np.arange(len(rows)))
    return np.asarray(np.append(rows, -1)[first_indices[root]])


class SynsetResolver:
    """Applies lines to the model's table `synsets`, which may have HISTORY_SCHEMA's columns.

    A group inherits the id of the model's or the last run's synset with which it shares the most
    tags. With `prefer_last_run`, the last run's ids take precedence. New ids are at least
    `min_new_id`, and greater than all others.
    """

    def __init__(
        self, synsets: pa.Table, min_new_id: int = 0, prefer_last_run: bool = False
    ) -> None:
        table = add_missing_columns(synsets).combine_chunks()
        history = {
            field.name: table[field.name]
            if field.name in table.column_names
            else pa.nulls(len(table), field.type)
            for field in HISTORY_SCHEMA
        }
        self._table = table.drop_columns(list(history.keys() & table.column_names))
        self._tags = table["tag"].combine_chunks()
        self.model = ModelSynsets(table)
        self._grouper, self._lock = IncrementalGrouper(self.model), threading.Lock()
        self._normalizer = TagNormalizer(self.model.index_by_tag)
        self._normalized_lines: list[Decision] = []  # the last that needed no change
        self._last_ids = np.asarray(history["decided_synset"].fill_null(-1).to_numpy())
        self._last_sizes = _count_equal_values(self._last_ids)
        self._last_name_rows = find_indices(history["kept_name"], self._tags)
        self._detached_from = find_indices(history["detached_from"], self._tags)
        name_rows = find_indices(table["name"], self._tags)
        self._name_rows = np.where(
            self.model.ids[name_rows] == self.model.ids, name_rows, _NAME_IS_NO_TAG
        )
        self._prefer_last_run = prefer_last_run
        self._unique_ids, self._id_codes = np.unique(
            np.stack([self.model.ids, self._last_ids]), return_inverse=True
        )
        self._next_id = max(min_new_id, int(self._unique_ids.max(initial=-1)) + 1)
        # A tag that names its synset is the best name for any group; else the most confident one.
        self._name_order = np.lexsort((self.model.rank, name_rows != np.arange(len(table))))
        self._result: DecidedSynsets | None = None

    def list_normalized_lines(self, decisions: Decisions) -> list[Decision]:
        """Return the synset lines of `decisions`, with the letter case and spacing of the tags."""
        lines, tags = list_synset_lines(decisions), self.model.index_by_tag
        unknown = [
            line
            for line in lines[count_equal_lines(self._normalized_lines, lines) :]
            if line.tag not in tags or (line.action in PAIR_ACTIONS and line.other not in tags)
        ]
        if unknown == list(map(self._normalizer.normalize_decision, unknown)):
            self._normalized_lines = lines
            return lines
        # Another spelling may reveal a contradiction, for which Decisions raises.
        return Decisions(map(self._normalizer.normalize_decision, lines), decisions.location).lines

    def create_replay(self, lines: Sequence[Decision], rows: Sequence[int]) -> SynsetReplay:
        """Return a replay of `lines` that is valid for `rows` and the tags connected to them."""
        with self._lock:
            return self._grouper.create_replay(lines, rows)

    def apply_lines(self, lines: Sequence[Decision]) -> DecidedSynsets:
        """Return the synsets under `lines`, which have SYNSET_ACTIONS and normalized tags."""
        with self._lock:
            grouping = self._grouper.group_tags(lines)
            if self._result is None or self._result.grouping is not grouping:
                self._result = self._build_result(grouping)
            return self._result

    def _build_result(self, grouping: Grouping) -> DecidedSynsets:
        name_rows = self._locate_model_names(grouping)
        merge_ranks = self._rank_merged_synsets(grouping.lines)
        ids = self._assign_ids(grouping, name_rows, merge_ranks)
        model_names = self._choose_model_names(grouping, ids, name_rows, merge_ranks)
        kept_rows = self._find_kept_names(grouping.root, ids)
        default_names = pc.coalesce(self._tags.take(_mask_negative(kept_rows)), model_names)
        is_name_kept = pc.not_equal(default_names, model_names).fill_null(False)
        renames = pa.array(self._grouper.names.texts, pa.string())
        names = pc.coalesce(renames.take(_mask_negative(grouping.name)), default_names)
        columns = {"synset": pa.array(ids), "name": names, **self._explain_members(grouping)}
        table = pa.table({n: columns.get(n, self._table[n]) for n in self._table.column_names})
        rows = grouping.lines[grouping.lines[:, 0] == DETACH, 1]
        rows = rows[rows < len(ids)]
        earlier_pairs = np.column_stack([rows, self._detached_from[rows]])
        pairs = np.concatenate([earlier_pairs[earlier_pairs[:, 1] >= 0], grouping.detached])
        return DecidedSynsets(table, default_names, np.asarray(is_name_kept), grouping, pairs)

    def _locate_model_names(self, grouping: Grouping) -> np.ndarray:
        """Return the row of the member that names each tag's synset, or a _NAME_IS_* value.

        An output without MODEL_TABLE has renames written in, which only their lines may assign.
        """
        _, rows, codes = grouping.lines[grouping.lines[:, 0] == RENAME].T
        rows, codes = rows[is_present := rows < len(self._tags)], codes[is_present]
        rows, codes = rows[is_free := self._name_rows[rows] < 0], codes[is_free]
        names = pa.array([self._grouper.names.texts[code] for code in codes], pa.string())
        rows = rows[pc.equal(self._table["name"].take(rows), names).fill_null(False).to_numpy()]
        is_renamed = np.isin(self.model.synset, self.model.synset[rows])
        return np.where(is_renamed, _NAME_IS_A_RENAME, self._name_rows)

    def _rank_merged_synsets(self, lines: np.ndarray) -> np.ndarray:
        """Return, per tag, the first position of its model synset among the tags of the merges.

        It breaks ties, so a merge of equal synsets keeps the id and name of its first tag.
        """
        nodes = lines[lines[:, 0] == MERGE, 1:].ravel()
        nodes = nodes[nodes < len(self._tags)]
        ranks = np.full(len(self.model.sizes), len(nodes))
        np.minimum.at(ranks, self.model.synset[nodes], np.arange(len(nodes)))
        return np.asarray(ranks[self.model.synset])

    def _assign_ids(
        self, grouping: Grouping, name_rows: np.ndarray, merge_ranks: np.ndarray
    ) -> np.ndarray:
        """Return each tag's synset id. A group that equals one of the last run keeps its id."""
        root, lines, model = grouping.root, grouping.lines, self.model
        tag_count, has_history = len(root), bool((self._last_ids >= 0).any())
        last_ids = self._last_ids if has_history else model.ids
        last_sizes = self._last_sizes if has_history else model.sizes[model.synset]
        is_kept = (last_ids >= 0) & (last_ids == last_ids[root])
        is_kept = np.bincount(root, is_kept, tag_count)[root] == last_sizes[root]
        is_kept &= np.bincount(root, minlength=tag_count)[root] == last_sizes[root]
        ids_by_root = np.where(is_kept, last_ids, -1)

        # A detached tag also counts for the group that it left, which so keeps its id.
        members = np.flatnonzero(~is_kept)
        detached, heirs = grouping.detached[~is_kept[grouping.detached[:, 1]]].T
        rows, groups = np.append(members, detached), root[np.append(members, heirs)]
        unique_ids, id_codes = self._unique_ids, self._id_codes[:, rows].ravel()
        keys, candidate = np.unique(
            np.tile(groups, 2) * len(unique_ids) + id_codes, return_inverse=True
        )
        from_model, from_last_run = candidate.reshape(2, -1)
        model_overlap = np.bincount(from_model, minlength=len(keys))
        last_weight = len(rows) + 1 if self._prefer_last_run else 1
        score = model_overlap + last_weight * np.bincount(from_last_run, minlength=len(keys))
        has_name = np.bincount(from_model, name_rows[rows] == rows, len(keys)) > 0
        first_merge = np.full(len(keys), 2 * len(lines))
        first_merge[from_model] = merge_ranks[rows]
        groups, ids = keys // len(unique_ids), unique_ids[keys % len(unique_ids)]
        is_valid = np.zeros(len(keys), bool)
        is_valid[candidate.reshape(2, -1)[:, : len(members)]] = True
        is_valid &= (ids >= 0) & ~np.isin(ids, last_ids[is_kept])
        order = np.flatnonzero(is_valid)
        tie_keys = model.rank[groups], ids, first_merge + ~has_name * (2 * len(lines) + 1)
        order = order[np.lexsort([key[order] for key in (*tie_keys, -model_overlap, -score)])]
        matches = order[match_greedily(groups[order], ids[order])]
        ids_by_root[groups[matches]] = ids[matches]

        # New ids follow the order of the lines that split, so a later line seldom changes them.
        new_roots = np.unique(root[ids_by_root[root] < 0])
        first_split = np.full(tag_count, len(lines))
        for action in (SEPARATE, DETACH):
            np.minimum.at(first_split, root, _find_first_lines(lines, action, tag_count))
        new_roots = new_roots[np.argsort(first_split[new_roots], kind="stable")]
        ids_by_root[new_roots] = self._next_id + np.arange(len(new_roots))
        return np.asarray(ids_by_root[root])

    def _choose_model_names(
        self, grouping: Grouping, ids: np.ndarray, name_rows: np.ndarray, merge_ranks: np.ndarray
    ) -> pa.Array:
        """Name each group after its largest model synset whose name it has, or else after a member.

        A name that is a tag stays with that tag, and another stays with the synset's id. Detached
        tags count for the group that they left.
        """
        root, model, tag_count = grouping.root, self.model, len(self._tags)
        rows, (detached, heirs) = np.arange(tag_count), grouping.detached.T
        keys = root[np.append(rows, heirs)] * tag_count + model.synset[np.append(rows, detached)]
        overlap = _count_equal_values(keys)
        has_name = (name_rows == rows) | ((name_rows == _NAME_IS_NO_TAG) & (ids == model.ids))
        rows = rows[has_name]
        rows = rows[
            np.argsort(
                -overlap[rows] * (2 * len(grouping.lines) + 1) + merge_ranks[rows], stable=True
            )
        ]
        named_rows = _find_first_rows(root, rows)
        return pc.coalesce(
            self._table["name"].combine_chunks().take(_mask_negative(named_rows)),
            self._tags.take(_find_first_rows(root, self._name_order)),
        )

    def _find_kept_names(self, root: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Return, per tag, the member of its group whose name the last run kept, or -1."""
        rows = self._last_name_rows
        is_kept = (ids == self._last_ids) & (rows >= 0) & (root[rows] == root)
        if not self._prefer_last_run:  # a group that has gained tags may be the model's again
            is_kept &= np.bincount(root, ids != self._last_ids, len(root))[root] == 0
        kept_rows = _find_first_rows(root, np.flatnonzero(is_kept))
        return np.where(kept_rows >= 0, rows[kept_rows], -1)

    def _explain_members(self, grouping: Grouping) -> dict[str, pa.Array]:
        """Return the `confidence`, `nearest` and `reason` columns under `grouping`."""
        root, partner, model = grouping.root, grouping.partner, self.model
        is_alone = np.bincount(root)[root] == 1
        is_separated = is_alone & (model.sizes[model.synset] > 1)
        has_nearest = (model.nearest >= 0) & (root[model.nearest] == root)
        is_decided = (partner >= 0) | ((partner == DETACHED_PARTNER) & ~is_alone & ~has_nearest)
        is_cleared = is_separated | ((model.nearest >= 0) & ~has_nearest)
        confidence, nearest, reason = (
            pc.if_else(mask, None, self._table[name])
            for name, mask in [
                ("confidence", is_separated), ("nearest", is_cleared), ("reason", is_cleared),
            ]
        )  # fmt: skip
        reason = pc.if_else(is_separated, SEPARATED_REASON, reason)
        return {
            "confidence": pc.if_else(is_decided, 1.0, confidence),
            "nearest": pc.if_else(is_decided, self._tags.take(_mask_negative(partner)), nearest),
            "reason": pc.if_else(is_decided, DECISION_REASON, reason),
        }


def _mask_negative(indices: np.ndarray) -> pa.Array:
    return pa.array(indices, mask=indices < 0)


def _count_equal_values(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse])


def _find_first_lines(lines: np.ndarray, action: int, tag_count: int) -> np.ndarray:
    """Return the index of the first of `lines` with `action` for each tag, or `len(lines)`."""
    indices = np.flatnonzero((lines[:, 0] == action) & (lines[:, 1] < tag_count))
    first_lines = np.full(tag_count, len(lines))
    np.minimum.at(first_lines, lines[indices, 1], indices)
    return first_lines


_resolver_by_table_id: dict[int, SynsetResolver] = {}
_table_by_results: weakref.WeakKeyDictionary[StoredResults, pa.Table] = weakref.WeakKeyDictionary()


def get_resolver(synsets: pa.Table) -> SynsetResolver:
    """Return the resolver of the model's table `synsets`, which is cached while that is alive."""
    if id(synsets) not in _resolver_by_table_id:
        min_new_id = int((synsets.schema.metadata or {}).get(_NEXT_ID_KEY, 0))
        _resolver_by_table_id[id(synsets)] = SynsetResolver(synsets, min_new_id)
        weakref.finalize(synsets, _resolver_by_table_id.pop, id(synsets), None)
    return _resolver_by_table_id[id(synsets)]


def read_model_table(output: JobOutput, published: pa.Table) -> pa.Table:
    """Return the MODEL_TABLE of `output`, or its `published` synsets if it has no such table."""
    if not output.list_table_files(MODEL_TABLE):
        return published
    table = output.read_table(MODEL_TABLE).combine_chunks()
    require(
        table["tag"].equals(published["tag"].cast(pa.string())),
        f"the synsets and {MODEL_TABLE} tables in {output.directory} have different tags. "
        f"Restore the synsets table, or delete {output.get_path(MODEL_TABLE)}",
    )
    return table.replace_schema_metadata({_NEXT_ID_KEY: str(output.run.get("next_synset", 0))})


def read_model_synsets(stored: StoredResults) -> pa.Table:
    """Return the table that decisions apply to, in the row order of `stored.synsets`."""
    if stored not in _table_by_results:
        output, table = stored.induce_output, stored.synsets
        _table_by_results[stored] = read_model_table(output, table) if output else table
    return _table_by_results[stored]


def list_synset_lines(decisions: Decisions) -> list[Decision]:
    """Return the lines with SYNSET_ACTIONS. An overridden one matters if a `detach` followed it."""
    return decisions.list_lines(*SYNSET_ACTIONS)


def find_name_conflicts(decided: DecidedSynsets) -> dict[str, list[int]]:
    """Map each name that a rename gives to one of several synsets to a row of each of them."""
    root, names = decided.grouping.root, decided.table["name"]
    is_root = root == np.arange(len(root))
    is_renamed = decided.grouping.name >= 0
    codes = find_indices(names.filter(is_root), names.filter(is_root & is_renamed))
    is_conflict = (codes >= 0) & (np.bincount(codes + 1)[codes + 1] > 1)
    rows_by_name = defaultdict(list)
    for row in np.flatnonzero(is_root)[is_conflict].tolist():
        rows_by_name[names[row].as_py()].append(row)
    return rows_by_name


def decide_synsets(resolver: SynsetResolver, decisions: Decisions) -> DecidedSynsets:
    """Apply `decisions`. Raises if a rename gives two synsets one name, and so one export class."""
    model = resolver.model
    decided = resolver.apply_lines(lines := resolver.list_normalized_lines(decisions))
    if conflicts := find_name_conflicts(decided):
        rename = next(d for d in reversed(lines) if d.action == "rename" and d.other in conflicts)
        own_root = decided.grouping.root[model.index_by_tag.get(rename.tag, 0)]
        other = next(model.tags[row] for row in conflicts[rename.other] if row != own_root)
        raise decisions.create_error(rename, describe_name_conflict(rename.other, other))
    return decided


def build_history(decided: DecidedSynsets, with_all_names: bool = False) -> pa.Table:
    """Return HISTORY_SCHEMA's columns for the rows of `decided`.

    Unless `with_all_names`, a name that the model implies is null, so that it can be undone.
    """
    names = pc.if_else(decided.is_name_kept | with_all_names, decided.default_names, None)
    table, detached_from = decided.table, np.full(len(decided.table), -1)
    detached_from[decided.detached_pairs[:, 0]] = decided.detached_pairs[:, 1]
    columns = [
        table["synset"],
        names,
        table["tag"].take(_mask_negative(detached_from)),
    ]
    return pa.table(columns, schema=HISTORY_SCHEMA)


def describe_name_conflict(name: str, other_tag: str) -> str:
    return f"{name!r} also names the synset of {other_tag!r}. Choose another name, or merge the two"


def apply_decisions(synsets: pa.Table, decisions: Decisions) -> pa.Table:
    """Return the model's table `synsets` with `decisions` applied, in the same row order."""
    if not len(synsets):
        return add_missing_columns(synsets)
    return decide_synsets(get_resolver(synsets), decisions).table


def find_detached_pairs(stored: StoredResults, decisions: Decisions) -> np.ndarray:
    """Return [pairs, 2] tag indices: a detached tag, and a member of a synset that it left."""
    if not (stored.tags and decisions.filter_by_action("detach")):
        return np.empty((0, 2), int)
    return decide_synsets(get_resolver(read_model_synsets(stored)), decisions).detached_pairs
