"""The registry of feature sets. Settings modules import it, so it imports nothing heavy."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from synvis.models.names import CLIP_MODEL


@dataclass(frozen=True)
class FeatureSet:
    """How `extract` computes one table of image embeddings.

    `loader` and `postprocessor` are "module:function" references, imported on first use.
    """

    name: str  # of the table, and the value of --features and --embedding
    # (model, weights, sources) -> Backbone, whose `view`, `mean` and `std` are the preprocessing
    loader: str  # empty if no network computes the table
    model: str = ""  # the default model name
    library: Literal["timm", "transformers", "torch"] = "torch"  # decides how `model` is resolved
    model_setting: str | None = None  # the setting that overrides `model`
    weights_setting: str | None = None  # the setting that names a weights file
    other_settings: tuple[str, ...] = ()  # also refused unless this feature set is selected
    stored_type: Literal["float32", "float16"] = "float32"  # of the raw outputs in the journal
    postprocessor: str | None = (
        None  # (raw outputs, **parameters) -> the table's float32 or ternary values
    )
    default_metric: Literal["cosine", "jaccard"] = "cosine"
    # For --dry-run. The times derive from the steady rates in docs/benchmarks.md.
    core_seconds_per_image: float = 0
    journal_bytes_per_image: int = 0
    table_bytes_per_row: int = 0

    def get_setting_names(self) -> list[str]:
        return list(filter(None, (self.model_setting, self.weights_setting, *self.other_settings)))

    def postprocess_outputs(self, outputs: Any, **parameters: Any) -> Any:
        if self.postprocessor is None:
            return outputs
        return pkgutil.resolve_name(self.postprocessor)(outputs, **parameters)


RESNET = FeatureSet(
    "resnet",
    "synvis.models.weights.timm_weights:load_pooled",
    "resnet50.a1_in1k",
    "timm",
    model_setting="backbone",
    weights_setting="weights",
    core_seconds_per_image=0.052,
    journal_bytes_per_image=4_000,
    table_bytes_per_row=4_000,
)
FNE = FeatureSet(
    "fne",
    "synvis.models.weights.timm_weights:load_full_network",
    "vgg16.tv_in1k",
    "timm",
    weights_setting="fne_weights",
    other_settings=("keep_activations", "fne_statistics", "fne_high", "fne_low"),
    stored_type="float16",  # halves the journal, and changes under 0.1% of the table's values
    postprocessor="synvis.features.fne:compute_embedding",
    default_metric="jaccard",
    core_seconds_per_image=0.103,
    journal_bytes_per_image=14_000,
    table_bytes_per_row=2_500,
)
CLIP = FeatureSet(
    "clip",
    "synvis.models.weights.clip_weights:load_image_tower",
    CLIP_MODEL,
    "transformers",
    model_setting="clip_model",
    core_seconds_per_image=0.28,
    journal_bytes_per_image=3_000,
    table_bytes_per_row=3_000,
)

IMPORTED = FeatureSet("imported", "")  # the vectors of --embeddings

# Append new entries: the first selected one supplies the features for duplicate detection.
_REGISTRY = [
    RESNET,
    FNE,
    CLIP,
    IMPORTED,
]
FEATURE_SETS = {feature_set.name: feature_set for feature_set in _REGISTRY}
NETWORK_NAMES = tuple(feature_set.name for feature_set in _REGISTRY if feature_set.loader)

if TYPE_CHECKING:
    FeatureSetName = str
    NetworkName = str
else:
    FeatureSetName, NetworkName = Literal[*FEATURE_SETS], Literal[*NETWORK_NAMES]
