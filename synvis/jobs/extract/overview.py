"""Summarizes the listed input and estimates its cost, before inference starts."""

import json
import os
import re
import shlex
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.listing import Corpus, ListedSource
from synvis.errors import TooManyFailuresError
from synvis.jobs.extract.settings import ExtractSettings

_MAX_DISPLAYED_ITEMS = 8
_ACTIVATION_BYTES_PER_ROW = 17_000
_IMG2DATASET_FORMAT = re.compile(r"\.(parquet|(?:csv|tsv|jsonl?)(?:\.gz)?)$")
# img2dataset writes these fields itself, and rejects them in --save_additional_columns.
_IMG2DATASET_FIELDS = {
    "key", "caption", "url", "width", "height", "original_width", "original_height", "status",
    "error_message", "exif", "md5", "sha256", "sha512",
}  # fmt: skip


def _count_most_common(values: pa.ChunkedArray) -> tuple[dict[str, int], int]:
    """Return the most common `values` with their counts, and the number of distinct values."""
    value_counts = pa.table(pc.value_counts(values.drop_null()).flatten(), ["value", "count"])
    top = value_counts.sort_by([("count", "descending"), ("value", "ascending")]).slice(
        0, _MAX_DISPLAYED_ITEMS
    )
    return dict(zip(*top.to_pydict().values(), strict=True)), len(value_counts)


def _format_counts(counts: dict[str, int], distinct_count: int) -> str:
    def format_value(text: str) -> str:
        return text if text.isprintable() and len(text) <= 40 else repr(text[:40])

    parts = [f"{format_value(text)} ({count:,})" for text, count in counts.items()]
    return ", ".join([*parts, *["..."] * (distinct_count > len(counts))])


def _describe_source(listed: ListedSource, file_count: int) -> list[str]:
    source, diagnostics = listed
    layout = ", ".join(
        sorted(diagnostics.layouts, key=lambda text: (text.startswith("label"), text))
    )
    lines = [f"{source.name}: {file_count:,} files in {source.location} ({layout})"]
    if diagnostics.fields:
        lines.append(f"  Labels from: {', '.join(sorted(diagnostics.fields))}")
    if skipped_counts := +diagnostics.excluded_counts:
        lines.append(
            f"  Left out: {'; '.join(f'{n:,} {reason}' for reason, n in skipped_counts.items())}"
        )
    return lines + [f"  Note: {hint}" for hint in sorted(diagnostics.hints)[:_MAX_DISPLAYED_ITEMS]]


def _format_download_advice(listed: ListedSource, table: str) -> list[str]:
    """Return the commands that download the URLs in `table` and read the result."""
    source, diagnostics = listed
    url_column, names = diagnostics.url_tables[table]
    match = _IMG2DATASET_FORMAT.search(table.lower())
    url_list = table if match else f"{rows.strip_extension(table)}.csv"
    directory = f"{rows.strip_extension(url_list)}_images"
    download = ["img2dataset", "--url_list", url_list, "--url_col", url_column]
    download += ["--input_format", match[1] if match else "csv"]
    download += ["--caption_col", "caption"] * ("caption" in names)
    if saved := [name for name in names if name not in {url_column, *_IMG2DATASET_FIELDS}]:
        download += ["--save_additional_columns", json.dumps(saved, ensure_ascii=False)]
    download += ["--resize_mode", "no", "--output_format", "webdataset"]
    options = ["--input", directory, *["--hashtags"] * source.hashtags]
    for name in names:
        if any(field == name or field.startswith(f"{name} (") for field in diagnostics.fields):
            options += ["--label-column", name]
    return [
        f"synvis does not fetch the URLs in the column {url_column!r}. "
        + ("Download them:" if match else f"Save the table as {url_list}, and download them:"),
        f"  {shlex.join([*download, '--output_folder', directory])}",
        f"Then use: {shlex.join(options)}",
    ]


def _describe_errors(corpus: Corpus, errors: pa.ChunkedArray) -> list[str]:
    """Return a line per cause in `errors`, which has an item per row, and the applicable advice."""
    failed = pa.table({"uri": corpus.listing["uri"], "error": errors}).drop_null()
    causes = pc.replace_substring_regex(failed["error"], "(?s):.*", "")
    lines = []
    for cause, count in _count_most_common(causes)[0].items():
        example = failed.slice(pc.index(causes, cause).as_py(), 1).to_pylist()[0]
        location = f", such as {example['uri']!r}" if example["uri"] else ""
        lines.append(f"  {count:,} {example['error']}{location}")
    is_url = rows.match_regex(failed["uri"], "^https?://")
    is_mostly_missing = 2 * rows.match_regex(causes, "^missing$").sum() > len(errors)
    for listed in corpus.sources if is_url.any() or is_mostly_missing else ():
        for table in list(listed.diagnostics.url_tables)[:_MAX_DISPLAYED_ITEMS]:
            lines += _format_download_advice(listed, table)
        if is_mostly_missing and "image_folder" in listed.diagnostics.options:
            lines.append(
                f"If the paths in {listed.source.name} start from another directory, "
                "pass it as --image-folder"
            )
    return lines


