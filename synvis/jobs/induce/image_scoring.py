"""Writes image_scores, label_suggestions and tag_statistics.

Image vectors stay on the workers, except for a sample on the driver.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.cleaning.class_model import ClassModel
from synvis.cleaning.class_pairs import ImageClassPairs
from synvis.cleaning.label_suggestions import LabelSuggestions
from synvis.cleaning.noise import predict_noise, predict_refit
from synvis.cleaning.projection import Projection
from synvis.cleaning.visualness import estimate_visualness
from synvis.clustering.cuts import renumber_clusters
from synvis.datasets.labeled_images import FeatureReader, LabeledImages, index_labeled_images
from synvis.datasets.tag_images import TagImages
from synvis.errors import SynvisError
from synvis.jobs.induce.prompts import embed_names
from synvis.jobs.lifecycle import Output
from synvis.models.feature_sets import CLIP
from synvis.runtime import cluster
from synvis.store import storage, tables

_SAMPLE_IMAGES, _ROWS_PER_FILE = 5000, 1 << 19


def _project_shard(shard: tuple[FeatureReader, str], projection: Projection) -> None:
    storage.write_arrays(shard[1], points=projection(shard[0]()))


def _apply_to_block(
    shard: tuple[str, ImageClassPairs], function: Callable[..., Any], *arguments: Any
) -> Any:
    if (stored := storage.read_arrays(shard[0])) is None:
        raise SynvisError(f"{shard[0]} is missing; every node needs write access to --output")
    return function(stored["points"].astype(np.float32), shard[1], *arguments)


def _map_blocks(
    blocks: dict[str, slice], function: Callable[..., Any], pairs: ImageClassPairs, *arguments: Any
) -> Iterator[Any]:
    shards = [(location, pairs.select_images(span)) for location, span in blocks.items()]
    return cluster.run_tasks("Scoring images", _apply_to_block, shards, function, *arguments)


def _list_output_rows(
    images: LabeledImages, features: TagImages, tags: list[str]
) -> tuple[np.ndarray, ...]:
    """Return the entry index and the tag index of each output row, in the uris' storage order."""
    index_by_label = {label: index for index, label in enumerate(features.labels)}
    starts = images.labels.searchsorted(np.arange(len(index_by_label) + 1))
    entries = []
    for labels in features.match_labels(tags):
        spans = [np.arange(*starts[index_by_label[label] :][:2]) for label in labels]
        tag_entries = np.concatenate([np.empty(0, int), *spans])
        entries.append(
            tag_entries[np.unique(images.ids[tag_entries], return_index=True)[1]]
            if spans[1:]
            else tag_entries
        )
    tag_indices, entry_indices = (
        np.repeat(np.arange(len(tags)), list(map(len, entries))),
        np.concatenate(entries),
    )
    order = np.argsort(images.rows[entry_indices], kind="stable")
    return entry_indices[order], tag_indices[order]


def _fit_projection(
    images: LabeledImages, rows: np.ndarray, sample_indices: np.ndarray
) -> tuple[Projection, np.ndarray]:
    """Fit a projection on `rows[sample_indices]`. Return it, and their points in that order."""
    readers = [reader for _, reader in images.create_readers(np.sort(rows[sample_indices]))]
    parts = zip(*cluster.run_tasks("Sampling images", lambda read: read(), readers), strict=True)
    features = [np.concatenate(chunks)[sample_indices.argsort().argsort()] for chunks in parts]
    projection = Projection.fit(features)
    return projection, projection(features).astype(np.float32)


def _write_points(
    images: LabeledImages,
    rows: np.ndarray,
    first_index: int,
    projection: Projection,
    output: Output,
) -> dict[str, slice]:
    """Project `rows` to scratch files. Return each file's image indices, from `first_index`."""
    readers, blocks = images.create_readers(rows) if len(rows) else [], {}
    for span, _ in readers:
        span = slice(first_index + span.start, first_index + span.stop)
        blocks[storage.join(output.scratch_directory, f"points-{span.start}.npz")] = span
    shards = [(reader, file) for (_, reader), file in zip(readers, blocks, strict=True)]
    list(cluster.run_tasks("Projecting images", _project_shard, shards, projection))
    return blocks


def _write_rows(
    name: str, rows: np.ndarray, columns: dict[str, Any], images: LabeledImages, output: Output
) -> None:
    """Write the table `name`: the uris of the sorted `rows`, then `columns`."""
    table = pa.table(columns)
    for file_index, start in enumerate(range(0, max(len(rows), 1), _ROWS_PER_FILE)):
        uris = images.read_uris(rows[start : start + _ROWS_PER_FILE])
        part = table.slice(start, _ROWS_PER_FILE).add_column(0, "uri", uris)
        tables.write_table(output.get_staged_path(name), part, file_index)


