"""The `extract` job: lists the images, infers the missing features, publishes the tables."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from synvis.datasets.listing import Corpus
from synvis.errors import TooManyFailuresError
from synvis.features.fne import Statistics
from synvis.jobs import artifacts
from synvis.jobs.extract import (
    appending,
    dry_run,
    inputs,
    overview,
    upgrade,
    vector_inputs,
)
from synvis.jobs.extract.extraction import Extraction
from synvis.jobs.extract.inputs import locate_model, locate_optional_input
from synvis.jobs.extract.settings import ExtractSettings
from synvis.jobs.lifecycle import Output, require_job_directory
from synvis.models.feature_sets import CLIP, FNE, FeatureSet
from synvis.models.networks import Network, resolve_network
from synvis.runtime import cluster
from synvis.store import storage
from synvis.store.runs import compute_digest
from synvis.store.statistics_table import read_statistics

logger = logging.getLogger(__name__)


def _describe_networks(settings: ExtractSettings) -> list[Network]:
    def describe_network(entry: FeatureSet) -> Network:
        model = getattr(settings, entry.model_setting) if entry.model_setting else entry.model
        weights = entry.weights_setting and getattr(settings, entry.weights_setting)
        return resolve_network(entry.name, model, locate_optional_input(weights), settings.engine)

    return list(map(describe_network, settings.get_feature_sets()))


def _build_recipe(
    settings: ExtractSettings,
    corpus: Corpus,
    weights: dict[str, Any],
    statistics: Statistics | None,
) -> dict[str, Any]:
    """Return the settings that determine the tables' values."""
    recipe = {"sources": [listed.get_effective_options() for listed in corpus.sources], **weights}
    if settings.engine != "auto":
        recipe["engine"] = settings.engine
    if FNE.name in weights:
        recipe["fne_thresholds"] = settings.fne_low, settings.fne_high
        recipe["fne_statistics"] = statistics and compute_digest(
            statistics.mean.tolist(), statistics.std.tolist()
        )
    return recipe


def _describe_fileless_images(count: int) -> str:
    return (
        f"{count:,} images have no readable file, so they get no thumbnail, quality check, pixel "
        "comparison or file export. If the files exist, pass --image-folder"
    )


def _print_summary(run: dict[str, Any], output: Output, origin: str) -> None:
    if error_count := run["counts"]["errors"]:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in run["error_causes"].items())
        logger.warning(
            f"{error_count:,} rows failed ({causes}); see {output.get_published_path('errors')}"
        )
    if copy_count := run["counts"].get("copies"):
        print(
            f"{copy_count:,} images are copies of another; "
            f"see {output.get_published_path('duplicates')}"
        )
    if issue_counts := run["issue_counts"]:
        issues = ", ".join(f"{count:,} {name}" for name, count in issue_counts.items())
        print(f"Quality issues: {issues}; see {output.get_published_path('quality')}")
    if fractions := run.get("fne_shares"):
        print("FNE shares of -1, 0, +1: " + ", ".join(f"{fraction:.3f}" for fraction in fractions))
    if fileless_count := run["counts"].get("without_files"):
        print(_describe_fileless_images(fileless_count))
    suffix = f" ({origin})"
    output.print_summary(run, "{written:,} of {rows:,} rows have features" + suffix)


def _read_given_statistics(settings: ExtractSettings, weights: dict[str, Any]) -> Statistics | None:
    directory = locate_optional_input(settings.fne_statistics)
    return read_statistics(directory, weights[FNE.name].get("sha256")) if directory else None


def _preview_extraction(corpus: Corpus, output: Output, settings: ExtractSettings) -> None:
    overview.require_readable_rows(corpus, settings.max_failed)
    dry_run.check_image_sample(corpus, settings.max_failed)
    dry_run.require_weights_files(settings)
    weights = dry_run.predict_identities(settings, output)
    statistics = _read_given_statistics(settings, weights)
    output.validate_recipe(_build_recipe(settings, corpus, weights, statistics))
    print(dry_run.estimate_cost(corpus, output, settings))


def _inherit_clip_settings(settings: ExtractSettings, output_directory: str) -> ExtractSettings:
    """Add clip to the default feature sets if `output_directory` has it, as after `run`."""
    manifest = require_job_directory(output_directory, "extract")
    previous_recipe = manifest.get_recipe()
    is_default = settings.features == ExtractSettings.features and not settings.overwrite
    if not (is_default and previous_recipe.keys() >= {*settings.features, CLIP.name}):
        return settings
    features = (*settings.features, CLIP.name)
    records = manifest.get_weights() or previous_recipe  # an interrupted run has only a recipe
    clip_model = records[CLIP.name].get("model", settings.clip_model)
    return dataclasses.replace(settings, features=features, clip_model=clip_model)


