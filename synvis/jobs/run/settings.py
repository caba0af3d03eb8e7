"""The settings of `run`."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from tyro.conf import arg

from synvis.errors import reject_unused_settings, require
from synvis.jobs.extract.embedding_settings import EmbeddingSettings
from synvis.models.feature_sets import CLIP, RESNET, NetworkName


@dataclass(frozen=True)
class RunSettings(EmbeddingSettings):
    """Run every applicable job, from images to a report. Completed steps are skipped."""

    ALIASES: ClassVar = {"synsets": "gold"}

    output: str = "synvis-output"
    """The directory for report.html and each job's output."""
    gold: Annotated[str | None, arg(aliases=["--synsets"])] = None
    """Known synonym sets to train on. Default: group with the bundled pair classifier."""
    existing: str | None = None
    """Previous synsets, from `run` or `export csv`, whose members, ids and names are kept."""
    tag_column: str | None = None
    """Another column, to group into synsets instead of the labels. --hashtags then reads it."""
    features: tuple[NetworkName, ...] | None = None
    """The feature sets. Default: all three, or those already in --output. clip detects more
    noise, downloads 1.5 GB and doubles the time."""
    backbone: str = RESNET.model
    """The timm model whose pooled output goes into resnet/."""
    weights: str | None = None
    """A safetensors file to use instead of the backbone's published weights."""
    fne_weights: str | None = None
    """A safetensors file to use instead of VGG16's ImageNet weights."""
    clip_model: str = CLIP.model
    """The image-text model for clip/: a name on the Hugging Face hub, or a directory."""
    encoder: str | None = None
    """One sentence encoder, by hub name or directory, instead of the default ones."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """auto uses GPUs if the cluster has them or can add them."""
    max_failed: float = 0.5
    """If a larger fraction of the rows fails, keep the results but exit with an error."""
    overwrite: bool = False
    """Replace results in the output directory that came from other settings or inputs."""
    embedding: NetworkName | None = None
    """The feature set for the visual distance. Default: fne, as in the paper, if it is among
    --features. clip agrees best with human judgments."""
    min_images: int = 1
    """Exclude labels with fewer images than this from the visual distance."""

    def reject_network_settings(self) -> None:
        """Raise if a setting of the networks is given, for a run on the user's own vectors."""
        names = "features", "backbone", "weights", "fne_weights", "clip_model", "embedding"
        reject_unused_settings(self, True, "with --embeddings", *names)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.min_images >= 1, "--min-images must be at least 1")
        require(self.output, "--output cannot be empty")
        if self.embeddings:
            self.reject_network_settings()
        if self.features is not None:
            require(RESNET.name in self.features, "run needs resnet among --features")
            require(
                self.embedding in (None, *self.features),
                f"--embedding {self.embedding} needs {self.embedding} among --features",
            )