def _predict_errors(listing: pa.Table) -> pa.ChunkedArray:
    """Return each row's listing error, or else the error that its size or name implies."""
    is_file = listing["column"].is_null().to_numpy()
    sizes = listing["size"].to_numpy()
    names = pa.table({"path": listing["uri"], "column": listing["column"]})
    errors = listing["error"]
    for mask, error in (
        (is_file & (sizes == 0), "empty: the file has no bytes"),
        (is_file & (sizes > rows.MAX_FILE_BYTES), "oversized: above the file size limit"),
        (rows.compute_document_mask(names), "not an image: judged by the file's name"),
    ):
        errors = pc.coalesce(errors, pc.if_else(mask, error, pa.scalar(None, pa.string())))
    return errors


def require_readable_rows(
    corpus: Corpus, max_failed: float, errors: pa.ChunkedArray | None = None
) -> None:
    """Raise if the rows of `corpus` that are known to fail exceed the fraction `max_failed`.

    `errors` has each row's error, if that does not depend on its file.
    """
    errors = _predict_errors(corpus.listing) if errors is None else errors
    if (error_count := len(errors) - errors.null_count) > max_failed * len(errors):
        raise TooManyFailuresError(
            f"{error_count:,} of {len(errors):,} rows would fail, "
            f"which is above --max-failed {max_failed}"
        )


def summarize_corpus(
    corpus: Corpus, errors: pa.ChunkedArray | None = None
) -> tuple[list[str], dict[str, Any]]:
    """Return a summary of `corpus`, as lines to print and as a dictionary of counts.

    `errors` has each row's error, if that does not depend on its file.
    """
    listing, images = corpus.listing, corpus.images
    value_counts = pc.value_counts(images["source"]).to_pylist()
    file_counts = {entry["values"]: entry["counts"] for entry in value_counts}
    lines = [
        x for s in corpus.sources for x in _describe_source(s, file_counts.get(s.source.name, 0))
    ]
    most_common, label_count = _count_most_common(listing["label"])
    splits, split_count = _count_most_common(images["split"])
    errors = _predict_errors(listing) if errors is None else errors
    unlabeled_count, error_count = listing["label"].null_count, len(errors) - errors.null_count
    issue_counts = {
        "images have no label": unlabeled_count,
        "repeated rows count once": corpus.duplicate_row_count,
        "rows cannot be read": error_count,
    }
    sizes = f"{len(images):,} images, {label_count:,} labels, {len(listing):,} rows"
    lines.append("; ".join([sizes, *(f"{n:,} {issue}" for issue, n in issue_counts.items() if n)]))
    if error_count:
        lines += _describe_errors(corpus, errors)
    if most_common:
        lines.append(f"Commonest labels: {_format_counts(most_common, label_count)}")
    if splits:
        lines.append(f"Splits: {_format_counts(splits, split_count)}")
    counts = {"images": len(images), "rows": len(listing), "labels": label_count}
    return lines, counts | {
        "unlabelled": unlabeled_count,
        "commonest": most_common,
        "splits": splits,
    }


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def format_estimate(
    settings: ExtractSettings, row_count: int, image_count: int, pending_count: int
) -> str:
    """Estimate the time for `pending_count` of the `image_count` images, and the disk for all."""
    cores, feature_sets = os.process_cpu_count() or 1, settings.get_feature_sets()
    seconds = pending_count * sum(entry.core_seconds_per_image for entry in feature_sets) / cores
    size = row_count * settings.keep_activations * _ACTIVATION_BYTES_PER_ROW + sum(
        image_count * entry.journal_bytes_per_image + row_count * entry.table_bytes_per_row
        for entry in feature_sets
    )
    disk = f"{size / 1e9:,.1f} GB" if size > 1e9 else f"{size / 1e6:,.1f} MB"
    return (
        f"Estimate for the default networks: {pending_count:,} images to compute, in about "
        f"{_format_duration(seconds)} on this machine's {cores} cores, and {disk} of disk"
    )
