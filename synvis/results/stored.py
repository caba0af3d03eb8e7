"""The tables of finished jobs as they were written, before any decision is applied."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.errors import require
from synvis.models.feature_sets import FEATURE_SETS, FNE
from synvis.results.image_locations import ImageLocations, mask_directory
from synvis.results.outputs import JobOutput, Outputs
from synvis.results.tagged_images import (
    SCORES_SCHEMA,
    TaggedImages,
    find_indices,
    find_unique_pair_indices,
)
from synvis.store import migrations, tables
from synvis.synsets.changes import CHANGES_SCHEMA

_EMPTY_SYNSETS = pa.schema({"tag": pa.string(), "synset": pa.int64()}).empty_table()
_SUGGESTIONS_SCHEMA = pa.schema(
    {"tag": pa.string(), "other": pa.string(), "probability": pa.float64(), "reason": pa.string()}
)
_LABEL_SUGGESTIONS_SCHEMA = pa.schema(
    {"uri": pa.string(), "tag": pa.string(), "probability": pa.float64()}
)


def add_missing_columns(synsets: pa.Table) -> pa.Table:
    """Return `synsets` with all of `induce`'s columns. Only `tag` and `synset` are required."""
    standard_names = ("tag", "synset", "name", "confidence", "nearest", "reason")
    names = [
        key if (key := n.strip().casefold()) in standard_names else n for n in synsets.column_names
    ]
    columns = dict(zip(names, synsets.columns, strict=True))
    columns["tag"] = columns["tag"].cast(pa.string())
    if not pa.types.is_integer(columns["synset"].type):
        columns["synset"] = pc.index_in(columns["synset"], columns["synset"].unique())
    if "name" not in columns:
        columns["name"] = columns["tag"].take(pc.index_in(columns["synset"], columns["synset"]))
    for name in standard_names[2:]:
        data_type = pa.float64() if name == "confidence" else pa.string()
        column = columns.get(name)
        columns[name] = (
            pa.nulls(len(synsets), data_type) if column is None else column.cast(data_type)
        )
    return pa.table({name: columns[name] for name in standard_names} | columns)


def clear_singleton_confidence(synsets: pa.Table) -> pa.Table:
    """Return `synsets` with a null confidence for each tag that is alone in its synset."""
    ids = synsets["synset"].to_numpy()
    _, synset, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    confidence = pc.if_else(sizes[synset] > 1, synsets["confidence"], None)
    return synsets.set_column(synsets.column_names.index("confidence"), "confidence", confidence)


def _read_image_scores(induce_output: JobOutput) -> pa.Table:
    """Read the columns of SCORES_SCHEMA, filling in `noise` and `suggested_tag` if absent."""
    stored_names = induce_output.read_column_names("image_scores")
    names = [
        *SCORES_SCHEMA.names[:3],
        *(name for name in SCORES_SCHEMA.names[3:] if name in stored_names),
    ]
    table = induce_output.read_table("image_scores", names)
    columns = {name: table[name] for name in names}
    for name in ("uri", "tag", "suggested_tag"):
        columns[name] = columns.get(name, pa.nulls(len(table))).cast(pa.string())
    if "noise" in stored_names:
        columns["noise"] = table["noise"].cast(pa.bool_()).fill_null(False)
    else:
        columns["noise"] = migrations.infer_noise_flags(columns["tag"], table["score"].to_numpy())
    return pa.table({name: columns[name] for name in SCORES_SCHEMA.names})


def _read_extracted_rows(extraction: JobOutput) -> pa.Table:
    """The `uri` and `tag` of each row that has features. The tag may be null."""
    for name in filter(extraction.list_table_files, (FNE.name, *FEATURE_SETS)):
        if {"uri", "label"}.issubset(extraction.read_column_names(name)):
            uris, labels = (
                c.cast(pa.string()) for c in extraction.read_table(name, ["uri", "label"])
            )
            labels = pc.if_else(pc.equal(labels, ""), None, labels)
            return pa.table({"uri": uris, "tag": labels}).filter(uris.is_valid())
    return SCORES_SCHEMA.empty_table().select(["uri", "tag"])


