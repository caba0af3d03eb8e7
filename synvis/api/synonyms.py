"""Groups a list of tags into synsets, without an output directory."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pyarrow as pa

from synvis.api.arguments import Location, convert_to_list
from synvis.errors import require

if TYPE_CHECKING:
    from synvis.jobs.induce.induction import InductionResult
    from synvis.models.serialization import Model


class SynonymModel:
    """Groups tags into synsets as `induce` does. Create one with `load_model`."""

    def __init__(self, model: Model | None) -> None:
        self._model = model  # None for the bundled classifier, whose encoder depends on the tags

    def review(
        self, tags: Iterable[str], features: Location | None = None, threshold: float | None = None
    ) -> pa.Table:
        """Return the synsets table of `tags`: tag, synset, name, confidence, nearest and reason.

        `features` is an output directory of `extract` with the tags' images. A higher `threshold`,
        from 0 to 1, gives larger synsets.
        """
        return self._induce_synsets(tags, features, threshold).synsets

    def suggestions(self, tags: Iterable[str], features: Location | None = None) -> pa.Table:
        """Return the table of likely synonyms among `tags` that `group` does not merge."""
        return self._induce_synsets(tags, features, None).suggestions

    def _induce_synsets(
        self, tags: Iterable[str], features: Location | None, threshold: float | None
    ) -> InductionResult:
        from synvis.datasets.tag_images import TagImages
        from synvis.jobs.induce.induction import induce_synsets
        from synvis.jobs.induce.settings import GroupingSettings
        from synvis.models.serialization import create_untrained_model
        from synvis.tag_files.synset_files import validate_tag_lengths

        tag_list = convert_to_list(tags, "tags")
        is_valid = tag_list and all(isinstance(tag, str) and tag.strip() for tag in tag_list)
        require(is_valid, "`tags` must contain at least one tag, and only text that is not empty")
        validate_tag_lengths(tag_list, "the list")
        images = TagImages(os.fspath(features)) if features else None
        return induce_synsets(
            dict.fromkeys(tag_list, 0),
            self._model or create_untrained_model(tag_list),
            images,
            GroupingSettings(threshold=threshold, device="cpu"),
        )

    def group(
        self, tags: Iterable[str], features: Location | None = None, threshold: float | None = None
    ) -> list[list[str]]:
        """Partition `tags` into synsets, largest first. Each synset starts with its name."""
        synsets: dict[int, list[str]] = {}
        for row in self.review(tags, features, threshold).to_pylist():
            members = synsets.setdefault(row["synset"], [])
            members.insert(0 if row["tag"] == row["name"] else len(members), row["tag"])
        return sorted(synsets.values(), key=len, reverse=True)


def load_model(folder: Location | None = None) -> SynonymModel:
    """Load the model that `train` wrote to `folder`; by default, the bundled pair classifier."""
    from synvis.models import serialization

    return SynonymModel(None if folder is None else serialization.load_model(os.fspath(folder)))
