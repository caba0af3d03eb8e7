"""Outputs with many labels and clusters, written directly as tables."""

import itertools

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform

from synvis.store import tables
from tests.support.helpers import generate_image, write_test_file

SPECIAL_LABELS = ["c", "c++", "r", "r&b", "100%", "#Kitty", "New York", "naïve 猫", "Dog", "dog"]
MAP_LABELS = sorted([*SPECIAL_LABELS, *(f"label{index:03}" for index in range(110))])
OFF_MAP_TAG = "caption"
CLUSTER_COUNT = 20
POINTS = np.random.default_rng(0).random((len(MAP_LABELS), 2))
DISTANCES = squareform(pdist(POINTS))
LINKAGE = hierarchy.linkage(POINTS, "average")
CLUSTERS = hierarchy.fcluster(LINKAGE, CLUSTER_COUNT, "maxclust").tolist()


def write_rows(directory, columns, rows):
    """Write `rows`, each with a value for each of the space-separated `columns`."""
    tables.write_rows(
        str(directory), [dict(zip(columns.split(), row, strict=True)) for row in rows]
    )


def write_map_results(directory):
    """Write extract, distance and induce outputs. A tag has 3 of 12 images; the third is noise."""
    output_directory, tags = directory / "out", [*MAP_LABELS, OFF_MAP_TAG]
    uris = [str(write_test_file(directory / f"photos/{index}.png", "")) for index in range(12)]
    for index, uri in enumerate(uris):
        generate_image(index).save(uri)
    scores = [
        (uris[(index + offset) % len(uris)], tag, score, score < 0.5)
        for index, tag in enumerate(tags)
        for offset, score in enumerate((0.9, 0.8, 0.01))
    ]
    pairs = itertools.combinations(range(len(MAP_LABELS)), 2)
    rows_by_table = {
        ("features/resnet", "uri label embedding"): [(*row[:2], [1.0]) for row in scores],
        ("synsets/image_scores", "uri tag score noise"): scores,
        ("synsets/synsets", "tag synset name confidence"): [
            (tag, index // 2, tags[index - index % 2], 0.9) for index, tag in enumerate(tags)
        ],
        ("distances/distances", "label_a label_b distance"): [
            (MAP_LABELS[a], MAP_LABELS[b], DISTANCES[a, b]) for a, b in pairs
        ],
        ("distances/clusters", "label cluster x y"): zip(
            MAP_LABELS, CLUSTERS, *POINTS.T, strict=True
        ),
        ("distances/merges", "left right distance size"): LINKAGE.tolist(),
        ("distances/neighbors", "label neighbor rank distance"): [
            (label, MAP_LABELS[other], rank, DISTANCES[index, other])
            for index, label in enumerate(MAP_LABELS)
            for rank, other in enumerate(np.argsort(DISTANCES[index])[1:4], 1)
        ],
    }
    for (name, columns), rows in rows_by_table.items():
        write_rows(output_directory / name, columns, rows)
    return output_directory