class TagRelation(NamedTuple):
    """A row of the relations table: `tag` is a kind of `parent`."""

    tag: str
    parent: str
    probability: float
    reason: str | None


class DuplicateImages(NamedTuple):
    """The images in duplicate groups, sorted by group, with each group's original first."""

    image: np.ndarray
    group: np.ndarray
    exact: np.ndarray
    content: np.ndarray  # equal for byte-identical images; -1 if the table has no such column

    @property
    def original(self) -> np.ndarray:
        """The index of the original (the image to keep) of each entry's group."""
        return np.asarray(self.image[np.searchsorted(self.group, self.group)])

    def filter_rows(self, mask: np.ndarray) -> DuplicateImages:
        return DuplicateImages(*(column[mask] for column in self))

    def map_to_originals(self, image_count: int) -> np.ndarray:
        """Return the index of each image's original, or its own index; shape [image_count]."""
        originals = np.arange(image_count)
        originals[self.image] = self.original
        return originals


class StoredResults:
    """The tables as the jobs wrote them, loaded lazily and cached."""

    def __init__(self, outputs: Outputs, use_tag_extraction: bool = False) -> None:
        """If labels and tags were extracted separately, `use_tag_extraction` selects the tags."""
        self.outputs, self.induce_output, self._use_tag_extraction = (
            outputs,
            outputs.find_output("induce"),
            use_tag_extraction,
        )
        self._images_by_resolved_name: dict[str, list[int] | None] = {}

    @functools.cached_property
    def extraction(self) -> JobOutput | None:
        if self._use_tag_extraction:
            return self.outputs.find_tag_extraction()
        if extraction := self.outputs.find_extraction():
            self.outputs.require_same_images(extraction)
        return extraction

    @functools.cached_property
    def image_locations(self) -> ImageLocations:
        return self.extraction.image_locations if self.extraction else ImageLocations()

    @property
    def value_ranges(self) -> dict[str, list[float]] | None:
        return self.extraction.value_ranges if self.extraction else None

    @property
    def image_column(self) -> str | None:
        """The image column of a Parquet input, if --uri-column was given."""
        return self.extraction.get_setting("uri_column") if self.extraction else None

    def _find_induce_output_with(self, table_name: str) -> JobOutput | None:
        return (
            self.induce_output
            if self.induce_output and self.induce_output.list_table_files(table_name)
            else None
        )

    def require_induce_table(self, table_name: str, *induce_flags: str) -> None:
        """Raise unless `induce` wrote `table_name`, which takes `induce_flags`."""
        induce_output = self.outputs.get_output("induce")
        require(
            induce_output.list_table_files(table_name),
            f"{induce_output.directory} has no {table_name} table; run `induce` again"
            + "".join(f" with {flag}" for flag in induce_flags),
        )

    @functools.cached_property
    def synsets(self) -> pa.Table:
        if (induce_output := self._find_induce_output_with("synsets")) is None:
            return add_missing_columns(_EMPTY_SYNSETS)
        table = induce_output.read_table("synsets")
        for name in _EMPTY_SYNSETS.column_names:
            tables.require_column(table.column_names, [name], induce_output.get_path("synsets"))
        # Earlier releases stored a number for a singleton: one minus its strongest link.
        return clear_singleton_confidence(add_missing_columns(table)).combine_chunks()

    @functools.cached_property
    def tags(self) -> list[str]:
        return list(self.synsets["tag"].to_pylist())

    @functools.cached_property
    def index_by_tag(self) -> dict[str, int]:
        return {tag: index for index, tag in enumerate(self.tags)}

    @functools.cached_property
    def suggestions(self) -> pa.Table:
        """Unique pairs by descending probability. `tag` and `other` are indices into `tags`."""
        table = _SUGGESTIONS_SCHEMA.empty_table()
        if induce_output := self._find_induce_output_with("suggestions"):
            table = induce_output.read_table("suggestions", _SUGGESTIONS_SCHEMA.names)
        table = table.cast(_SUGGESTIONS_SCHEMA).sort_by([("probability", "descending")])
        a, b = (find_indices(table[column], self.synsets["tag"]) for column in ("tag", "other"))
        table = table.set_column(0, "tag", [a]).set_column(1, "other", [b])
        return table.take(find_unique_pair_indices(a, b))

    @functools.cached_property
    def relations(self) -> list[TagRelation]:
        """The relations between `tags`, by descending probability; empty without the table."""
        if (induce_output := self._find_induce_output_with("relations")) is None:
            return []
        # `relations` follows the decisions of its run, which may have been undone since.
        name = (
            "model_relations" if induce_output.list_table_files("model_relations") else "relations"
        )
        table = induce_output.read_table(name, TagRelation._fields)
        table = table.sort_by([("probability", "descending"), ("tag", "ascending")])
        return [
            relation
            for relation in map(TagRelation, *table.to_pydict().values())
            if relation.tag in self.index_by_tag and relation.parent in self.index_by_tag
        ]

    @functools.cached_property
    def changes(self) -> pa.Table:
        """The tags that `induce`'s last run changed; empty without the table."""
        if (induce_output := self._find_induce_output_with("changes")) is None:
            return CHANGES_SCHEMA.empty_table()
        return induce_output.read_table("changes", CHANGES_SCHEMA.names).cast(CHANGES_SCHEMA)

    @functools.cached_property
    def visualness_by_tag(self) -> dict[str, float]:
        """The visualness of each tag that has one; empty without the tag_statistics table."""
        if (induce_output := self._find_induce_output_with("tag_statistics")) is None:
            return {}
        table = induce_output.read_table("tag_statistics", ["tag", "visualness"]).drop_null()
        return dict(zip(*table.to_pydict().values(), strict=True))

    @functools.cached_property
    def extracted_rows(self) -> pa.Table | None:
        return _read_extracted_rows(self.extraction) if self.extraction else None

    def _relocate_induced_table(self, table: pa.Table) -> pa.Table:
        """Return `table`, which `induce` wrote, with each `uri` at the image's current location."""
        extraction = self.outputs.find_tag_extraction()
        locations = extraction.image_locations if extraction else self.image_locations
        return locations.relocate_table(table)

    @functools.cached_property
    def label_suggestions(self) -> pa.Table:
        """`uri`, `tag` and `probability` of the tags that images lack; empty without the table."""
        schema = _LABEL_SUGGESTIONS_SCHEMA
        if (induce_output := self._find_induce_output_with("label_suggestions")) is None:
            return schema.empty_table()
        table = induce_output.read_table("label_suggestions", schema.names).cast(schema)
        return self._relocate_induced_table(table)

    @functools.cached_property
    def quality(self) -> pa.Table | None:
        """The quality table, or None if the extraction has none."""
        if not (self.extraction and self.extraction.list_table_files("quality")):
            return None
        return self.extraction.read_table("quality")

    @property
    def fileless_count(self) -> int:
        """The number of images that have an imported vector but no readable file."""
        run = self.extraction.run if self.extraction else {}
        return int(run.get("counts", {}).get("without_files", 0))

    def mask_fileless_images(self, uris: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return which of `uris` had an imported vector but no readable file."""
        if not self.fileless_count or self.quality is None:
            return np.full(len(uris), bool(self.fileless_count))
        return np.asarray(find_indices(uris, self.quality["uri"]) < 0)

    @functools.cached_property
    def images(self) -> TaggedImages:
        if (induce_output := self._find_induce_output_with("image_scores")) is None:
            return TaggedImages.from_tables(None, self.extracted_rows)
        scores = self._relocate_induced_table(_read_image_scores(induce_output))
        tag_extraction = self.outputs.find_tag_extraction()
        # Legacy outputs record no generation, so only a removed image reveals staleness.
        is_unverified = (
            induce_output.run
            and "inputs" not in induce_output.run
            and tag_extraction is self.extraction
        )
        if is_unverified and tag_extraction and self.extracted_rows:
            is_extracted = pc.is_in(scores["uri"], self.extracted_rows["uri"])
            if not pc.all(is_extracted, min_count=0).as_py():
                raise induce_output.create_stale_error(tag_extraction)
        return TaggedImages.from_tables(scores, self.extracted_rows)

    @functools.cached_property
    def image_metadata(self) -> pa.Table:
        """One row per entry of `images.uris`: `uri` and the other columns of the images table."""
        uris = self.images.uris
        if not (self.extraction and self.extraction.list_table_files("images")):
            return pa.table({"uri": uris})
        table = self.extraction.read_table("images")
        table = table.take(pc.index_in(uris, table["uri"].cast(pa.string()))).combine_chunks()
        non_null_columns = [
            n for n in table.column_names if n != "uri" and table[n].null_count < len(table)
        ]
        return pa.table({"uri": uris} | {name: table[name] for name in non_null_columns})

    @functools.cached_property
    def duplicates(self) -> DuplicateImages:
        if not (self.extraction and self.extraction.list_table_files("duplicates")):
            return DuplicateImages(*(np.empty(0, dtype) for dtype in (int, int, bool, int)))
        table = self.extraction.read_table("duplicates")
        table = table.sort_by([("group", "ascending"), ("kept", "descending")])
        image = find_indices(table["uri"].cast(pa.string()), self.images.uris)
        group = find_indices(table["group"], table["group"].unique())
        has_content = "content" in table.column_names
        content = table["content"].to_numpy() if has_content else np.full(len(table), -1)
        duplicates = DuplicateImages(image, group, table["exact"].to_numpy(), content)
        return duplicates.filter_rows(image >= 0)

    @functools.cached_property
    def _image_by_masked_name(self) -> dict[str, int]:
        return {mask_directory(uri): n for n, uri in enumerate(self.images.uris.to_pylist())}

    def resolve_image_names(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """Map each of `texts` (a portable name, URI or input path) to its image indices, if any."""
        cache, unique_texts = self._images_by_resolved_name, dict.fromkeys(texts)
        if new_texts := [text for text in unique_texts if text not in cache]:
            images_by_text = self._look_up_image_names(new_texts)
            cache.update(zip(new_texts, map(images_by_text.get, new_texts), strict=True))
        return {text: images for text in unique_texts if (images := cache[text])}

    def _look_up_image_names(self, texts: list[str]) -> dict[str, list[int]]:
        # A file name resolves to itself, so each directory or source name is resolved once.
        resolve_prefix = functools.cache(self.image_locations.resolve_name)
        prefix_lengths = (max(text.rfind("/"), text.rfind(":")) + 1 for text in texts)
        uris = pa.array(
            [resolve_prefix(t[:n]) + t[n:] for t, n in zip(texts, prefix_lengths, strict=True)],
            pa.string(),
        )
        # Hash the few `uris` and probe with all the images, which is faster than the reverse.
        candidates = np.flatnonzero(find_indices(self.images.uris, uris) >= 0)
        indices = np.append(candidates, -1)[find_indices(uris, self.images.uris.take(candidates))]
        images_by_text = {
            text: [index] for text, index in zip(texts, indices.tolist(), strict=True) if index >= 0
        }
        for text in texts:
            if text.startswith("~") and text in self._image_by_masked_name:
                images_by_text[text] = [self._image_by_masked_name[text]]
        paths = [text for text in texts if text not in images_by_text]
        if paths and "path" in self.image_metadata.column_names:
            path_indices = find_indices(
                self.image_metadata["path"].cast(pa.string()), pa.array(paths)
            )
            for image in np.flatnonzero(path_indices >= 0).tolist():
                images_by_text.setdefault(paths[path_indices[image]], []).append(image)
        return images_by_text

    def get_portable_names(self, rows: pa.Table) -> list[str]:
        """Return the portable name of each of `rows`, which have `uri` and may have `source`."""
        has_source = "source" in rows.column_names
        sources = rows["source"].to_pylist() if has_source else [None] * len(rows)
        return list(map(self.image_locations.get_name, rows["uri"].to_pylist(), sources))
