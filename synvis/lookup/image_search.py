"""Exact nearest-neighbor search over image embeddings, by cosine similarity."""

import os
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.clustering.metric import normalize_rows
from synvis.errors import require
from synvis.models.feature_sets import CLIP, IMPORTED
from synvis.results.outputs import JobOutput
from synvis.results.tagged_images import TagStatus, find_indices
from synvis.review.corrected import CorrectedResults
from synvis.store import tables
from synvis.store.feature_table import FeatureTable
from synvis.store.imported_table import Standardization

if TYPE_CHECKING:
    from synvis.models.local_inference import ImageInput
    from synvis.models.networks import Network


class Match(NamedTuple):
    uri: str
    similarity: float  # cosine similarity
    tags: list[str]


def get_extraction_network(extraction: JobOutput, table: str) -> Network:
    """Return the network that computed `table` (resnet or clip) in `extraction`."""
    require(
        extraction.primary_table != IMPORTED.name,
        f"{extraction.directory} holds vectors from --embeddings, so synvis has no network to "
        "embed a text or a new image. `lookup similar` takes the uri or id of a row",
    )
    identity = extraction.manifest.get_weights().get(table, {})
    require(
        identity and extraction.list_table_files(table),
        f"{extraction.directory} has no {table} table from `extract`; "
        f"run it with --features {table}",
    )
    if table == CLIP.name:
        from synvis.models.clip_text import resolve_clip_network

        return resolve_clip_network(identity)
    from synvis.models.networks import resolve_network

    network = resolve_network(table, identity["model"], extraction.locate_setting("weights"))
    network.require_match(identity)
    return network


def _read_imported_vector(image: ImageInput, extraction: JobOutput) -> np.ndarray:
    """Return the vector [1, feature_dim] of the row whose uri, id or input path is `image`."""
    text = str(image) if isinstance(image, str | os.PathLike | int) else None
    images, uris = extraction.read_table("images", ["uri", "path"]), []
    if text:
        local_path = os.path.abspath(text)
        searches = [("uri", extraction.image_locations.resolve_name(text))]
        searches += [("path", text), ("uri", local_path)]
        matches = (images["uri"].filter(pc.equal(images[name], key)) for name, key in searches)
        uris = next(filter(len, matches), images["uri"][:0]).to_pylist()
    require(
        uris,
        f"no row of {extraction.directory} has the uri or id {text or 'given'!r}; one that exists "
        f"is {images['uri'][0].as_py()!r}. Its vectors come from --embeddings, so synvis has no "
        "network to embed a new image",
    )
    require(len(uris) == 1, f"{text!r} could be any of {', '.join(uris[:5])}")
    table = FeatureTable(extraction.directory, IMPORTED.name)
    row = pc.index(extraction.read_table(IMPORTED.name, ["uri"])["uri"], uris[0]).as_py()
    return next(table.select_rows(np.array([row])).iter_vectors())[1]


def embed_image(image: ImageInput, extraction: JobOutput, table: str) -> np.ndarray:
    """Embed `image` with the network of `table` in `extraction`; shape [1, feature_dim].

    Imported vectors have no network, so `image` must then name a row.
    """
    if extraction.primary_table == IMPORTED.name:
        return _read_imported_vector(image, extraction)
    from synvis.models.local_inference import compute_network_outputs

    network = get_extraction_network(extraction, table)
    return compute_network_outputs([image], network, "cpu", extraction.value_ranges)


def find_nearest_images(
    results: CorrectedResults, extraction: JobOutput, table: str, query: np.ndarray, count: int
) -> list[Match]:
    """Return the `count` images in `table` most similar to `query` [1, feature_dim].

    Each image is listed once, regardless of its tags and duplicates. An extraction of imported
    vectors has no other table, and they are standardized first.
    """
    table = IMPORTED.name if extraction.primary_table == IMPORTED.name else table
    convert = Standardization.from_run(extraction.run).compute_directions
    unit_query, uris, cosines = normalize_rows(convert(query))[0], [], []
    for location in extraction.list_table_files(table):
        with tables.open_parquet(location) as file:
            for batch in file.iter_batches(4096, columns=["uri", "embedding"]):
                uris.append(batch["uri"])
                cosines.append(
                    normalize_rows(convert(tables.decode_vector_column(batch["embedding"])))
                    @ unit_query
                )
    images = results.images
    current_uris = extraction.image_locations.relocate_uris(pa.chunked_array(uris))
    image, cosine = find_indices(current_uris, images.uris), np.concatenate(cosines)
    originals = results.duplicates.map_to_originals(len(images.uris))
    order = np.argsort(-cosine, kind="stable")
    order = order[image[order] >= 0]
    top_rows = order[np.sort(np.unique(originals[image[order]], return_index=True)[1])[:count]]
    rows_by_image = images.group_rows_by_image(image[top_rows].tolist())
    matches = []
    for index, similarity in zip(image[top_rows].tolist(), cosine[top_rows].tolist(), strict=True):
        rows = [row for row in rows_by_image[index] if images.status[row] != TagStatus.DROP]
        tags = sorted({images.tags[images.tag[row]] for row in rows})
        matches.append(Match(images.uris[index].as_py(), similarity, tags))
    return matches
