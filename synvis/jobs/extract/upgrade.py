"""Applies store/migrations.py to an extraction, so that its journal remains valid."""

import dataclasses

from synvis.datasets.listing import Corpus
from synvis.datasets.paths import masks
from synvis.jobs.lifecycle import Output, require_job_directory
from synvis.models.networks import Network
from synvis.store import migrations


def is_upgrade_needed(output_directory: str) -> bool:
    """Return whether release 0.1.0 wrote the extraction in `output_directory`."""
    recipe = require_job_directory(output_directory, "extract").get_recipe()
    return migrations.is_first_release_extraction(recipe)


def adopt_recorded_identity(network: Network, output: Output) -> Network:
    """Return `network` with the identity that an earlier release recorded for it in `output`."""
    recorded = output.read_manifest().get_recipe().get(network.table, {})
    is_match = recorded and network.matches_record(recorded)
    if is_match and migrations.claim_legacy_identity(
        recorded, network.get_identity(), output.work_directory
    ):
        return dataclasses.replace(network, adopted_identity=tuple(recorded.items()))
    return network


def count_masks(corpus: Corpus) -> int:
    """Count the segmentation masks in `corpus`, which release 0.1.0 listed as images."""
    return sum(
        listed.diagnostics.excluded_counts[masks.EXCLUSION_REASON] for listed in corpus.sources
    )
