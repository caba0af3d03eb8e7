"""A small output with items in every grid, and a tag with 200 flags."""

import pyarrow as pa

from synvis.store import tables
from tests.support.edge_case_results import SCRIPT_TAG
from tests.support.helpers import generate_image, write_test_file

FLAG_COUNT = 200
# path, tag, split, score, whether it is noise, suggested tag
ROWS = [
    *(
        (f"flag{n}", "cat", "train", n / 1000, True, "dog" if n % 2 else None)
        for n in range(FLAG_COUNT)
    ),
    *((f"cat{n}", "cat", "train", 0.9 + n / 100, False, None) for n in range(4)),
    *((f"dog{n}", "dog", "train", 0.3 + n / 100, True, None) for n in range(3)),
    ("dog_test", "dog", "test", 0.4, True, None),
    ("dog_fits", "dog", "test", 0.9, False, None),
    ("leak", "dog", "train", 0.9, False, None),
    ("blank", "pug", "train", 0.9, False, None),
    ("blank", SCRIPT_TAG, "train", 0.5, True, None),
    ("blurry", "kitty", "train", 0.9, False, None),
    ("blurrier", "puppy", "train", 0.9, False, None),
    ("blurrier", "mood", "train", 0.9, False, None),
    ("cat0", "love", "train", 0.9, False, None),
    ("cat1", "hound", "train", 0.9, False, None),
    ("dog_fits", "cute", "test", 0.9, False, None),
]
TAGS = ["cat", "kitty", "dog", "puppy", "hound", "pug", "love", "mood", "cute", SCRIPT_TAG]
MERGES = [("puppy", "dog", 0.8), ("hound", "dog", 0.7), ("hound", "puppy", 0.6)]
MERGES += [("love", SCRIPT_TAG, 0.1)]
RELATIONS = [("pug", "dog", 0.9), ("puppy", "dog", 0.6), ("love", "mood", 0.7)]
LABEL_SUGGESTIONS = [("untagged", "cat", 0.9), ("cat2", "dog", 0.8), ("dog_fits", "pug", 0.7)]
LABEL_SUGGESTIONS += [("cat3", "kitty", 0.6)]
ISSUES = {"blurry": ("blurry", 0.6), "blurrier": ("blurry", 0.7), "blank": ("blank", 0.1)}
ISSUES |= {"untagged": ("dark", 0.1)}
VISUALNESS = {"cat": 0.9, "dog": 0.25, "mood": 0.1, "love": 0.0, "cute": 0.2, "pug": None}


def write_grid_results(directory):
    """Write the run to `directory`. All its images are links to one file."""
    output_directory = directory / "out"
    splits = {path: split for path, _, split, *_ in ROWS} | {"untagged": "train"}
    generate_image(0).save(write_test_file(directory / "photos" / "source.png", ""))
    for path in splits:
        (directory / "photos" / path).symlink_to("source.png")
    format_uri = f"{directory}/photos/{{}}".format

    def write_table(name, columns, rows):
        table = pa.table(list(map(list, zip(*rows, strict=True))), columns.split())
        if "uri" in table.column_names:
            table = table.set_column(0, "uri", [list(map(format_uri, table["uri"].to_pylist()))])
        tables.write_table(f"{output_directory}/{name}", table)

    labelled_paths = [*ROWS, ("untagged", None)]
    write_table("features/resnet", "uri label embedding", [(*r[:2], [1.0]) for r in labelled_paths])
    write_table("features/images", "uri split path", [(p, s, p) for p, s in splits.items()])
    duplicates = [("dog_fits", 0, True, True), ("leak", 0, False, False)]
    duplicates += [("cat2", 1, True, True), ("cat3", 1, False, False), ("cat1", 1, False, True)]
    write_table("features/duplicates", "uri group kept exact", duplicates)
    quality = [(path, 200, 200, blur, 0.5, [issue]) for path, (issue, blur) in ISSUES.items()]
    write_table("features/quality", "uri width height blur_score brightness issues", quality)
    synsets = [("cat", 0, "cat", 0.95, "kitty"), ("kitty", 0, "cat", 0.6, "cat")]
    synsets += [(tag, index, tag, None, None) for index, tag in enumerate(TAGS[2:], 1)]
    write_table("synsets/synsets", "tag synset name confidence nearest", synsets)
    merges = [(*merge, "similar meaning") for merge in MERGES]
    write_table("synsets/suggestions", "tag other probability reason", merges)
    relations = [(*relation, "WordNet hypernym") for relation in RELATIONS]
    write_table("synsets/relations", "tag parent probability reason", relations)
    scores = [(path, tag, *rest) for path, tag, _, *rest in ROWS]
    write_table("synsets/image_scores", "uri tag score noise suggested_tag", scores)
    write_table("synsets/label_suggestions", "uri tag probability", LABEL_SUGGESTIONS)
    write_table("synsets/tag_statistics", "tag visualness", VISUALNESS.items())
    write_test_file(output_directory / "run.json", '{"format_version": 1, "job": "run"}')
    return output_directory
