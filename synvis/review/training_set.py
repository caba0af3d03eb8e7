"""Splits the input rows into training rows and dropped rows, each with its drop reason."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.errors import require
from synvis.results.stored import StoredResults
from synvis.results.tagged_images import find_indices
from synvis.review import training_summary
from synvis.review.corrected import CorrectedResults
from synvis.review.roll_up import find_roll_up_targets
from synvis.review.row_selection import RowSelection, get_synset_names
from synvis.review.training_options import TrainingSetOptions
from synvis.store.dataframes import convert_to_pandas, convert_to_polars
from synvis.store.records import MANIFEST_METADATA

if TYPE_CHECKING:
    import pandas
    import polars

# Column names that exports use. Input columns with these names get a prefix.
_RESERVED_COLUMNS = (
    "label", "labels", "score", "tag", "original_tags", "reason", "detail", "image", "file_name",
)  # fmt: skip
_DROPPED_COLUMNS = ("uri", "tag", "score", "reason", "detail")


class TrainingSet(NamedTuple):
    kept: pa.Table  # uri, label, score, tag (null if added), and the images table's columns
    dropped: pa.Table  # uri, tag, score, reason, detail, and the images table's columns
    label_by_tag: dict[str, str]  # the classes, including those without a kept row
    protected_splits: list[str]
    summary: str

    def _get_table(self, name: str) -> pa.Table:
        require(name in ("kept", "dropped"), f"`table` must be 'kept' or 'dropped', not {name!r}")
        return getattr(self, name)

    def to_pandas(self, table: Literal["kept", "dropped"] = "kept") -> pandas.DataFrame:
        """Return the kept or the dropped rows as a pandas DataFrame."""
        return convert_to_pandas(self._get_table(table))

    def to_polars(self, table: Literal["kept", "dropped"] = "kept") -> polars.DataFrame:
        """Return the kept or the dropped rows as a Polars DataFrame."""
        return convert_to_polars(self._get_table(table))

    def __repr__(self) -> str:
        return self.summary


def _require_tables(stored: StoredResults, options: TrainingSetOptions) -> None:
    """Raise if a table that the training set or one of `options` needs is missing."""
    induce_output = stored.outputs.get_output("induce")
    require(
        induce_output.list_table_files("image_scores"),
        f"{induce_output.directory} has no image_scores: induce needs --features",
    )
    for flag, is_given, table_name in (
        ("--dedupe", options.dedupe, "duplicates"),
        ("--drop-issues", options.drop_issues and options.dropped_issues, "quality"),
    ):
        require(
            not is_given or (stored.extraction and stored.extraction.list_table_files(table_name)),
            f"{flag} needs the {table_name} table, which these features lack; run extract again",
        )
    if options.min_visualness is not None:
        stored.require_induce_table("tag_statistics", "--features")
    if options.add_suggestions is not None:
        stored.require_induce_table("label_suggestions", "--features")


def _append_metadata(rows: pa.Table, metadata: pa.Table) -> pa.Table:
    """Return `rows` with the columns of `metadata`, which is parallel to it, except `uri`."""
    for name in metadata.column_names[1:]:
        is_reserved = name.casefold() in _RESERVED_COLUMNS
        rows = rows.append_column(f"input_{name}" if is_reserved else name, metadata[name])
    return rows


def _get_class_labels(
    selection: RowSelection, is_kept: np.ndarray, names: pa.Array
) -> dict[str, str]:
    """Map each tag with a row to its entry in `names`, which is parallel to `selection.tags`.

    An excluded tag is omitted unless it is an integer, whose omission could shift indices.
    """
    images, labels = selection.images, names.to_pylist()
    mask = is_kept | (~np.isnan(images.score) & ~selection.input_rows.is_added)
    return {
        tag: labels[index]
        for index in np.union1d(images.tag[mask], images.input_tag[mask]).tolist()
        if (tag := images.tags[index]) not in selection.excluded_tags or tag.lstrip("-").isdecimal()
    }


def _roll_up_labels(
    results: CorrectedResults, selection: RowSelection, names: pa.Array, min_image_count: int
) -> pa.Array:
    """Return `names`, which is parallel to `selection.tags`, after the roll-up.

    Only the kept rows count towards `min_image_count`.
    """
    images, synsets = selection.images, results.exported_synsets
    tags, ids, synset_names = (synsets[column].to_pylist() for column in ("tag", "synset", "name"))
    synset_by_tag = dict(zip(tags, ids, strict=True))
    name_by_synset = {
        synset: name or tag for tag, synset, name in zip(tags, ids, synset_names, strict=True)
    }
    tag_synsets = [synset_by_tag.get(tag) for tag in images.tags]
    row_synsets = map(tag_synsets.__getitem__, images.tag[selection.is_kept].tolist())
    rows = zip(row_synsets, images.image[selection.is_kept].tolist(), strict=True)
    targets = find_roll_up_targets(results.list_exported_ancestors(), rows, min_image_count)
    new_labels = [name_by_synset[targets[s]] if s in targets else None for s in tag_synsets]
    return pc.coalesce(pa.array(new_labels, pa.string()), names)


def _build_kept_table(
    selection: RowSelection, names: pa.Array, score: np.ndarray, metadata: pa.Table
) -> pa.Table:
    images, rows = selection.images, np.flatnonzero(selection.is_kept)
    columns = {
        "uri": images.uris.take(images.image[rows]),
        "label": names.take(images.tag[rows]),
        "score": score[rows],
        "tag": selection.input_rows.tag.take(rows),
    }
    table = _append_metadata(pa.table(columns), metadata.take(images.image[rows]))
    table = table.sort_by([(name, "ascending") for name in ("label", "uri", "tag")])
    return table.replace_schema_metadata(MANIFEST_METADATA)


def _select_unscored_rows(selection: RowSelection) -> pa.Table:
    """Return the dropped input rows that have no score. An added row replaces one with no tag."""
    images, input_rows = selection.images, selection.input_rows
    added_uris = images.uris.filter(selection.mask_images(selection.is_kept & input_rows.is_added))
    is_replaced = (pc.field("reason") == "no tag") & pc.field("uri").isin(added_uris)
    return input_rows.unscored.filter(~is_replaced)


def _build_dropped_table(selection: RowSelection, metadata: pa.Table) -> pa.Table:
    images, input_rows = selection.images, selection.input_rows
    parts = [
        pa.table(
            [
                images.uris.take(images.image[rows]),
                pc.coalesce(input_rows.tag.take(rows), selection.tags.take(images.tag[rows])),
                images.score[rows],
                pa.repeat(reason, len(rows)),
                details,
            ],
            _DROPPED_COLUMNS,
        )
        for rows, reason, details in selection.dropped
    ]
    parts.append(_select_unscored_rows(selection))
    order = [(name, "ascending") for name in ("reason", "tag", "uri")]
    table = pa.concat_tables(parts, promote_options="permissive").sort_by(order)
    return _append_metadata(table, metadata.take(pc.index_in(table["uri"], images.uris)))


def _find_changed_labels(old_labels: dict[str, str], new_labels: dict[str, str]) -> dict[str, str]:
    return {old_labels[tag]: new for tag, new in new_labels.items() if new != old_labels[tag]}


class TrainingRows:
    """The selection of a training set. Each table and the summary are built only on request.

    No prediction drops or adds a row in a protected split. Merges and the roll-up define the
    classes, so they apply to every split.
    """

    def __init__(
        self,
        results: CorrectedResults,
        options: TrainingSetOptions = TrainingSetOptions(),  # noqa: B008
    ) -> None:
        _require_tables(results.stored, options)
        self._results, self._options = results, options
        self.selection = selection = RowSelection(results, options)
        self._names = self._synset_names = get_synset_names(results, selection.tags)
        if options.roll_up is not None:
            self._names = _roll_up_labels(results, selection, self._names, options.roll_up)
        self._is_kept_or_repeated, images = selection.is_kept.copy(), selection.images
        label = find_indices(self._names, labels := self._names.unique())[images.tag]
        self._score = np.where(selection.is_decided, 1, images.score).astype(images.score.dtype)
        selection.drop_repeated_labels(labels, label, self._score)

    @functools.cached_property
    def kept(self) -> pa.Table:
        metadata = self._results.stored.image_metadata
        return _build_kept_table(self.selection, self._names, self._score, metadata)

    @functools.cached_property
    def dropped(self) -> pa.Table:
        return _build_dropped_table(self.selection, self._results.stored.image_metadata)

    @functools.cached_property
    def label_by_tag(self) -> dict[str, str]:
        return _get_class_labels(self.selection, self._is_kept_or_repeated, self._names)

    def count_rows(self) -> training_summary.RowCounts:
        """Count the rows and images of `kept` and `dropped`, without building either table."""
        selection, unscored = self.selection, _select_unscored_rows(self.selection)
        counts = Counter(
            {r["values"]: r["counts"] for r in unscored["reason"].value_counts().to_pylist()}
        )
        has_row = selection.is_kept.copy()
        for rows, reason, _ in selection.dropped:
            counts[reason] += len(rows)
            has_row[rows] = True
        uris = selection.images.uris.filter(selection.mask_images(has_row))
        unscored_uris = unscored["uri"].unique()
        overlap_count = pc.sum(pc.is_in(uris, unscored_uris)).as_py() or 0
        kept_image_count = int(selection.mask_images(selection.is_kept).sum())
        return training_summary.RowCounts(
            int(selection.is_kept.sum()),
            dict(sorted((+counts).items(), key=lambda item: (-item[1], item[0]))),
            kept_image_count,
            len(uris) + len(unscored_uris) - overlap_count - kept_image_count,
        )

    def _format_label_changes(self) -> Iterator[str]:
        labels = self.label_by_tag
        if self._options.roll_up is not None:
            labels = _get_class_labels(
                self.selection, self._is_kept_or_repeated, self._synset_names
            )
        if renamed := {tag: label for tag, label in labels.items() if tag != label}:
            yield training_summary.format_label_changes("Tags merged or renamed", renamed)
        if self._options.roll_up is not None:
            rolled_up = _find_changed_labels(labels, self.label_by_tag)
            yield training_summary.format_label_changes("Labels rolled up", rolled_up)

    def format_summary(self) -> str:
        selection = self.selection
        lines = [
            *training_summary.format_totals(self.count_rows()),
            *training_summary.format_protection(self._results, selection),
            *training_summary.format_added_rows(selection),
            *self._format_label_changes(),
            *training_summary.format_relabelled_rows(selection, self._names),
            *training_summary.format_emptied_classes(selection, self._names),
        ]
        return "\n".join(lines)


def build_training_set(
    results: CorrectedResults,
    options: TrainingSetOptions = TrainingSetOptions(),  # noqa: B008
) -> TrainingSet:
    """Split the rows of `results` into kept and dropped, labelling each with its synset name."""
    rows = TrainingRows(results, options)
    protected_splits, summary = rows.selection.splits.protected_names, rows.format_summary()
    return TrainingSet(rows.kept, rows.dropped, rows.label_by_tag, protected_splits, summary)
