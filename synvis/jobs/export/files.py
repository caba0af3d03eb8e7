"""Serializers for the single-file exports: CSV, Parquet, Solr synonyms and the atlas table."""

import csv
import io
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from synvis.results.labels import read_label_columns
from synvis.review.corrected import CorrectedResults
from synvis.store.spreadsheet import escape_formulas
from synvis.tag_files import tag_lines
from synvis.tag_files.synset_files import parse_solr
from synvis.text.keys import get_surface_form

logger = logging.getLogger(__name__)

_ATLAS_THUMBNAIL_SIZE = 96


def serialize_csv(table: pa.Table) -> bytes:
    """Return `table` as CSV, escaping the cells that a spreadsheet would evaluate as formulas."""
    text, escaped_count = io.StringIO(newline=""), 0
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(escape_formulas, table.column_names))
    for batch in table.to_batches(65536):
        for row in zip(*batch.to_pydict().values(), strict=True):
            escaped_row = [escape_formulas(cell) if isinstance(cell, str) else cell for cell in row]
            escaped_count += escaped_row != list(row)
            writer.writerow(escaped_row)
    if escaped_count:
        logger.warning(
            f"{escaped_count:,} rows have an added apostrophe, to escape spreadsheet formulas"
        )
    return text.getvalue().encode("utf-8-sig")  # without the BOM, Excel misreads UTF-8


def serialize_parquet(table: pa.Table, rows_per_group: int | None = None) -> bytes:
    """Return `table` as Parquet, with at most `rows_per_group` rows in each row group."""
    buffer = io.BytesIO()
    pq.write_table(table, buffer, rows_per_group, compression="zstd")
    return buffer.getvalue()


def _group_solr_terms(synsets: pa.Table) -> dict[int, dict[str, None]]:
    """Return the distinct terms of each synset in `synsets`, with whitespace collapsed."""
    terms_by_synset: dict[int, dict[str, None]] = defaultdict(dict)
    for row in synsets.select(["tag", "synset"]).to_pylist():
        terms_by_synset[row["synset"]][" ".join(get_surface_form(row["tag"]).split())] = None
    return terms_by_synset


def _has_tokens(term: str) -> bool:
    """A term that the tokenizer reduces to no tokens, such as &, invalidates a Solr file."""
    return any(c.isalpha() or c.isdecimal() for c in term)


def _join_solr_terms(terms: Iterable[str]) -> str:
    """Join `terms`, escaping Lucene's syntax: commas, =>, backslashes and #."""
    return ", ".join(re.sub(r"[\\,#]|=(?=>)", r"\\\g<0>", term) for term in terms)


def format_solr_lines(synsets: pa.Table) -> list[str]:
    """Return a line of equivalent terms for each synset in `synsets` that has two or more."""
    terms_by_synset, lines, omitted_terms = _group_solr_terms(synsets), [], []
    for synset_terms in (
        list(filter(None, synset_terms))
        for synset_terms in terms_by_synset.values()
        if len(synset_terms) > 1
    ):
        words = list(filter(_has_tokens, synset_terms))
        omitted_terms += [term for term in synset_terms if term not in words]
        if len(words) > 1:
            lines.append(_join_solr_terms(words) + "\n")
    if omitted_terms:
        logger.warning(
            f"Left out {len(omitted_terms):,} tags that have no letter or digit, which a search "
            f"engine would reject: {', '.join(map(repr, omitted_terms[:5]))}"
        )
    return lines


def format_solr_hierarchy_rules(
    synsets: pa.Table, ancestors_by_synset: Mapping[int, Sequence[int]]
) -> list[str]:
    """Return an index-time rule for each synset with an ancestor: `pug => pug, dog, animal`.

    Lucene replaces a rule's left side and does not chain rules, so the right side repeats the
    synset's own terms and lists those of every ancestor.
    """
    terms_by_synset = {
        synset: list(filter(_has_tokens, terms))
        for synset, terms in _group_solr_terms(synsets).items()
    }
    rules = []
    for synset, terms in terms_by_synset.items():
        path = synset, *ancestors_by_synset[synset]
        expanded_terms = dict.fromkeys(term for node in path for term in terms_by_synset[node])
        if terms and len(expanded_terms) > len(terms):
            rules.append(f"{_join_solr_terms(terms)} => {_join_solr_terms(expanded_terms)}\n")
    return rules


def serialize_solr(lines: list[str], hierarchy_rules: Sequence[str] = ()) -> bytes:
    """Join `lines`, below a comment that names the format if they could be read as another one.

    `hierarchy_rules` follow a second comment, which keeps synvis from reading them as synonyms.
    """
    if hierarchy_rules:
        format_line, hierarchy_line = tag_lines.SOLR_MARKER, tag_lines.SOLR_HIERARCHY_MARKER
        return "".join(
            [f"{format_line}\n", *lines, f"{hierarchy_line}\n", *hierarchy_rules]
        ).encode()
    # After the lines used for format detection, only a quote or a `sep=` line can be misread.
    head, tail = lines[: tag_lines.DETECTION_LINE_COUNT], lines[tag_lines.DETECTION_LINE_COUNT :]
    sample = head + [line for line in tail if '"' in line or line.startswith("sep=")]
    parsed = parse_solr("".join(sample).encode(), "the Solr export") or []
    marker = "" if parsed == tag_lines.parse_solr_rules(sample) else f"{tag_lines.SOLR_MARKER}\n"
    return (marker + "".join(lines)).encode()


def build_atlas_table(results: CorrectedResults) -> pa.Table:
    """Return a row per label of `results`, with its coordinates, neighbors and a thumbnail."""
    from synvis.datasets.thumbnails import create_thumbnail_urls

    columns, images = read_label_columns(results.stored.outputs), results.images
    kept_indices = [
        n for n, label in enumerate(columns["label"]) if label not in results.dropped_tags
    ]
    new_indices = {old: new for new, old in enumerate(kept_indices)}
    columns = {name: [values[n] for n in kept_indices] for name, values in columns.items()}
    best_images = (images.image[images.get_tag_rows(label)[:1]] for label in columns["label"])
    uris = [images.uris[image[0]].as_py() if len(image) else "" for image in best_images]
    thumbnail_by_uri = create_thumbnail_urls(
        list(filter(None, uris)),
        _ATLAS_THUMBNAIL_SIZE,
        results.stored.image_column,
        value_ranges=results.stored.value_ranges,
    )
    if missing_count := sum(uri not in thumbnail_by_uri for uri in uris):
        logger.warning(f"{missing_count:,} labels have no image that could be read")
    columns["neighbors"] = [
        {
            "ids": [new_indices[n] for n in ids if n in new_indices],
            "distances": [
                distance for n, distance in zip(ids, distances, strict=True) if n in new_indices
            ],
        }
        for ids, distances in zip(columns.pop("neighbors"), columns.pop("distances"), strict=True)
    ]
    columns["cluster"] = list(map(str, columns["cluster"]))  # categorical, not numeric
    return pa.table(
        columns | {"image": pa.array([thumbnail_by_uri.get(uri) for uri in uris], pa.string())}
    )
