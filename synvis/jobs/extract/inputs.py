"""Lists the corpus that the settings name."""

import dataclasses
import logging
from pathlib import Path

import pyarrow.compute as pc

from synvis import sample
from synvis.datasets.embeddings.matching import VectorCorpus, list_vector_corpus
from synvis.datasets.listing import Corpus, list_corpus
from synvis.datasets.rows import get_parent_paths
from synvis.datasets.source import (
    READING_OPTIONS,
    ListingContext,
    Source,
    parse_sources,
)
from synvis.errors import SynvisError, reject_unused_settings, require
from synvis.jobs.artifacts import require_inputs_outside
from synvis.jobs.extract import appending, vector_inputs
from synvis.jobs.extract.settings import ExtractSettings
from synvis.jobs.lifecycle import Output
from synvis.runtime import cluster
from synvis.store import storage

logger = logging.getLogger(__name__)


def locate_optional_input(argument: str | None) -> str | None:
    """Return the absolute location of `argument`, or None if it is None."""
    return None if argument is None else storage.locate_input(argument)


def locate_model(name: str) -> str:
    """Return the absolute location of the model directory `name`, or `name` if it is a hub name."""
    return location if storage.is_directory(location := storage.locate_input(name)) else name


def _prepare_sample(output: Output, dry_run: bool) -> str:
    if dry_run:
        return str(Path(sample.__file__).with_name("manifest.csv"))
    location = sample.install_sample(output.get_published_path(sample.SAMPLE_DIRECTORY))
    logger.info(
        f"No --input given: using the built-in sample, copied to {storage.get_parent(location)}"
    )
    return location


def require_separate_output(locations: list[str], output_directory: str) -> None:
    """Refuse an `output_directory` that is one of the input `locations`."""
    require(
        storage.resolve_links(output_directory) not in map(storage.resolve_links, locations),
        "--output must not be the input directory itself",
    )


def _resolve_sources(settings: ExtractSettings, output: Output) -> list[Source]:
    """Return the sources that `settings` names, after those of `output` under --append."""
    options = {name: getattr(settings, name) for name in (*READING_OPTIONS, "keep_columns")}
    options["solution"] = locate_optional_input(settings.solution)
    previous_sources = []
    if settings.append:
        previous_sources = appending.read_previous_sources(
            output.read_manifest(), settings.keep_columns
        )
        appending.require_sources_exist(previous_sources)
    arguments = settings.list_source_arguments()
    if not (arguments or previous_sources):
        require(not settings.append, f"--append needs --input, as {output.directory} has none")
        arguments = [_prepare_sample(output, settings.dry_run)]
    return parse_sources(arguments, Source("", **options), previous_sources)


def _prepare_listing(
    settings: ExtractSettings, output: Output
) -> tuple[list[Source], ListingContext]:
    """Return the sources of `settings`, after checking that `output` does not contain them."""
    sources = _resolve_sources(settings, output)
    locations = [source.location for source in sources]
    image_directories = [source.image_folder for source in sources if source.image_folder]
    require_separate_output(locations, output.directory)
    require_inputs_outside([*locations, *image_directories], output.directory, output.spec)
    for directory in image_directories:
        require(storage.is_directory(directory), f"--image-folder {directory} is not a directory")
    output.read_manifest()  # before a listing is stored there
    if not settings.dry_run:
        cluster.require_shared_paths(*locations, *image_directories)
    cache_directory = storage.join(output.work_directory, "listings")
    return sources, ListingContext(output.directory, cache_directory, settings.dry_run)


def _validate_corpus(corpus: Corpus, settings: ExtractSettings, output: Output) -> None:
    # A manifest, a pattern or a symbolic link can name images anywhere.
    files = pc.coalesce(corpus.listing["container"], corpus.listing["uri"])
    require_inputs_outside(
        filter(None, get_parent_paths(files).unique().to_pylist()), output.directory, output.spec
    )
    if settings.append and not settings.overwrite:
        appending.require_images_kept(corpus, output.read_manifest())


def read_corpus(settings: ExtractSettings, output: Output) -> Corpus:
    """List the inputs of `settings`, whose features go to `output`."""
    sources, context = _prepare_listing(settings, output)
    try:
        corpus = list_corpus(sources, context)
    except SynvisError as error:
        if advice := next(
            filter(None, map(vector_inputs.advise_on_parquet_vectors, sources)), None
        ):
            raise SynvisError(f"{error}\n{advice}") from error
        raise
    has_images = corpus.listing["error"].null_count > 0
    for listed in corpus.sources:
        if advice := vector_inputs.advise_on_vectors(listed, has_images):
            require(has_images, f"no image file was found. {advice}")
            logger.warning(advice)
    _validate_corpus(corpus, settings, output)
    return corpus


def read_vector_corpus(settings: ExtractSettings, output: Output) -> VectorCorpus:
    """Like `read_corpus`, and match the vectors of --embeddings to the images."""
    sources, context = _prepare_listing(settings, output)
    embeddings = vector_inputs.pair_embeddings(sources, settings, output.read_manifest())
    vectors = list_vector_corpus(sources, embeddings, context)
    has_columns = any(file.columns for file in vectors.vector_files)
    reject_unused_settings(settings, not has_columns, "on .npy files", "vector_column")
    _validate_corpus(vectors.corpus, settings, output)
    return vectors


def resolve_input_locations(settings: ExtractSettings, corpus: Corpus) -> ExtractSettings:
    """Return `settings` with the absolute locations of the sources of `corpus` as its input."""
    sources = [listed.source for listed in corpus.sources]
    inputs = [f"{s.name}={s.location}" if sources[1:] else s.location for s in sources]
    return dataclasses.replace(settings, input=tuple(inputs))