def _require_few_failures(run: dict[str, Any], max_failed: float) -> None:
    row_count, error_count = run["counts"]["rows"], run["counts"]["errors"]
    if error_count > max_failed * row_count:
        raise TooManyFailuresError(
            f"{error_count:,} of {row_count:,} rows failed, which is above --max-failed "
            f"{max_failed}. The other rows' results are kept"
        )


def _import_vectors(settings: ExtractSettings, output: Output) -> dict[str, Any]:
    from synvis.jobs.extract.vector_import import VectorImport

    settings.reject_network_settings()
    with output.time_stage("list"):
        vectors = inputs.read_vector_corpus(settings, output)
    corpus, vector_import = vectors.corpus, VectorImport(vectors, output, settings)
    with output.time_stage("scan"):
        errors = vector_import.find_row_errors()
    lines, counts = overview.summarize_corpus(corpus, errors)
    print("\n".join(lines + vector_import.describe_vectors()))
    recipe = _build_recipe(settings, corpus, {vector_inputs.RECIPE_KEY: True}, None)
    if settings.dry_run:
        output.validate_recipe(recipe)
        if missing_count := vector_import.count_missing_files():
            print(_describe_fileless_images(missing_count))
        overview.require_readable_rows(corpus, settings.max_failed, errors)
        return {"counts": counts}
    output.settings = dataclasses.replace(
        inputs.resolve_input_locations(settings, corpus),
        embeddings=tuple(entry.location for entry in vectors.embeddings),
    )
    run_record = output.produce_results(
        recipe, vector_import.compute_fingerprint(), vector_import.compute_results
    )
    _print_summary(run_record, output, "from --embeddings")
    _require_few_failures(run_record, settings.max_failed)
    return run_record


def run_job(settings: ExtractSettings, networks: Sequence[Network] | None = None) -> dict[str, Any]:
    """Run the job and return its run.json. `networks` overrides those that `settings` names."""
    output = Output(artifacts.EXTRACT, settings)
    settings = appending.inherit_settings(settings, output.read_manifest())
    if vector_inputs.is_vector_import(settings, output.read_manifest()):
        return _import_vectors(settings, output)
    settings = _inherit_clip_settings(settings, output.directory)
    with output.time_stage("list"):
        corpus = inputs.read_corpus(settings, output)
    lines, counts = overview.summarize_corpus(corpus)
    print("\n".join(lines))
    if settings.dry_run:
        _preview_extraction(corpus, output, settings)
        return {"counts": counts}
    with output.time_stage("networks"):
        networks = networks or _describe_networks(settings)
    cluster.require_shared_paths(*(network.weights for network in networks))
    networks = [upgrade.adopt_recorded_identity(network, output) for network in networks]
    weights = {network.table: network.get_identity() for network in networks}
    statistics = _read_given_statistics(settings, weights)
    recorded_paths = output.read_manifest().get_recorded_paths()
    if storage.exists(output.get_published_path("activations")) and any(
        path.startswith("activations/") for path in recorded_paths
    ):  # an existing activations table is never dropped implicitly
        settings = dataclasses.replace(settings, keep_activations=FNE.name in settings.features)
    recorded_settings = inputs.resolve_input_locations(settings, corpus)
    output.settings = dataclasses.replace(
        recorded_settings,
        weights=locate_optional_input(settings.weights),
        fne_weights=locate_optional_input(settings.fne_weights),
        fne_statistics=locate_optional_input(settings.fne_statistics),
        clip_model=locate_model(settings.clip_model),
    )
    extraction = Extraction(corpus, networks, statistics, output, settings)
    recipe = _build_recipe(settings, corpus, weights, statistics)
    first_row = corpus.listing.slice(0, 1).to_pylist()[0]
    run_record = output.produce_results(
        recipe,
        extraction.compute_fingerprint(failed_uris=[]),
        extraction.compute_results,
        [first_row["container"] or first_row["uri"]],
        extraction.prune_journal,
    )
    _print_summary(run_record, output, f"{extraction.inferred_count:,} images computed now")
    _require_few_failures(run_record, settings.max_failed)
    return run_record
