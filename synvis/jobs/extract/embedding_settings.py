"""The settings for a user's own vectors, which `extract` and `run` share."""

import os
from dataclasses import dataclass

from synvis.errors import reject_unused_settings, require
from synvis.jobs.extract.input_settings import InputSettings


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(InputSettings):
    embeddings: tuple[str, ...] = ()
    """Your own vectors, instead of the networks: Parquet, or a .npy in the order of the --input
    manifest. Give one for all inputs, or one for each. Without --input, it has the labels too."""
    vector_column: str | None = None
    """The column of vectors in --embeddings, or the prefix of numbered columns, if not detected."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.embeddings or ()
        locations = tuple(
            map(os.fspath, [given] if isinstance(given, str | os.PathLike) else given)
        )
        require(all(locations), "--embeddings cannot be empty")
        object.__setattr__(self, "embeddings", locations)
        input_count = len(self.list_inputs())
        require(
            len(locations) <= 1 or input_count in (0, len(locations)),
            f"--embeddings has {len(locations)} values, but --input has {input_count}; "
            "give one for each input",
        )
        is_unused = not (locations or self.append)
        reject_unused_settings(self, is_unused, "without --embeddings", "vector_column")

    def list_source_arguments(self) -> list[str]:
        """Return the `input` arguments, or else `embeddings`, which then describe themselves."""
        return self.list_inputs() or list(self.embeddings)
