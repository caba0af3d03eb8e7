"""`--append`: recovers the sources and settings of an existing output, to add inputs to them."""

import dataclasses
import logging
from typing import Any

import pyarrow.compute as pc

from synvis.datasets.listing import Corpus
from synvis.datasets.source import Source, expand_pattern, get_default_name
from synvis.errors import require
from synvis.jobs.extract.input_settings import InputSettings
from synvis.jobs.recipe_changes import format_option
from synvis.results.image_locations import ImageLocations
from synvis.store import migrations, storage, tables
from synvis.store.manifest import ArtifactManifest

logger = logging.getLogger(__name__)

# These describe one invocation, or the files of one input.
_UNINHERITED_SETTINGS = {
    "input", "output", "append", "overwrite", "dry_run", "device", "decoder", "image_folder",
    "solution", "embeddings",
}  # fmt: skip
# These depend on each other, so they are inherited only if none of them is given.
_LABEL_SETTINGS = {"label_column", "hashtags", "label_separator", "label_depth"}
_PATH_SETTINGS = {
    "weights", "fne_weights", "clip_model", "fne_statistics", "gold", "existing", "encoder",
    "image_folder", "solution",
}  # fmt: skip


def _restore_values(recorded: dict[str, Any], manifest: ArtifactManifest) -> dict[str, Any]:
    """Convert the JSON values of the `recorded` settings, with paths at their current locations."""
    paths = {name: manifest.locate_input(recorded[name]) for name in _PATH_SETTINGS & set(recorded)}
    return {name: tuple(v) if isinstance(v, list) else v for name, v in recorded.items()} | paths


def inherit_settings[Settings: InputSettings](
    settings: Settings, manifest: ArtifactManifest
) -> Settings:
    """Under `append`, replace the default values in `settings` with those of `manifest`'s run."""
    if not settings.append:
        return settings
    default_names = {
        field.name
        for field in dataclasses.fields(settings)
        if getattr(settings, field.name) == field.default
    }
    if not default_names >= _LABEL_SETTINGS:
        default_names -= _LABEL_SETTINGS
    inherited = {
        name: value
        for name, value in _restore_values(manifest.run.get("settings", {}), manifest).items()
        if name in default_names - _UNINHERITED_SETTINGS and value != getattr(settings, name)
    }
    if inherited:
        options = " ".join(format_option(name, value) for name, value in inherited.items())
        logger.info(f"As in the previous run: {options}")
    return dataclasses.replace(settings, **inherited)


def read_previous_sources(
    manifest: ArtifactManifest, keep_columns: tuple[str, ...]
) -> list[Source]:
    """Return the sources of the extraction in `manifest`, at their current locations."""
    locations = ImageLocations(manifest)
    current_by_input = {
        recorded.input: current
        for recorded, current in zip(locations.recorded_sources, locations.sources, strict=True)
    }
    recipe = migrations.migrate_recipe("extract", manifest.run, manifest.get_recipe(), {})
    sources = []
    for options in recipe.get("sources", ()):
        values = _restore_values(options, manifest)
        current = current_by_input.get(recorded_input := values.pop("input"))
        location = current.input if current else manifest.locate_input(recorded_input)
        name = current.name if current else get_default_name(location)
        sources.append(Source(location, name=name, keep_columns=keep_columns, **values))
    return sources


def require_sources_exist(sources: list[Source]) -> None:
    """Raise if one of the previous `sources` was deleted, since every run lists them all."""
    for source in sources:
        require(
            any(map(storage.exists, expand_pattern(source.location))),
            f"--append reads the previous inputs again, but {source.location} no longer exists. "
            "Restore it, or name the inputs to keep with --overwrite instead of --append",
        )


def require_images_kept(corpus: Corpus, manifest: ArtifactManifest) -> None:
    """Raise if `corpus` lacks most images of a previous source, as when its file was replaced."""
    directory = storage.join(manifest.directory, "images")
    if not (manifest.run and tables.list_table_files(directory)):
        return
    images = tables.read_table(directory, ["uri", "source"])
    uris = corpus.images["uri"].combine_chunks()
    is_kept = pc.or_(
        pc.is_in(images["uri"], uris),
        pc.is_in(ImageLocations(manifest).relocate_uris(images["uri"]), uris),
    )
    counts = images.append_column("kept", is_kept).group_by("source")
    for row in counts.aggregate([("kept", "sum"), ("kept", "count")]).to_pylist():
        require(
            2 * row["kept_sum"] >= row["kept_count"],
            f"the input {row['source']} no longer lists {row['kept_count'] - row['kept_sum']:,} "
            f"of its {row['kept_count']:,} images, so nothing was changed. Restore it and give "
            "the new rows another file name, or pass --overwrite to drop those images",
        )
