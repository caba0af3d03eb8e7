"""The settings of `lookup`."""

from dataclasses import dataclass
from typing import Literal

from tyro.conf import Positional

from synvis.errors import reject_unused_settings, require

Question = Literal[
    "distance", "explain", "neighbors", "image", "synonyms", "suggestions", "parents", "children",
    "search", "similar",
]  # fmt: skip


@dataclass(frozen=True)
class LookupSettings:
    """Query finished results for a label, a tag, a description or a new image."""

    question: Positional[Question]
    """distance LABEL LABEL, explain LABEL LABEL, neighbors LABEL, synonyms TAG, suggestions TAG,
    parents TAG, children TAG; image FILE for its nearest labels; search TEXT or similar FILE for
    images. After --embeddings, FILE is the uri or id of a row."""
    terms: Positional[tuple[str, ...]]
    """The arguments of the query."""
    results: str = "synvis-output"
    """The output directory of `run`, or of one job."""
    count: int = 10
    """The number of labels, suggestions, children or images to list."""

    def __post_init__(self) -> None:
        ignores_count = self.question in ("distance", "synonyms", "parents")
        reject_unused_settings(self, ignores_count, f"on lookup {self.question}", "count")
        expected_count = 2 if self.question in ("distance", "explain") else 1
        require(
            len(self.terms) == expected_count,
            f"lookup {self.question} takes "
            f"{'two labels' if expected_count == 2 else 'one argument'}; "
            "quote any argument that contains spaces",
        )
        require(self.count >= 1, "--count must be at least 1")
