"""The query API for finished results. Importing it loads neither Ray nor torch."""

import bisect
import functools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple

import numpy as np
import pyarrow as pa

from synvis.errors import SynvisError, require
from synvis.lookup.image_search import (
    Match,
    embed_image,
    find_nearest_images,
    get_extraction_network,
)
from synvis.lookup.label_search import UnknownLabelError, resolve_label
from synvis.models.feature_sets import CLIP, FNE, RESNET
from synvis.results.labels import read_imagenet_words, read_synset_names
from synvis.results.outputs import JobOutput, Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import read_output_decisions
from synvis.review.queues import find_suggested_merges
from synvis.review.training_options import TrainingSetOptions
from synvis.review.training_set import TrainingSet, build_training_set
from synvis.store import storage

if TYPE_CHECKING:
    from synvis.lookup.explanation import Explanation
    from synvis.models.local_inference import ImageInput
    from synvis.results.stored_distances import StoredDistances


_MAX_MATRIX_LABELS = 50_000


class Interval(NamedTuple):
    low: float
    high: float
    stability: float  # the fraction of bootstrap resamples in which the label is a neighbor


# Neighbor and Synonym unpack as pairs, so their other values are attributes, not tuple fields.
class Neighbor(NamedTuple("Neighbor", [("label", str), ("distance", float)])):
    interval: Interval | None = None  # from `distance --bootstrap`


class Synonym(NamedTuple("Synonym", [("tag", str), ("confidence", float | None)])):
    reason: str | None = None
    nearest: str | None = None  # the synset member that `reason` refers to


class Suggestion(NamedTuple):
    tag: str
    probability: float
    reason: str | None


class RelatedSynset(NamedTuple):
    name: str
    probability: float  # of the one relation that leads to this synset
    reason: str | None


class Matrix(NamedTuple):
    labels: list[str]
    distances: np.ndarray  # float32 [labels, labels]


def _parse_neighbor_row(row: dict[str, Any]) -> Neighbor:
    neighbor = Neighbor(row["neighbor"], row["distance"])
    if all(row.get(name) is not None for name in Interval._fields):
        neighbor.interval = Interval(*map(row.__getitem__, Interval._fields))
    return neighbor


def compute_fne_z_scores(
    images: list[ImageInput], extraction: JobOutput, device: str
) -> np.ndarray:
    """Return the activations of `images`, standardised with the statistics of `extraction`."""
    from synvis.models.local_inference import compute_network_outputs
    from synvis.models.networks import resolve_network
    from synvis.store.statistics_table import read_statistics

    network = resolve_network(FNE.name, FNE.model, extraction.locate_setting("fne_weights"))
    statistics = read_statistics(extraction.directory, network.sha256)
    activations = compute_network_outputs(images, network, device, extraction.value_ranges)
    return statistics.compute_z_scores(activations)


def discretise_fne_scores(scores: np.ndarray, extraction: JobOutput) -> np.ndarray:
    """Discretise the z-scores `scores` to -1, 0 or 1 with the thresholds of `extraction`."""
    from synvis.features.fne import discretise_z_scores

    return discretise_z_scores(
        scores, extraction.get_setting("fne_low"), extraction.get_setting("fne_high")
    )


