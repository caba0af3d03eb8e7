"""The feature table of a user's own vectors, which are stored with their given offset and scale."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from synvis.store import storage, tables

IMPORTED_TABLE = "imported"
# Narrower vectors, such as UMAP coordinates, are positions and not directions.
MIN_DIRECTION_WIDTH = 8


def find_primary_table(location: str) -> str:
    """Return the name of the main feature table in `location`, an output of extract or a table."""
    is_imported = tables.list_table_files(storage.join(location, IMPORTED_TABLE)) or (
        storage.get_basename(location) == IMPORTED_TABLE
        and not storage.exists(storage.join(location, "resnet"))
    )
    return IMPORTED_TABLE if is_imported else "resnet"


@dataclass(frozen=True)
class Standardization:
    """Removes the offset and scale of imported vectors. The default changes nothing."""

    mean: np.ndarray | None = None
    scale: float = 1  # the root mean square distance from `mean`

    @classmethod
    def from_run(cls, run: dict[str, Any]) -> Self:
        """Return the standardization in `run`, the run.json of an extraction."""
        record = run.get("standardization")
        return cls(np.array(record["mean"], np.float32), record["scale"]) if record else cls()

    def to_record(self) -> dict[str, Any]:
        return {"mean": np.asarray(self.mean).tolist(), "scale": self.scale}

    def standardize_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Center and scale `vectors` [rows, dim]."""
        return vectors if self.mean is None else (vectors - self.mean) / self.scale

    def compute_directions(self, vectors: np.ndarray) -> np.ndarray:
        """Standardize `vectors` [rows, dim] for a method that normalizes each row.

        Narrow vectors get a constant column, so that normalization does not discard their length.
        """
        vectors = self.standardize_vectors(vectors)
        if self.mean is None or len(self.mean) >= MIN_DIRECTION_WIDTH:
            return vectors
        return np.pad(vectors, ((0, 0), (0, 1)), constant_values=1)
