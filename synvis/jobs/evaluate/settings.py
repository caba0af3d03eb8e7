"""The settings of `evaluate`."""

from dataclasses import dataclass

from synvis.errors import require
from synvis.review.training_options import TrainingSetOptions


@dataclass(frozen=True)
class EvaluateSettings(TrainingSetOptions):
    """Measure whether cleaning helped: compare probes trained on raw and on exported rows."""

    results: str = "synvis-output"
    """The output directory of `run` or `induce`."""
    trusted_labels: str | None = None
    """A table of verified labels, with a uri or path column and a label column. Its images are
    held out. Default: hold out the validation and test splits, or else a fifth of the images."""
    output: str | None = None
    """The directory for the tables. Default: evaluation/ beside the output of `induce`."""
    overwrite: bool = False
    """Replace results that were written with different settings."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.output != "", "--output cannot be empty")
        require(self.trusted_labels != "", "--trusted-labels cannot be empty")