def reload_if_changed[Owner: Results, **Arguments, Result](
    method: Callable[Concatenate[Owner, Arguments], Result],
) -> Callable[Concatenate[Owner, Arguments], Result]:
    """Reopen the outputs if a job has replaced any, so that cached and new tables never mix."""

    @functools.wraps(method)
    def call_method(self: Owner, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if self._outputs.has_changed():
            self._open_outputs()
        return method(self, *args, **kwargs)

    return call_method


class Results:
    """Queries the output directory of `synvis run` or of one job, or several such directories.

    Labels and tags may be given in any letter case and spacing. An unknown one raises SynvisError,
    which lists similar spellings.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *other_directories: str | os.PathLike[str]
    ) -> None:
        self._directories = [
            storage.locate_input(os.fspath(path)) for path in (folder, *other_directories)
        ]
        self._open_outputs()

    def _open_outputs(self) -> None:
        self._outputs = Outputs(*self._directories)
        self._cached_results: CorrectedResults | None = None
        for name in ("_distances", "_synset_names"):
            vars(self).pop(name, None)

    @property
    @reload_if_changed
    def tables(self) -> list[str]:
        """The names that `table` takes, as `job/table`."""
        names = {
            f"{output.job}/{path.partition('/')[0]}"
            for output in self._outputs.list_outputs()
            for path in output.run.get("files", ())
            if path.endswith(".parquet")
        }
        return sorted(names)

    @reload_if_changed
    def table(self, name: str) -> pa.Table:
        """Read the table `name`, given as `table` or `job/table`.

        Without `job/`, `clusters` is `distance`'s and `synsets` is `induce`'s. decisions.csv is
        applied to `induce`'s synsets. Other tables are returned as written.
        """
        job, _, table_name = name.rpartition("/")
        is_induced = name in ("synsets", "induce/synsets") and self._outputs.find_output("induce")
        if is_induced and self._load_corrected_results().raw_decisions:
            return self._load_corrected_results().sorted_synsets
        if job:
            return self._read_table(self._outputs.get_output(job), table_name)
        outputs = [
            output for output in self._outputs.list_outputs() if output.list_table_files(table_name)
        ]
        outputs = [output for output in outputs if output.run.get("job") != "compare"] or outputs
        require(outputs, f"there is no table {name!r}; there are {', '.join(self.tables)}")
        require(len(outputs) == 1, f"{' and '.join(o.directory for o in outputs)} each have {name}")
        return self._read_table(outputs[0], table_name)

    def _read_table(self, output: JobOutput, name: str) -> pa.Table:
        self._outputs.require_current(output)
        if "decisions_fingerprint" in output.run and self._outputs.find_output("induce"):
            decisions = self._load_corrected_results().raw_decisions
            output.require_decisions(decisions.fingerprint, decisions.location)
        table = output.read_table(name)
        is_induced = output.job == "induce" and "uri" in table.column_names
        extraction = is_induced and self._outputs.find_tag_extraction_unverified()
        return extraction.image_locations.relocate_table(table) if extraction else table

    @functools.cached_property
    def _distances(self) -> StoredDistances:
        from synvis.results.stored_distances import open_distances

        return open_distances(self._outputs.get_output("distance").directory)

    @functools.cached_property
    def _synset_names(self) -> dict[str, str]:
        return read_synset_names(self._outputs)

    @property
    @reload_if_changed
    def synset_names(self) -> dict[str, str]:
        """The WordNet synset of each label that has one, after `compare` or `--hypernyms`."""
        return self._synset_names

    def _get_display_names(self, labels: list[str]) -> dict[str, str]:
        names = read_imagenet_words(labels) | self.synset_names
        return {label: names[label] for label in labels if label in names}

    def _resolve_label(self, text: str) -> str:
        labels = self._distances.labels
        return resolve_label(text, labels, "label", lambda: self._get_display_names(labels))

    @reload_if_changed
    def distance(self, a: str, b: str) -> float:
        """Return the visual distance between labels `a` and `b`."""
        labels = sorted({self._resolve_label(a), self._resolve_label(b)})
        return float(self._distances.compute_matrix(labels)[0, -1])

    def _rank_neighbors(self, distances: np.ndarray, count: int) -> list[Neighbor]:
        require(count >= 1, "count must be at least 1")
        nearest = np.argsort(distances, kind="stable")[:count]
        return [Neighbor(self._distances.labels[n], float(distances[n])) for n in nearest]

    @reload_if_changed
    def neighbors(self, label: str, count: int = 10) -> list[Neighbor]:
        """Return the `count` labels nearest to `label` by visual distance, nearest first."""
        label, output = self._resolve_label(label), self._outputs.get_output("distance")
        labels = self._distances.labels
        if 1 <= min(count, len(labels) - 1) <= (output.get_setting("neighbors") or 0):
            start, stored_count = (
                labels.index(label),
                min(output.get_setting("neighbors"), len(labels) - 1),
            )
            rows = (
                output.read_table("neighbors")
                .slice(start * stored_count, min(count, stored_count))
                .to_pylist()
            )
            return list(map(_parse_neighbor_row, rows))
        row = self._distances.metric.compute_block(
            np.array([labels.index(label)]), np.arange(len(labels))
        )
        row[0, labels.index(label)] = np.inf
        ranked = self._rank_neighbors(row[0], min(count, len(labels) - 1))
        if output.get_setting("bootstrap"):  # only the stored neighbours have intervals
            ranked[: output.get_setting("neighbors")] = self.neighbors(
                label, output.get_setting("neighbors")
            )
        return ranked

    def _get_distance_extraction(self) -> JobOutput:
        output, extraction = self._outputs.get_output("distance"), self._outputs.find_extraction()
        if extraction is None:
            raise SynvisError(
                f"the features that {output.directory} was computed from no longer exist"
            )
        return extraction

    @reload_if_changed
    def nearest_labels(self, image: ImageInput, count: int = 10) -> list[Neighbor]:
        """Return the `count` labels nearest to a new `image`, in the metric of `distance`."""
        output, extraction = self._outputs.get_output("distance"), self._get_distance_extraction()
        if (embedding := output.get_setting("embedding") or FNE.name) != FNE.name:
            vectors = embed_image(image, extraction, embedding)
        else:
            vectors = compute_fne_z_scores([image], extraction, "cpu")
            if output.get_setting("metric") != "cosine":
                vectors = discretise_fne_scores(vectors, extraction)
        return self._rank_neighbors(self._distances.compute_query_distances(vectors)[0], count)

    @reload_if_changed
    def matrix(self, labels: Iterable[str] | None = None) -> Matrix:
        """Return the square distance matrix of `labels` in the given order (default: all)."""
        require(not isinstance(labels, str), "`labels` must be a list, not a string")
        label_set = set(all_labels := self._distances.labels)
        selected = (
            all_labels
            if labels is None
            else [n if n in label_set else self._resolve_label(n) for n in labels]
        )
        require(
            0 < len(selected) <= _MAX_MATRIX_LABELS,
            f"a matrix must have 1 to {_MAX_MATRIX_LABELS:,} labels, not {len(selected):,}",
        )
        distances = self._distances.compute_matrix(unique_labels := sorted(set(selected)))
        if selected != unique_labels:
            indices = [bisect.bisect_left(unique_labels, label) for label in selected]
            distances = distances[np.ix_(indices, indices)]
        return Matrix(list(selected), distances)

    @reload_if_changed
    def explain(self, a: str, b: str, count: int = 10) -> Explanation:
        """Return the distance of `a` and `b` per FNE layer, and `count` closest image pairs."""
        from synvis.lookup.explanation import (
            Explanation,
            compute_layer_distances,
            find_closest_image_pairs,
        )

        require(count >= 1, "count must be at least 1")
        a, b, output = (
            self._resolve_label(a),
            self._resolve_label(b),
            self._outputs.get_output("distance"),
        )
        require(output.run, f"{output.directory} contains only distances, without their features")
        images = find_closest_image_pairs(output, self._get_distance_extraction(), a, b, count)
        return Explanation(self.distance(a, b), compute_layer_distances(output, a, b), images)

    def _load_corrected_results(self) -> CorrectedResults:
        """Reread decisions.csv on every query, since a review may be in progress."""
        decisions = read_output_decisions(self._outputs)
        if self._cached_results is None:
            self._cached_results = CorrectedResults(StoredResults(self._outputs), decisions)
        elif self._cached_results.raw_decisions.lines != decisions.lines:
            self._cached_results = self._cached_results.replace_decisions(decisions)
        return self._cached_results

    @reload_if_changed
    def training_set(self, **options: Any) -> TrainingSet:
        """Return the rows that `export` keeps and drops. `options` are those of `export`."""
        stored = StoredResults(self._outputs, use_tag_extraction=True)
        return build_training_set(CorrectedResults(stored), TrainingSetOptions(**options))

    def _resolve_tag(self, text: str) -> tuple[CorrectedResults, str]:
        induce_output, results = self._outputs.get_output("induce"), self._load_corrected_results()
        require(results.tags, f"{induce_output.directory} has no synsets table")
        if text not in results.index_by_tag:
            text = resolve_label(
                text,
                results.tags,
                "tag",
                lambda: self._get_display_names(results.tags) | results.renames,
            )
        return results, text

    def _place_unknown_tag(self, tag: str, error: UnknownLabelError) -> tuple[list, list]:
        """Return the result of `place_tag`, or raise `error` if no tag is similar to `tag`."""
        from synvis.lookup.tag_placement import place_tag

        if not any(placement := place_tag(tag, self._load_corrected_results())):
            raise error
        return placement

    @reload_if_changed
    def synonyms(self, tag: str) -> list[Synonym]:
        """Return the other tags in the synset of `tag`, by descending confidence.

        For a tag that the results lack, that is the synset that it would join.
        """
        try:
            results, tag = self._resolve_tag(tag)
            rows = [
                (row["tag"], row["confidence"], row["reason"], row["nearest"])
                for row in results.get_synset_members(tag)
                if row["tag"] != tag
            ]
        except UnknownLabelError as error:
            rows = [(*member, tag) for member in self._place_unknown_tag(tag, error)[0]]
        synonyms = []
        for other, confidence, reason, nearest in rows:
            synonyms.append(synonym := Synonym(other, confidence))
            synonym.reason, synonym.nearest = reason, nearest
        return sorted(synonyms, key=lambda synonym: -(synonym.confidence or 0))

    @reload_if_changed
    def suggestions(self, tag: str) -> list[Suggestion]:
        """Return unmerged candidates for the synset of `tag`, by descending probability."""
        try:
            rows = find_suggested_merges(*self._resolve_tag(tag)).to_pylist()
        except UnknownLabelError as error:
            return [Suggestion(*row) for row in self._place_unknown_tag(tag, error)[1]]
        return [Suggestion(row["other"], row["probability"], row["reason"]) for row in rows]

    @reload_if_changed
    def parents(self, tag: str) -> list[RelatedSynset]:
        """Return the ancestors of the synset of `tag`, nearest first."""
        results, tag = self._resolve_tag(tag)
        results.stored.require_induce_table("relations")
        return [
            RelatedSynset(results.get_synset_name(parent), probability, reason)
            for _, parent, probability, reason in results.hierarchy.get_ancestor_relations(tag)
        ]

    @reload_if_changed
    def children(self, tag: str) -> list[RelatedSynset]:
        """Return the direct children of the synset of `tag`, by descending probability."""
        results, tag = self._resolve_tag(tag)
        results.stored.require_induce_table("relations")
        return [
            RelatedSynset(results.get_synset_name(child), probability, reason)
            for child, _, probability, reason in results.hierarchy.get_child_relations(tag)
        ]

    @reload_if_changed
    def changes(self) -> pa.Table:
        """Return the tags that `induce`'s last run added, merged, split, renamed or removed."""
        stored = self._load_corrected_results().stored
        stored.require_induce_table("changes")
        return stored.changes

    def _get_search_extraction(self, count: int) -> JobOutput:
        require(count >= 1, "count must be at least 1")
        return self._outputs.find_extraction() or self._outputs.get_output("extract")

    @reload_if_changed
    def search(self, text: str, count: int = 10) -> list[Match]:
        """Return the `count` images most similar to `text`. Requires the clip features."""
        from synvis.models.clip_text import embed_texts

        require(text.strip(), "the text to search for is empty")
        extraction = self._get_search_extraction(count)
        query = embed_texts([text], get_extraction_network(extraction, CLIP.name))
        return find_nearest_images(
            self._load_corrected_results(), extraction, CLIP.name, query, count
        )

    @reload_if_changed
    def similar(self, image: ImageInput, count: int = 10) -> list[Match]:
        """Return the `count` images most similar to `image`, by clip features or else ResNet's."""
        extraction = self._get_search_extraction(count)
        table = CLIP.name if extraction.list_table_files(CLIP.name) else RESNET.name
        query = embed_image(image, extraction, table)
        return find_nearest_images(self._load_corrected_results(), extraction, table, query, count)
