"""Pairs each source with its --embeddings, and advises that option where an input has vectors."""

import contextlib
import re
import shlex
from collections.abc import Sequence

from synvis.datasets.embeddings.matching import Embeddings
from synvis.datasets.embeddings.vector_files import find_vector_columns
from synvis.datasets.formats.manifests import ManifestReader
from synvis.datasets.listing import ListedSource
from synvis.datasets.source import Source, expand_pattern, split_name
from synvis.errors import SynvisError, require
from synvis.jobs.extract.embedding_settings import EmbeddingSettings
from synvis.store import storage, tables
from synvis.store.manifest import ArtifactManifest

RECIPE_KEY = "embeddings"
_VECTOR_COLUMN_NAME = re.compile(r"(embeddings?|emb|vector)(_?0)?", re.IGNORECASE)


def is_vector_import(settings: EmbeddingSettings, manifest: ArtifactManifest) -> bool:
    """Whether `settings` give vectors, or append to those of the extraction in `manifest`."""
    return bool(settings.embeddings or (settings.append and RECIPE_KEY in manifest.get_recipe()))


def pair_embeddings(
    sources: Sequence[Source], settings: EmbeddingSettings, manifest: ArtifactManifest
) -> list[Embeddings]:
    """Return the vectors of each of `sources`: from `settings`, or else from `manifest`'s run."""
    previous = {}
    for record in manifest.run.get("embeddings", ()) if settings.append else ():
        for path in (record["input"], *manifest.get_relocation_candidates(record["input"])):
            is_own_manifest = record["location"] == record["input"]
            location = None if is_own_manifest else manifest.locate_input(record["location"])
            previous[storage.resolve_links(path)] = location, record["vector_column"]
    inputs = [split_name(argument)[1] for argument in settings.list_source_arguments()]
    locations = [split_name(argument)[1] for argument in settings.embeddings]
    locations *= len(inputs) if len(locations) == 1 else 1
    given = {
        storage.resolve_links(path): (location, settings.vector_column)
        for path, location in zip(inputs, locations, strict=False)
    }
    entry_by_input, pairs = previous | given, []
    for source in sources:
        require(
            (path := storage.resolve_links(source.location)) in entry_by_input,
            f"{source.location} has no --embeddings, but another input of {manifest.directory} "
            "has. An output holds either your vectors or the networks' features for all inputs",
        )
        location, column = entry_by_input[path]
        pairs.append(Embeddings(source.location, location or source.location, column))
    return pairs


def advise_on_parquet_vectors(source: Source, search_directory: bool = True) -> str | None:
    """Return how to use the vectors in `source`, if it is Parquet and has any.

    A directory is listed only with `search_directory`.
    """
    with contextlib.suppress(SynvisError, OSError):  # the listing reports these
        locations = expand_pattern(source.location)[:1]
        if storage.is_directory(locations[0]):
            if not search_directory:
                return None
            locations = [file.location for file in tables.list_table_files(locations[0])]
        for location in filter(tables.is_parquet_name, locations[:1]):
            with tables.open_parquet(location) as file:
                if names := ", ".join(find_vector_columns(file.schema_arrow)):
                    return (
                        f"{source.location} has vectors in {names}. To use them instead of the "
                        "networks, which needs no image files, pass "
                        f"--embeddings {shlex.quote(source.location)}"
                    )
    return None


def advise_on_vectors(listed: ListedSource, has_images: bool) -> str | None:
    """Return how to use the vectors in the source `listed`, if it has any.

    Without `has_images`, a directory is always searched, since the job is about to fail.
    """
    is_manifest = ManifestReader.name in listed.diagnostics.layouts
    if advice := advise_on_parquet_vectors(listed.source, is_manifest or not has_images):
        return advice
    if names := sorted(filter(_VECTOR_COLUMN_NAME.fullmatch, listed.diagnostics.columns)):
        return (
            f"{listed.source.location} seems to have vectors in {names[0]}. To use them instead "
            "of the networks, save the table as Parquet and pass that as --embeddings"
        )
    return None
