"""The settings of `doctor`."""

from dataclasses import dataclass
from typing import Literal

from synvis.errors import reject_unused_settings, require
from synvis.jobs.extract.settings import ExtractSettings
from synvis.models.feature_sets import NetworkName

_NETWORK_SETTING_NAMES = "features", "backbone", "weights", "fne_weights", "clip_model"


@dataclass(frozen=True)
class DoctorSettings:
    """Check that each node type can run the jobs, and print a remedy for each failure."""

    input: str | None = None
    """An input for extract. It is listed, and each node type reads a few of its images."""
    output: str | None = None
    """An output directory in which to test writing and locking. Its files are not modified."""
    features: tuple[NetworkName, ...] = ExtractSettings.features
    """The feature sets whose networks are checked."""
    backbone: str = ExtractSettings.backbone
    """As in extract."""
    weights: str | None = None
    """As in extract."""
    fne_weights: str | None = None
    """As in extract."""
    clip_model: str = ExtractSettings.clip_model
    """As in extract."""
    uri_column: str | None = None
    """As in extract."""
    label_column: str | None = None
    """As in extract."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """cpu starts no GPU node and checks no GPU; gpu fails if there is none."""
    wait_minutes: float = 15
    """The timeout for starting nodes, and then for each check."""

    def to_extract_settings(self) -> ExtractSettings:
        """Return the `extract` settings that select the same networks."""
        return ExtractSettings(**{name: getattr(self, name) for name in _NETWORK_SETTING_NAMES})

    def __post_init__(self) -> None:
        require("" not in (self.input, self.output), "--input and --output cannot be empty")
        reject_unused_settings(
            self, self.input is None, "without --input", "uri_column", "label_column"
        )
        require(self.wait_minutes > 0, "--wait-minutes must be positive")
        self.to_extract_settings()
