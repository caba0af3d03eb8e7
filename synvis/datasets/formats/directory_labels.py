"""Labels and splits from directory names: the default for images that no other format labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.paths import directory_levels
from synvis.datasets.reader import DatasetReader, FileSet, SourceContext, Stage
from synvis.datasets.unread_annotations import check_unread_files
from synvis.errors import require
from synvis.text.normalization import normalize_label


class DirectoryLabels:
    """Each row's label and split, from the directories in `column` ("folder" or "inner")."""

    def __init__(self, files: FileSet, column: str) -> None:
        encoded = files.table[column].combine_chunks().dictionary_encode()
        directories = encoded.dictionary.to_pylist()
        indices = encoded.indices.fill_null(len(directories)).to_numpy()
        counts = np.bincount(indices[files.is_image], minlength=len(directories) + 1).tolist()
        image_counts = dict(zip(directories, counts, strict=False))
        inferred = directory_levels.infer_labels_and_splits(
            image_counts, files.context.source.label_depth
        )
        labels = [inferred[directory].label for directory in directories]
        labels = [normalize_label(label or "") or label for label in labels]
        splits = [inferred[directory].split for directory in directories]
        self.label = pa.array(labels, pa.string()).take(encoded.indices)
        self.split = pa.array(splits, pa.string()).take(encoded.indices)
        self.names = {
            label for label, count in zip(labels, counts, strict=False) if label and count
        }


def _require_unambiguous_roots(files: FileSet, labels: set[str]) -> None:
    """Raise if each archive's root directory could be a label, as in a/cat/ and b/dog/."""
    is_unlabelled = files.is_image & np.asarray(files.table["label"].is_null())
    unlabelled = files.table.select(["container", "inner"]).filter(is_unlabelled).drop_null()
    by_archive = unlabelled.group_by("container").aggregate([("inner", "distinct")])
    roots = [
        {directory.partition("/")[:2] for directory in directories}
        for directories in by_archive["inner_distinct"].to_pylist()
    ]
    wrappers = [name for names in roots for name, slash in names if slash and len(names) == 1]
    require(
        len(roots) < 2 or len(set(wrappers) & labels) < len(roots),
        f"each archive has one root directory, such as {wrappers[:2]}, which may be a "
        f"wrapper or a label. {directory_levels.LABEL_DEPTH_HINT}",
    )


def add_defaults(files: FileSet) -> pa.Table:
    """Add `default_label`, `default_split` and `has_class_name` to the table of `files`.

    `has_class_name` is false for directories such as part_1 and part_2.
    """
    table, depth = files.table, files.context.source.label_depth
    inner, outer = DirectoryLabels(files, "inner"), DirectoryLabels(files, "folder")
    if inner.names and not depth:
        _require_unambiguous_roots(files, inner.names)
    labels = directory_label = pc.coalesce(inner.label, outer.label)
    if labels.null_count and not depth:
        labels = pc.coalesce(labels, rows.extract_wordnet_ids(table["path"]))
    has_class_name = labels.is_valid()
    if not (depth or directory_levels.has_class_names(inner.names | outer.names)):
        has_class_name = pc.and_(has_class_name, directory_label.is_null())
    return rows.assign_columns(
        table,
        default_label=labels,
        default_split=pc.coalesce(inner.split, outer.split),
        has_class_name=pc.or_(table["label"].is_valid(), has_class_name),
    )


def apply_defaults(table: pa.Table, context: SourceContext) -> pa.Table:
    """Fill `label` and `split` from the columns of `add_defaults`, and drop those columns."""
    check_unread_files(table, context)
    depth, uses_default = context.source.label_depth, table["field"].is_null()
    has_annotations = table["field"].null_count < len(table)
    if has_annotations or context.source.format:
        # Where annotation files label the images, other documents are not failed images.
        is_document = rows.compute_document_mask(table) & np.asarray(
            pc.and_(table["error"].is_null(), table["label"].is_null())
        )
        context.diagnostics.excluded_counts["files that are not images"] += int(is_document.sum())
        table = table.filter(~is_document)
        uses_default = table["field"].is_null()
    if has_annotations:
        uses_default = pc.and_(uses_default, table["has_class_name"].fill_null(False))
    if depth and table["default_label"].null_count < len(table):
        context.diagnostics.options.add("label_depth")
    order = ("default_label", "label") if depth else ("label", "default_label")
    labels = pc.if_else(uses_default, pc.coalesce(*map(table.column, order)), table["label"])
    split = pc.coalesce(table["split"], table["default_split"])
    table = table.drop_columns(["default_label", "default_split", "has_class_name"])
    return rows.assign_columns(table, label=labels, split=split)


class DirectoryLabelReader(DatasetReader):
    name = "directory labels"
    stage = Stage.DATASET

    def detect_format(self, files: FileSet) -> bool:
        return True

    def read_rows(self, files: FileSet) -> pa.Table:
        return apply_defaults(add_defaults(files), files.context)
