"""The settings of `extract`."""

from dataclasses import dataclass
from typing import Literal

from synvis.errors import reject_unused_settings, require
from synvis.jobs.extract.embedding_settings import EmbeddingSettings
from synvis.models.feature_sets import (
    CLIP,
    FEATURE_SETS,
    FNE,
    NETWORK_NAMES,
    RESNET,
    FeatureSet,
    NetworkName,
)


@dataclass(frozen=True)
class ExtractSettings(EmbeddingSettings):
    """Turn images into ResNet and Full-Network Embedding features in Parquet."""

    output: str = "synvis-output/features"
    """The directory for the tables. Running again resumes or updates it."""
    features: tuple[NetworkName, ...] = (RESNET.name, FNE.name)
    """The tables to write. clip compares tags with images directly, and downloads 1.5 GB."""
    backbone: str = RESNET.model
    """The timm model whose pooled output goes into resnet/."""
    weights: str | None = None
    """A safetensors file to use instead of the backbone's published weights."""
    clip_model: str = CLIP.model
    """The image-text model for clip/: a name on the Hugging Face hub, or a directory."""
    fne_weights: str | None = None
    """A safetensors file to use instead of VGG16's ImageNet weights."""
    fne_statistics: str | None = None
    """A previous output directory, whose mean and standard deviation standardise the FNE."""
    fne_high: float = 0.15
    """A standardised activation above this becomes +1."""
    fne_low: float = -0.25
    """A standardised activation below this becomes -1."""
    keep_activations: bool = False
    """Also write activations/, VGG16's continuous values."""
    duplicates: bool = True
    """Write duplicates/: exact, resized, recompressed and lightly cropped copies."""
    solution: str | None = None
    """ImageNet's LOC_val_solution.csv, if it is not in or above the input."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto uses GPUs if the cluster has them or can add them."""
    engine: Literal["auto", "kernels", "openvino", "torch"] = "auto"
    """torch is plain float32; kernels and openvino run on CPUs. auto selects the fastest."""
    decoder: Literal["auto", "cpu", "gpu"] = "auto"
    """Where JPEGs are decoded. auto gives a GPU a part of them if it measures a gain."""
    gpu_decode: bool = False
    """Like --decoder gpu. An output that was made with it needs it to resume."""
    max_failed: float = 0.5
    """If a larger fraction of the rows fails, keep the results but exit with an error."""
    overwrite: bool = False
    """Replace an output that has other settings, or allow dropping over half of its rows."""

    def get_feature_sets(self) -> list[FeatureSet]:
        """Return the feature sets that `features` names, in registry order."""
        return [entry for name, entry in FEATURE_SETS.items() if name in self.features]

    def get_decoder(self) -> str:
        """Return the effective `decoder`. The reference engine gets Pillow's pixels by default."""
        if self.gpu_decode:
            return "gpu"
        return "cpu" if (self.decoder, self.engine) == ("auto", "torch") else self.decoder

    def reject_network_settings(self) -> None:
        """Raise if a setting of the networks is given, for a run on the user's own vectors."""
        names = [name for entry in FEATURE_SETS.values() for name in entry.get_setting_names()]
        names += "features", "engine", "decoder", "gpu_decode"
        reject_unused_settings(self, True, "with --embeddings", *names)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embeddings:
            self.reject_network_settings()
        for name, feature_set in FEATURE_SETS.items():
            reason = f"without {name} among --features"
            reject_unused_settings(
                self, name not in self.features, reason, *feature_set.get_setting_names()
            )
        if self.engine in ("kernels", "openvino"):
            require(self.device != "gpu", f"--engine {self.engine} does not run on GPUs")
            reject_unused_settings(self, True, f"with --engine {self.engine}", "gpu_decode")
        reject_unused_settings(self, self.device == "cpu", "with --device cpu", "gpu_decode")
        reject_unused_settings(self, self.decoder == "cpu", "with --decoder cpu", "gpu_decode")
        require(
            self.decoder != "gpu" or (self.device != "cpu" and self.engine in ("auto", "torch")),
            "--decoder gpu needs a GPU, which --device or --engine excludes",
        )
        require(0 <= self.max_failed <= 1, "--max-failed must be a fraction from 0 to 1")
        require(self.features, f"--features needs one or more of {', '.join(NETWORK_NAMES)}")
        require(self.output, "--output cannot be empty")
        require(self.fne_low <= self.fne_high, "--fne-low must be a number not above --fne-high")