def _expand_to_copies(
    suggestions: LabelSuggestions, rows: np.ndarray, image_indices: np.ndarray
) -> pa.Table:
    """Join `suggestions` with `rows`, each of which is a copy of its entry in `image_indices`."""
    copies = pa.table({"row": rows, "images": image_indices})
    joined = pa.table(suggestions._asdict()).join(copies, "images", join_type="inner")
    order = [("row", "ascending"), ("probabilities", "descending"), ("classes", "ascending")]
    return joined.sort_by(order)


def _renumber_by_first_tag(synsets: pa.Table) -> pa.Table:
    """Number and sort `synsets` as a first run does. Class order breaks ties in the model."""
    synsets = synsets.select(["tag", "synset", "name"]).sort_by("tag")
    ids = renumber_clusters(synsets["synset"].to_numpy()).astype(np.int64)
    return synsets.set_column(1, "synset", pa.array(ids)).sort_by("synset")  # a stable sort


def write_image_scores(synsets: pa.Table, features: TagImages, output: Output) -> dict[str, int]:
    """Score each image in `features` once for each of its `synsets`, treating duplicates as one
    image. Write the three tables to `output`, and return their counts for run.json."""
    synsets = _renumber_by_first_tag(synsets)
    images, tags = index_labeled_images(features), synsets["tag"].combine_chunks()
    entry_indices, tag_indices = _list_output_rows(images, features, tags.to_pylist())
    synset_ids = synsets["synset"].to_numpy()[tag_indices]
    _, first_rows, observed_classes = np.unique(synset_ids, return_index=True, return_inverse=True)
    names = synsets["name"].take(tag_indices[first_rows]).combine_chunks()
    canonical_entries = images.canonical_indices[entry_indices]
    rows, first_indices, image_indices = np.unique(
        images.rows[canonical_entries], return_index=True, return_inverse=True
    )
    pair_codes, pair_indices = np.unique(
        image_indices * len(names) + observed_classes, return_inverse=True
    )
    pairs = ImageClassPairs.from_indices(*np.divmod(pair_codes, len(names)))

    image_ids = images.ids[canonical_entries[first_indices]]
    sample_indices = np.argsort(image_ids, kind="stable")[:_SAMPLE_IMAGES]
    projection, sample_points = _fit_projection(images, rows, sample_indices)
    blocks = _write_points(images, rows, 0, projection, output)
    unlabelled_blocks = _write_points(images, images.unlabelled_rows, len(rows), projection, output)
    map_blocks = functools.partial(_map_blocks, blocks)
    texts = None
    if clip_model := features.table and features.table.get_weights().get(CLIP.name):
        vectors = embed_names(names.to_pylist(), clip_model, output.work_directory)
        texts = projection.project_texts(vectors)
    model = ClassModel.from_blocks(pairs, projection.look_variance, texts, map_blocks)
    sample = sample_points, pairs.take_images(sample_indices)
    model = model.fit_coefficients(*sample)
    map_all_blocks = functools.partial(_map_blocks, blocks | unlabelled_blocks)
    predictions, suggestions = predict_noise(
        pairs, model, map_blocks, map_all_blocks, predict_refit(*sample, model)
    )

    # A suggestion is a tag, even if a reviewer has renamed the synset.
    name_indices = pc.index_in(names, tags).fill_null(-1).to_numpy()
    class_tags = tags.take(np.where(name_indices < 0, tag_indices[first_rows], name_indices))
    scores, is_noise, suggested = (column[pair_indices] for column in predictions)
    columns = {
        "tag": tags.take(tag_indices),
        "score": scores,
        "noise": is_noise,
        "suggested_tag": class_tags.take(pa.array(suggested, mask=suggested < 0)),
    }
    _write_rows("image_scores", images.rows[entry_indices], columns, images, output)

    copies = np.unique(images.ids[entry_indices], return_index=True)[1]
    expanded = _expand_to_copies(
        suggestions,
        np.append(images.rows[entry_indices[copies]], images.unlabelled_rows),
        np.append(image_indices[copies], len(rows) + np.arange(len(images.unlabelled_rows))),
    )
    columns = {
        "tag": class_tags.take(expanded["classes"]),
        "probability": expanded["probabilities"],
    }
    _write_rows("label_suggestions", expanded["row"].to_numpy(), columns, images, output)

    visualness = estimate_visualness(
        image_indices, tag_indices, len(tags), len(projection.look_variance), map_blocks
    )
    statistics = {
        "tag": tags,
        "image_count": np.bincount(tag_indices, minlength=len(tags)),
        "noise_count": np.bincount(tag_indices[is_noise], minlength=len(tags)),
        "visualness": pa.array(visualness, mask=np.isnan(visualness)),
    }
    tables.write_table(output.get_staged_path("tag_statistics"), pa.table(statistics))
    return {"rows": len(scores), "noise": int(is_noise.sum()), "label_suggestions": len(expanded)}
