"""Groups the rows that `extract` could not read by cause, with no local path in the result."""

from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets.containers.members import get_file_location
from synvis.results.image_locations import ImageLocations
from synvis.results.stored import StoredResults
from synvis.review.result_cache import cache_per_stored
from synvis.store import tables

_MAX_ROWS_PER_CAUSE = 200


class FailureCause(NamedTuple):
    name: str
    row_count: int
    rows: list[dict[str, Any]]  # `uri`, `label` and `error` of the first rows


def _replace_paths(row: dict[str, Any], locations: ImageLocations) -> dict[str, Any]:
    """Return `row` of the errors table with portable names in place of its stored locations."""

    def get_name(stored_uri: str) -> str:
        return locations.get_name(locations.relocate_uri(stored_uri))

    uri, error = str(row["uri"]), str(row["error"])
    for location in (uri, get_file_location(uri)):  # the archive, for a member
        error = error.replace(location, get_name(location))
    return row | {"uri": get_name(uri), "error": error}


@cache_per_stored
def list_failures(stored: StoredResults) -> list[FailureCause]:
    """Return the causes in the errors table of `stored`, most frequent first."""
    if not ((extraction := stored.extraction) and extraction.list_table_files("errors")):
        return []
    table = tables.read_table(extraction.get_path("errors"), ["uri", "label", "error"])
    errors = table["error"].cast(pa.string()).fill_null("unknown")
    names = pc.list_element(pc.split_pattern(errors, ":", max_splits=1), 0)
    causes = []
    for entry in names.value_counts().to_pylist():
        rows = table.filter(pc.equal(names, entry["values"]))[:_MAX_ROWS_PER_CAUSE].to_pylist()
        rows = [_replace_paths(row, extraction.image_locations) for row in rows]
        causes.append(FailureCause(entry["values"], entry["counts"], rows))
    return sorted(causes, key=lambda cause: -cause.row_count)
