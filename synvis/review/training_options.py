"""The options that select and label the rows of a training set, for every command and the API."""

from dataclasses import dataclass

from tyro.conf import DisallowNone

from synvis.cleaning.issue_names import ISSUE_NAMES
from synvis.errors import require

_DEFAULT_DROP_ISSUES = ("blank", "placeholder")
_NO_ISSUES = ("none",)


@dataclass(frozen=True, kw_only=True)
class TrainingSetOptions:
    """The options of `build_training_set`. The defaults are those of `export`."""

    min_score: float | None = None
    """The minimum score of an exported row. Default: keep all rows not flagged as noise."""
    dedupe: bool = False
    """Keep one image of each group of duplicates. Protected splits keep all their images."""
    min_visualness: float | None = None
    """Leave out the rows of tags whose visualness is below this. A tag without one is kept."""
    roll_up: int | None = None
    """Give a synset with fewer images than this its parent's label, repeatedly, in every split."""
    clean_splits: DisallowNone[tuple[str, ...] | None] = None
    """The splits that predictions may change. The others are protected, and copies of their images
    are left out. Default: all but validation and test."""
    drop_issues: DisallowNone[tuple[str, ...] | None] = None
    """Leave out the images with one of these issues: blank, placeholder, blurry, dark, overexposed,
    low_resolution, extreme_aspect_ratio; or none. Default: blank placeholder."""
    add_suggestions: float | None = None
    """Add the tags in label_suggestions with at least this probability, except in protected splits.
    Default: add none."""

    def __post_init__(self) -> None:
        for name in ("min_score", "min_visualness", "add_suggestions"):
            flag = name.replace("_", "-")
            require(0 <= (getattr(self, name) or 0) <= 1, f"--{flag} must be from 0 to 1")
        require(self.roll_up is None or self.roll_up >= 1, "--roll-up must be at least 1")
        for issue in self.dropped_issues:
            require(
                issue in ISSUE_NAMES,
                f"--drop-issues: no issue {issue!r}; give any of {', '.join(ISSUE_NAMES)}, "
                "or only `none`",
            )

    @property
    def dropped_issues(self) -> tuple[str, ...]:
        """The issue names that `drop_issues` selects."""
        issues = _DEFAULT_DROP_ISSUES if self.drop_issues is None else tuple(self.drop_issues)
        return () if issues == _NO_ISSUES else issues
