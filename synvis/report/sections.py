"""Builds the data of each page section as JSON values."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from synvis.clustering.scores import METRICS
from synvis.datasets.thumbnails import encode_data_url
from synvis.errors import require
from synvis.report.dendrogram import subsample_dendrogram
from synvis.report.failures import list_failures
from synvis.report.overview import get_dataset_name
from synvis.results.labels import read_imagenet_words, read_label_columns, read_synset_names
from synvis.results.outputs import JobOutput, Outputs
from synvis.results.stored_distances import open_distances
from synvis.review.corrected import CorrectedResults
from synvis.store import storage

Section = dict[str, Any]
_MAX_HEATMAP_LABELS = 400
_MAX_NEIGHBORS = 10
_MEASURES = {"wup": "Wu-Palmer", "path": "path", "lin": "Lin"}
_COMPARISON_TABLES = {
    "Correlation of the distances": (
        "correlations",
        ["subtree", "measure", "pairs", "pearson", "spearman"],
    ),
    "Agreement of the clusterings": ("agreement", None),
    "The paper's hypotheses": ("hypotheses", None),
}
_EXPERIMENT_TABLES = {
    "comparison": "Comparison",
    "ablations": "Ablations",
    "sweeps": "Sweeps",
    "scorer": "The pair scorer's parts",
}


def _round_values(values: Iterable[float], digits: int = 3) -> list[Any]:
    return np.asarray(values, np.float64).round(digits).tolist()


def _build_table(title: str, rows: list[dict[str, Any]]) -> list[Section]:
    """Return a list of one table section, or an empty list if `rows` is empty."""
    columns = list(rows[0]) if rows else []
    return [
        {"title": title, "columns": columns, "rows": [list(row.values()) for row in rows]}
    ] * bool(rows)


def _build_label_map(outputs: Outputs, distance: JobOutput) -> Section | None:
    if not distance.list_table_files("clusters"):
        return None
    columns = read_label_columns(outputs, with_intervals=True)
    for name in columns.keys() & {"x", "y", "pca_x", "pca_y"}:
        columns[name] = _round_values(columns[name], 5)
    columns["neighbors"] = [indices[:_MAX_NEIGHBORS] for indices in columns["neighbors"]]
    columns["distances"] = [
        [round(d, 3) for d in values[:_MAX_NEIGHBORS]] for values in columns["distances"]
    ]
    if "intervals" in columns:
        columns["intervals"] = [
            _round_values(values[:_MAX_NEIGHBORS]) for values in columns["intervals"]
        ]
    return columns


def build_heatmap(distance: JobOutput, max_labels: int = _MAX_HEATMAP_LABELS) -> Section | None:
    """Return the distance matrix and dendrogram of up to `max_labels` labels of `distance`."""
    if not distance.list_table_files("merges"):
        return None
    stored, merges = (
        open_distances(distance.directory),
        distance.read_table("merges", ["left", "right", "distance", "size"]),
    )
    require(
        merges.num_rows + 1 == len(stored.labels),
        f"{distance.directory}: the merges table does not match the label count",
    )
    tree = subsample_dendrogram(
        np.column_stack([column.to_numpy() for column in merges]), max_labels
    )
    labels = [stored.labels[leaf] for leaf in tree.leaves]
    matrix = _round_values(stored.compute_matrix(labels))
    return {"labels": labels, "of": len(stored.labels), "matrix": matrix, "x": tree.x, "y": tree.y}


def _build_lexical_section(comparison: JobOutput) -> Section:
    pairs = (
        comparison.read_table("pair_sample").to_pydict()
        if comparison.list_table_files("pair_sample")
        else None
    )
    has_ratings = comparison.get_setting("against")
    measures = {"against": "the given"} if has_ratings else _MEASURES
    for name in ("visual", *measures) if pairs else ():
        pairs[name] = _round_values(pairs[name])  # type: ignore[index]
    custom_reference = (
        "your table" if has_ratings else comparison.get_setting("taxonomy") and "your taxonomy"
    )
    return {
        "reference": custom_reference or "WordNet",
        "measures": measures,
        "pairs": pairs,
        "disagreements": comparison.read_rows("disagreements"),
        "tables": [
            table
            for title, (name, columns) in _COMPARISON_TABLES.items()
            for table in _build_table(title, comparison.read_rows(name, columns))
        ],
    }


def _build_experiments_section(output: JobOutput) -> Section:
    def format_row(row: dict[str, Any]) -> dict[str, str]:
        scores = {
            name: ""
            if row[name] is None
            else f"{100 * row[name]:.1f} ± {100 * row[f'{name}_std']:.1f}"
            for name in METRICS
        }
        note = f"not run: {row['not_run']}" if row["not_run"] else "text only" * row["text_only"]
        return {"method": row["method"], "clustering": row["clustering"], **scores, "note": note}

    figures = storage.list_files(output.get_path("figures"))
    return {
        "tables": [
            table
            for name, title in _EXPERIMENT_TABLES.items()
            for table in _build_table(title, list(map(format_row, output.read_rows(name))))
        ],
        "figures": [encode_data_url(storage.read_bytes(file.location), "png") for file in figures],
    }


def build_sections(results: CorrectedResults) -> Section:
    """Return the data of each section that `results` supports, except what Catalog serves."""
    outputs, extraction = results.stored.outputs, results.stored.extraction
    output_by_job = {
        job: outputs.find_output(job)
        for job in ("distance", "compare", "train", "induce", "experiments")
    }
    page: Section = {
        "datasetName": get_dataset_name(results.stored),
        "images": len(results.images.uris),
        "imagesWithoutFiles": results.stored.fileless_count or None,
        "words": list(read_imagenet_words(results.tags).items()),
        "nouns": list(read_synset_names(outputs).items()),
        "renames": list(results.renames.items()),
        "deduplicated": bool(extraction and extraction.list_table_files("duplicates")),
    }
    if distance := output_by_job["distance"]:
        page |= {"map": _build_label_map(outputs, distance), "heatmap": build_heatmap(distance)}
    if comparison := output_by_job["compare"]:
        page["lexical"] = _build_lexical_section(comparison)
    if induce_output := output_by_job["induce"]:
        page["metrics"] = _build_table("Against the gold", induce_output.read_rows("metrics"))
    if train_output := output_by_job["train"]:
        page["training"] = train_output.read_rows("history")
    if experiments_output := output_by_job["experiments"]:
        page["experiments"] = _build_experiments_section(experiments_output)
    if extraction:
        page["failures"] = [
            _build_table(cause.name, cause.rows)[0] | {"count": cause.row_count}
            for cause in list_failures(results.stored)
        ]
    return {name: section for name, section in page.items() if section is not None}
