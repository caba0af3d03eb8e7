"""Converts averaged image features to points, for a given embedding, metric and set of layers."""

from dataclasses import dataclass

import numpy as np

from synvis.distance.points import encode_points
from synvis.distance.representatives import Aggregator, MeanAggregator, ModeAggregator
from synvis.errors import require
from synvis.features.fne import FNE_DIM, Statistics
from synvis.features.fne_layers import get_layer_columns
from synvis.jobs.distance.settings import DistanceSettings
from synvis.models.feature_sets import FNE, IMPORTED
from synvis.store import storage
from synvis.store.feature_table import FeatureTable
from synvis.store.imported_table import find_primary_table
from synvis.store.statistics_table import read_statistics


@dataclass(frozen=True)
class Space:
    metric: str
    average: Aggregator
    columns: np.ndarray | None
    statistics: Statistics | None
    centred: bool  # if true, the last group contains all images

    def compute_representatives(self, averages: np.ndarray) -> np.ndarray:
        """Centre or standardise `averages` [groups, dim]. Centring drops the last group."""
        if self.centred:
            return averages[:-1] - averages[-1]
        return self.statistics.compute_z_scores(averages) if self.statistics else averages

    def compute_points(self, representatives: np.ndarray) -> np.ndarray:
        """Convert `representatives` [labels, dim] to the metric's input format."""
        return encode_points(representatives, self.metric, self.columns)


def open_space(settings: DistanceSettings) -> tuple[FeatureTable, Space]:
    """Open the feature table that `settings` selects, and create its `EmbeddingSpace`."""
    name, metric = str(settings.embedding), str(settings.metric)
    error_hint = f"; run extract with --features {name}"
    if (name, metric) == (FNE.name, "cosine"):
        name = "activations"
        error_hint = "; run extract again with --keep-activations, which repeats no inference"
    if find_primary_table(storage.locate_input(settings.features)) == IMPORTED.name:
        error_hint = f"; pass --embedding {IMPORTED.name}, for the vectors of --embeddings"
    table = FeatureTable(settings.features, name, error_hint)
    require(
        not settings.layers or table.dim == FNE_DIM,
        f"--layers needs VGG16's {FNE_DIM:,} features, and {table.directory} has {table.dim:,}",
    )
    return table, Space(
        metric,
        ModeAggregator(table.dim) if name == FNE.name else MeanAggregator(table.dim),
        get_layer_columns(settings.layers),
        read_statistics(table.root) if name == "activations" else None,
        centred=settings.embedding != FNE.name,
    )
