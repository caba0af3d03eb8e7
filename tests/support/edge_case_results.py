"""Small result sets with edge-case labels and known expected values."""

import csv
import json
import re

import pyarrow as pa

from synvis.cli import main
from synvis.store import tables
from tests.support.helpers import (
    build_tar,
    encode_test_image,
    generate_image,
    run_stub_extraction,
    write_test_file,
)

SCRIPT_TAG = "</script><script>window.broken = 1</script><!--"
IMAGE_TAG = '<img src=x onerror="window.broken = 1"><b>'
SYNSETS = [
    ["cat", "#Kitty", "__proto__"],
    [SCRIPT_TAG, IMAGE_TAG, "{{script}}"],
    ["=1+1", "a,b=>c\\", "x;@SUM(1)"],
    ["naïve 猫"],
]
LABELS = [tag for synset in SYNSETS for tag in synset]


def build_edge_case_results(directory):
    """Build results in `directory` from a tar with five images per label.

    Each label's last image is noise, except for the last label, whose images all score low.
    """
    output_directory, members = (
        directory / "out",
        {f"{n}.png": encode_test_image(generate_image(n)) for n in range(5 * len(LABELS))},
    )
    write_test_file(directory / "all.tar", build_tar(members))
    rows = [(f"{directory}/all.tar#{name}", LABELS[n // 5]) for n, name in enumerate(members)]
    rows[5] = rows[0][0], "#Kitty"  # one image under two synonyms
    with open(directory / "manifest.csv", "w", newline="") as file:
        invalid_rows = [
            ("gone.png", IMAGE_TAG),
            (write_test_file(directory / "empty.png", ""), "cat"),
        ]
        csv.writer(file).writerows([("uri", "label"), *rows, *invalid_rows])
    run_stub_extraction(
        directory / "manifest.csv", output_directory / "features", label_separator="none"
    )
    main(
        f"distance --features {output_directory}/features "
        f"--output {output_directory}/distances --neighbors 3".split()
    )
    synsets = [
        {"tag": tag, "synset": synset_id, "name": synset[0], "confidence": 0.9 - index / 10}
        for synset_id, synset in enumerate(SYNSETS)
        for index, tag in enumerate(synset)
    ]
    tables.write_rows(f"{output_directory}/synsets/synsets", synsets)
    uris, tags = zip(*rows, strict=True)
    scores = [0.9, 0.6, 0.4, 0.2, 0.1] * (len(LABELS) - 1) + [0.1] * 5
    score_table = pa.table({"uri": uris, "tag": tags, "score": scores})
    tables.write_table(f"{output_directory}/synsets/image_scores", score_table)
    return output_directory


# path, tag, split, score, suggested tag if the row is noise
POSTS = [
    ("cat0.jpg", "cat", "train", 0.9, None),
    ("cat0.jpg", "kitty", "train", 0.8, None),
    ("cat1.png", "cat", "train", 0.8, None),
    ("cat1.png", "../up", "train", 0.02, "cat"),
    ("cat2.gif", "kitty", "test", 0.7, None),
    ("copy.jpg", "cat", "test", 0.9, None),
    ("dog0.jpg", "cat", "train", 0.01, "dog"),
    ("dog1.jpg", "dog", "train", 0.9, None),
    ("dog2.jpg", "=puppy", "test", 0.9, None),
    ("dog3.jpg", "Dog", "train", 0.6, None),
    ("twin.jpg", "train", "train", 0.5, None),
    ("up.jpg", "../up", "train", 0.1, None),
    ("script.jpg", SCRIPT_TAG, "test", 0.9, None),
]
TAGS = [
    ("cat", 0, "cat", 0.95, "kitty", "same images"),
    ("kitty", 0, "cat", 0.6, "cat", "same images"),
    *((tag, n, tag, 0.5, None, None) for n, tag in enumerate(["dog", "=puppy", "Dog"], 1)),
    *((tag, n, tag, 0.9, None, None) for n, tag in enumerate(["train", "../up", SCRIPT_TAG], 4)),
]
SUGGESTIONS = [("dog", "=puppy", 0.45, "similar meaning"), ("cat", SCRIPT_TAG, 0.2, IMAGE_TAG)]
DUPLICATE_ROWS = [("cat0.jpg", 0, True, True), ("copy.jpg", 0, False, True)]
DUPLICATE_ROWS += [("dog1.jpg", 1, True, False), ("twin.jpg", 1, False, False)]


def write_post_results(directory):
    """Write a multi-label run to `directory`, with every table that review and export read."""
    output_directory, splits = directory / "out", {path: split for path, _, split, *_ in POSTS}
    splits["untagged.jpg"] = "train"
    for index, path in enumerate(splits):
        generate_image(0 if path == "copy.jpg" else index).save(
            write_test_file(directory / "photos" / path, "")
        )
    format_uri = f"{directory}/photos/{{}}".format

    def write_table(name, columns, rows):
        tables.write_rows(
            f"{output_directory}/{name}",
            [dict(zip(columns.split(), row, strict=True)) for row in rows],
        )

    feature_rows = [
        (format_uri(path), tag, [1.0]) for path, tag, *_ in [*POSTS, ("untagged.jpg", None)]
    ]
    write_table("features/resnet", "uri label embedding", feature_rows)
    write_table(
        "features/errors",
        "uri label error",
        [(format_uri("gone.jpg"), "cat", "missing: no such file")],
    )
    image_rows = [
        (format_uri(path), split, path, f"by {path}", 7) for path, split in splits.items()
    ]
    write_table("features/images", "uri split path author score", image_rows)
    write_table(
        "features/duplicates",
        "uri group kept exact",
        [(format_uri(p), *rest) for p, *rest in DUPLICATE_ROWS],
    )
    write_table("synsets/synsets", "tag synset name confidence nearest reason", TAGS)
    pairs = [(*tags, 1, p, reason) for a, b, p, reason in SUGGESTIONS for tags in ((a, b), (b, a))]
    write_table("synsets/suggestions", "tag other rank probability reason", pairs)
    scores = [
        (format_uri(path), tag, score, bool(suggested_tag), suggested_tag)
        for path, tag, _, score, suggested_tag in POSTS
    ]
    write_table("synsets/image_scores", "uri tag score noise suggested_tag", scores)
    write_test_file(output_directory / "run.json", '{"format_version": 1, "job": "run"}')
    return output_directory


RELATIONS = [
    ("=puppy", "dog", 0.9, "WordNet hypernym"),
    ("Dog", "=puppy", 0.6, "adds a modifier"),
    ("dog", SCRIPT_TAG, 0.8, "WordNet hypernym"),
    *((tag, SCRIPT_TAG, 0.7, "WordNet hypernym") for tag in ("cat", "kitty")),
]
VISUALNESS = {"cat": 0.9, "kitty": 0.25, "../up": 0.0, "dog": 0.5, "train": None}


def write_hierarchy_tables(output_directory, relations=RELATIONS):
    """Add `relations` and tag_statistics to the results of `write_post_results`."""
    types = {
        "tag": pa.string(),
        "parent": pa.string(),
        "probability": pa.float64(),
        "reason": pa.string(),
    }
    rows = [dict(zip(types, row, strict=True)) for row in relations]
    tables.write_rows(f"{output_directory}/synsets/relations", rows, **types)
    statistics = [
        {"tag": tag, "image_count": 2, "noise_count": 0, "visualness": visualness}
        for tag, visualness in VISUALNESS.items()
    ]
    tables.write_rows(f"{output_directory}/synsets/tag_statistics", statistics)
    return output_directory


QUALITY_ISSUES = {"dog1.jpg": ["blank", "dark"], "up.jpg": ["blurry"], "cat2.gif": ["blank"]}


def write_quality_table(output_directory):
    """Add QUALITY_ISSUES to the results of `write_post_results`."""
    rows = [
        {"uri": f"{output_directory.parent}/photos/{path}", "issues": QUALITY_ISSUES.get(path, [])}
        for path in dict.fromkeys(post[0] for post in POSTS)
    ]
    tables.write_rows(f"{output_directory}/features/quality", rows)
    return output_directory


def read_embedded_data(report_path):
    return json.loads(re.search(r'<script id="data".*?>(.*?)</script>', report_path.read_text())[1])


def write_decision_lines(output_directory, *lines):
    """Write `lines` to decisions.csv in `output_directory`."""
    write_test_file(output_directory / "decisions.csv", "\n".join(["action,tag,other,uri", *lines]))
