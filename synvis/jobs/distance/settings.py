"""The settings of `distance`."""

from dataclasses import dataclass
from typing import Literal

from synvis.errors import reject_unused_settings, require
from synvis.models.feature_sets import FNE, FeatureSetName


@dataclass(frozen=True)
class DistanceSettings:
    """Compute and cluster the visual distance between all labels."""

    features: str = "synvis-output/features"
    """The output directory of `extract`, or any directory with the embedding's table."""
    output: str = "synvis-output/distances"
    """The directory for the tables. Running again resumes or updates it."""
    clusters: int | None = None
    """Cut the tree into this many clusters. Default: the cut with the best silhouette."""
    threshold: float | None = None
    """Cut the tree at this distance instead."""
    metric: Literal["jaccard", "cosine"] | None = None
    """For fne. Default: jaccard, the paper's. cosine compares mean standardised activations."""
    hypernyms: bool = False
    """Also represent every WordNet hypernym of the labels, by its descendants' images."""
    neighbors: int = 10
    """The number of nearest labels to list for each label."""
    pairs: bool = True
    """Write distances/, which has a row for every pair."""
    skip_unlabelled: bool = False
    """Skip images that have no label, instead of failing."""
    tile: int = 2048
    """The side length of one task's tile, in labels. It does not affect the results."""
    overwrite: bool = False
    """Replace results that were written with different settings."""
    embedding: FeatureSetName = FNE.name
    """fne is the paper's. The others use the cosine of centred means."""
    layers: tuple[str, ...] | None = None
    """Only these FNE layers, such as conv4_3, conv5 or fc. Default: all."""
    min_images: int = 1
    """Skip labels that have fewer images than this."""
    bootstrap: int = 0
    """The number of bootstrap resamples, for each neighbour's 95% interval and stability."""
    skip_large_pairs: bool = False
    """Skip distances/ if it exceeds the free disk space, instead of failing."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """For the distance matrix. auto uses the cluster's GPUs if the job is large enough."""

    def __post_init__(self) -> None:
        require(None in (self.clusters, self.threshold), "give --clusters or --threshold, not both")
        require(self.clusters is None or self.clusters >= 1, "--clusters must be at least 1")
        require(self.threshold is None or self.threshold >= 0, "--threshold must be 0 or more")
        require(1 <= self.neighbors <= 1000, "--neighbors must be from 1 to 1000")
        require(1 <= self.tile <= 8192, "--tile must be from 1 to 8192")
        require(self.min_images >= 1, "--min-images must be at least 1")
        require(self.layers is None or self.layers, "--layers needs at least one name")
        require(
            not self.bootstrap or 20 <= self.bootstrap <= 10_000,
            "--bootstrap must be from 20 to 10,000: a 95% interval needs at least 20 resamples",
        )
        is_dense = self.embedding != FNE.name
        require(not is_dense or self.metric != "jaccard", "--metric jaccard needs --embedding fne")
        reject_unused_settings(self, is_dense, f"on --embedding {self.embedding}", "layers")
        reject_unused_settings(self, not self.pairs, "with --no-pairs", "skip_large_pairs")
