"""The rows of a training set, against a plain-Python oracle and through the command line."""

import json
import random
import tarfile
from collections import Counter
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pytest

import synvis
from synvis.cli import main
from synvis.datasets.listing import list_corpus
from synvis.datasets.source import ListingContext, Source
from synvis.jobs.export import files
from synvis.review.protected_splits import find_protected_splits
from synvis.store import storage, tables
from tests.support.edge_case_results import (
    write_decision_lines,
    write_hierarchy_tables,
    write_post_results,
)
from tests.support.helpers import write_test_file

LABEL_BY_TAG = {
    "cat": "cat",
    "kitty": "cat",
    "dog": "dog",
    "hound": "dog",
    "ox": "ox",
    "yak": "yak",
}
TAGS, SPLITS = list(LABEL_BY_TAG), ["train", "train", "extra", "Valid", "test2017", None]
COLUMN_TYPES = {
    **dict.fromkeys(["score", "probability", "visualness"], pa.float64()),
    **dict.fromkeys(["noise", "kept", "exact"], pa.bool_()),
    **dict.fromkeys(["synset", "group"], pa.int64()),
    "issues": pa.list_(pa.string()),
}


def write_table(directory, columns, rows):
    schema = pa.schema({name: COLUMN_TYPES.get(name, pa.string()) for name in columns.split()})
    records = [dict(zip(schema.names, row, strict=True)) for row in rows]
    storage.remove(str(directory))
    tables.write_table(str(directory), pa.Table.from_pylist(records, schema))


def generate_dataset(rng):
    uris = [f"/data/{index}.jpg" for index in range(30)]
    data = SimpleNamespace(uris=uris, split={uri: rng.choice(SPLITS) for uri in uris})
    data.tags = {uri: rng.sample(TAGS, rng.choice([0, 1, 1, 2, 3])) for uri in uris}
    data.score = {(uri, tag): rng.random() for uri in uris for tag in data.tags[uri]}
    data.noise = {row for row in data.score if rng.random() < 0.25}
    copies = rng.sample(uris, 15)
    data.groups = [copies[start : start + 3] for start in range(0, 15, 3)]
    issues = ["blank", "placeholder", "dark"]
    data.issues = {uri: [name for name in issues if rng.random() < 0.07] for uri in uris}
    data.visualness = {tag: rng.random() for tag in TAGS}
    lacking = [(uri, tag) for uri in uris for tag in TAGS if tag not in data.tags[uri]]
    data.suggestions = {row: rng.random() for row in rng.sample(lacking, 40)}
    return data


def write_dataset(directory, data):
    features, synsets = directory / "features", directory / "synsets"
    rows = [(uri, tag) for uri in data.uris for tag in data.tags[uri] or [None]]
    write_table(features / "resnet", "uri label", rows)
    write_table(features / "images", "uri split", data.split.items())
    write_table(features / "quality", "uri issues", data.issues.items())
    rows = [(u, n, u == group[0], False) for n, group in enumerate(data.groups) for u in group]
    write_table(features / "duplicates", "uri group kept exact", rows)
    rows = [(tag, TAGS.index(label), label) for tag, label in LABEL_BY_TAG.items()]
    write_table(synsets / "synsets", "tag synset name", rows)
    rows = [(*row, score, row in data.noise) for row, score in data.score.items()]
    write_table(synsets / "image_scores", "uri tag score noise", rows)
    write_table(synsets / "tag_statistics", "tag visualness", data.visualness.items())
    rows = [(*row, probability) for row, probability in data.suggestions.items()]
    write_table(synsets / "label_suggestions", "uri tag probability", rows)
    write_test_file(directory / "run.json", '{"format_version": 1, "job": "run"}')


def generate_decisions(rng, data):
    """Return (action, tag, other, uri) tuples, with at most one per image and kind."""
    decisions = [("distinct", "", "", uri) for uri in rng.sample(data.uris, 3)]
    decisions += [("drop_tag", "yak", "", "")] * (rng.random() < 0.3)
    for uri in rng.sample(data.uris, 12):
        known_tags = data.tags[uri] + [tag for u, tag in data.suggestions if u == uri]
        action = rng.choice(["keep", "drop", "retag", "add"]) if known_tags else "add"
        tag = rng.choice([*TAGS, "new"] if action == "add" else known_tags)
        decisions.append((action, tag, rng.choice(TAGS) * (action == "retag"), uri))
    return decisions


def generate_options(rng, data):
    splits = sorted(filter(None, set(data.split.values())))
    options = {
        "min_score": 0.4,
        "dedupe": True,
        "min_visualness": 0.3,
        "clean_splits": rng.sample(splits, rng.randint(0, len(splits))),
        "drop_issues": rng.choice([["none"], ["dark"], ["dark", "blank"]]),
        "add_suggestions": 0.4,
    }
    return {name: value for name, value in options.items() if rng.random() < 0.45}


def compute_expected_rows(data, decisions, options):
    """Return the kept (uri, label) rows and the dropped (uri, reason) rows, as counters."""

    def is_protected(uri):
        if "clean_splits" in options:
            return data.split[uri] not in [None, *options["clean_splits"]]
        return data.split[uri] in ("Valid", "test2017")

    def get_label(tag):
        return LABEL_BY_TAG.get(tag, tag)

    def create_row(uri, tag, score, origin):
        return SimpleNamespace(
            uri=uri, first_tag=tag, tag=tag, score=score, origin=origin, action=None, reason=None
        )

    rows = {key: create_row(*key, score, "input") for key, score in data.score.items()}
    for action, tag, other, uri in decisions:
        if tag and uri:
            row = rows.setdefault((uri, tag), create_row(uri, tag, 1, "decision"))
            row.action, row.tag, row.score = action, other or tag, 1
    rows = list(rows.values())
    known_labels = {(row.uri, get_label(tag)) for row in rows for tag in (row.tag, row.first_tag)}
    for (uri, tag), probability in data.suggestions.items():
        is_eligible = not is_protected(uri) and (uri, get_label(tag)) not in known_labels
        if is_eligible and probability >= options.get("add_suggestions", 2):
            rows.append(create_row(uri, tag, probability, "suggestion"))

    groups = [[u for u in g if ("distinct", "", "", u) not in decisions] for g in data.groups]
    leaks = {uri for group in groups if any(map(is_protected, group)) for uri in group}
    drop_issues = set(options.get("drop_issues", ["blank", "placeholder"]))
    for row in rows:
        is_cleanable = not row.action and not is_protected(row.uri)
        if ("drop_tag", row.tag, "", "") in decisions:
            row.reason = "tag dropped"
        elif row.action == "drop":
            row.reason = "dropped by decision"
        elif is_cleanable and data.visualness[row.tag] < options.get("min_visualness", 0):
            row.reason = "not visual"
        elif is_cleanable and drop_issues.intersection(data.issues[row.uri]):
            row.reason = "quality"
        elif row.uri in leaks and not is_protected(row.uri):
            row.reason = "leak"
        elif is_cleanable and "min_score" in options:
            row.reason = "low score" if row.score < options["min_score"] else None
        elif is_cleanable and (row.uri, row.tag) in data.noise:
            row.reason = "noise"
    for group in groups if "dedupe" in options else ():
        members = [r for uri in group for r in rows if r.uri == uri and not r.reason]
        members.sort(key=lambda row: row.origin == "suggestion")
        for row in members:
            if row.uri != members[0].uri and not is_protected(row.uri):
                row.reason = "duplicate"
    seen = set()
    for row in sorted(rows, key=lambda row: (row.origin == "suggestion", -row.score)):
        if not row.reason:
            key = row.uri, row.tag if is_protected(row.uri) else get_label(row.tag)
            row.reason = "same label twice" if key in seen else None
            seen.add(key)

    kept = Counter((row.uri, get_label(row.tag)) for row in rows if not row.reason)
    dropped = Counter(
        (row.uri, row.reason)
        for row in rows
        if row.reason and (row.origin == "input" or row.action not in (None, "drop"))
    )
    kept_uris = {uri for uri, _ in kept}
    dropped.update((u, "no tag") for u in data.uris if not data.tags[u] and u not in kept_uris)
    return kept, dropped


def count_rows(table, *columns):
    return Counter(zip(*table.select(columns).to_pydict().values(), strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_rows_match_the_oracle(tmp_path, seed):
    rng = random.Random(seed)
    write_dataset(tmp_path, data := generate_dataset(rng))
    for _ in range(6):
        decisions, options = generate_decisions(rng, data), generate_options(rng, data)
        write_decision_lines(tmp_path, *map(",".join, decisions))
        rows = synvis.open_results(tmp_path).training_set(**options)
        expected_kept, expected_dropped = compute_expected_rows(data, decisions, options)
        assert count_rows(rows.kept, "uri", "label") == expected_kept
        assert count_rows(rows.dropped, "uri", "reason") == expected_dropped
        assert {label for _, label in expected_kept} <= set(rows.label_by_tag.values())
        emptied = {LABEL_BY_TAG[tag] for _, tag in data.score} - {n for _, n in expected_kept}
        assert ("Classes left without a row: " in rows.summary) == bool(emptied)


@pytest.mark.parametrize("seed", range(4))
def test_no_option_changes_the_rows_of_evaluation_splits(tmp_path, seed):
    write_dataset(tmp_path, data := generate_dataset(random.Random(seed)))
    write_table(
        tmp_path / "synsets/relations", "tag parent probability reason", [("yak", "ox", 1, "")]
    )
    options = {"min_score": 1, "min_visualness": 1, "add_suggestions": 0, "roll_up": 99}
    rows = synvis.open_results(tmp_path).training_set(dedupe=True, drop_issues=["dark"], **options)
    expected = [row for row in data.score if data.split[row[0]] in ("Valid", "test2017")]
    assert count_rows(rows.kept, "uri", "tag") == Counter(expected)
    assert rows.protected_splits == ["Valid", "test2017"]
    assert "yak" not in rows.kept["label"].to_pylist()


def test_evaluation_splits_are_recognised_in_any_spelling():
    protected = "val valid validation dev eval TEST test2017 test-dev testA val_test minival"
    protected = [*protected.split(), "holdout", "held out", "PublicTest", "ood_val"]
    others = ["train", "Train2017", "trainval", "train_val", "restval", "extra", "unlabeled"]
    others += ["latest", "interval", "0"]
    assert find_protected_splits(protected + others) == sorted(protected)
    assert find_protected_splits(["train", "extra", "test"], ["test"]) == ["extra", "train"]


def run_export(output_directory, kind, name, *flags):
    target = output_directory.parent / name
    main(["export", kind, "--results", str(output_directory), "--output", str(target), *flags])
    return target


def test_the_summary_reports_protection_leaks_merges_and_emptied_classes(tmp_path, capsys):
    output_directory = write_hierarchy_tables(write_post_results(tmp_path))
    write_table(
        output_directory / "features/quality",
        "uri issues",
        [(f"{tmp_path}/photos/{name}", ["blank", "dark"]) for name in ("dog3.jpg", "dog2.jpg")],
    )
    write_decision_lines(output_directory, "drop,cat,,cat1.png", "add,DOG ,,untagged.jpg")
    dropped = pd.read_csv(run_export(output_directory, "dropped", "dropped.csv"))
    assert capsys.readouterr().out.splitlines()[3:-1] == [
        "Protected splits, which only decisions change (see --clean-splits): 'test'. "
        "4 rows kept, 1 of them flagged",
        "Copies of protected images left out as leaks: 1",
        "Rows added, with an empty `tag`: 1 by decision, 0 by --add-suggestions",
        "Tags merged or renamed: 1 ('kitty' to 'cat')",
        "Rows whose `label` differs from the input's, which is in `tag`: 1, of which 1 protected, "
        "as all splits share their class names",
        "Classes left without a row: 1 ('Dog')",
        "Classes left without a row in 'train': 1 ('cat')",
    ]
    detail_by_reason = dict(zip(dropped.reason, dropped.detail, strict=True))
    assert detail_by_reason["leak"] == f"{tmp_path}/photos/copy.jpg"
    assert detail_by_reason["quality"] == "blank dark" and "no tag" not in detail_by_reason

    flags = "--clean-splits", "train", "test", "--drop-issues", "none"
    manifest = pd.read_csv(run_export(output_directory, "manifest", "all.csv", *flags))
    assert {"cat0.jpg", "copy.jpg", "dog2.jpg", "dog3.jpg"} <= set(manifest.path)
    assert "Groups of duplicates that still span splits: 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--clean-splits trian", "no split 'trian'; the splits are: 'test', 'train'"),
        ("--clean-splits None", "no split 'None'"),
        ("--drop-issues blank placeholder", "--drop-issues needs the quality table"),
        ("--drop-issues none dark", "no issue 'none'"),
        ("--drop-issues None", "no issue 'None'"),
        ("--add-suggestions 0.9", "has no label_suggestions table; run `induce` again"),
        ("--add-suggestions 90", "--add-suggestions must be from 0 to 1"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_export(write_post_results(tmp_path), "manifest", "clean.csv", *flags.split())
    assert not (tmp_path / "clean.csv").exists()


def test_the_api_accepts_a_string_for_a_list(tmp_path):
    results = synvis.open_results(write_post_results(tmp_path))
    assert results.training_set(clean_splits="train") == results.training_set(
        clean_splits=["train"]
    )


def test_a_sample_lists_each_label_once_and_every_original_tag(tmp_path):
    output_directory = write_post_results(tmp_path)
    write_decision_lines(output_directory, "add,dog,,cat0.jpg")
    directory = run_export(output_directory, "webdataset", "clean", "--clean-splits", "test")
    with tarfile.open(directory / "train-00000.tar") as tar:
        rows = [json.load(tar.extractfile(m)) for m in tar if m.name.endswith(".json")]
    (row,) = (row for row in rows if row["path"] == "cat0.jpg")
    assert (row["labels"], row["original_tags"]) == (["dog", "cat"], ["cat", "kitty"])


def test_add_follows_a_retag_and_scores_an_unscored_row(tmp_path):
    output_directory = write_post_results(tmp_path)
    rows = [(f"{tmp_path}/photos/{name}", "ox") for name in ("untagged.jpg", "dog1.jpg")]
    features = tables.read_table(str(output_directory / "features/resnet"), ["uri", "label"])
    rows += [row for row in count_rows(features, "uri", "label") if row[1]]
    write_table(output_directory / "features/resnet", "uri label", rows)
    lines = "add,ox,,untagged.jpg", "retag,dog,cat,dog1.jpg", "add,dog,,dog1.jpg"
    write_decision_lines(output_directory, *lines)
    rows = synvis.open_results(output_directory).training_set()
    assert {
        *[("untagged.jpg", "ox", "ox"), ("dog1.jpg", "cat", "dog"), ("dog1.jpg", "dog", None)]
    } <= set(count_rows(rows.kept, "path", "label", "tag"))
    assert count_rows(rows.dropped, "tag", "reason")["ox", "not scored"] == 1


def test_a_label_that_was_scored_under_two_spellings_is_one_row(tmp_path):
    write_dataset(tmp_path, generate_dataset(random.Random(0)))
    write_table(tmp_path / "features/resnet", "uri label", [("/a", "Cat"), ("/b", "cat")])
    write_table(tmp_path / "features/images", "uri split", [("/a", "test"), ("/b", "test")])
    rows = [(uri, tag, 0.9, False) for uri in ("/a", "/b") for tag in ("CAT", "cat")]
    write_table(tmp_path / "synsets/image_scores", "uri tag score noise", rows)
    rows = synvis.open_results(tmp_path).training_set()
    assert count_rows(rows.kept, "uri", "tag") == {("/a", "Cat"): 1, ("/b", "cat"): 1}
    assert not len(rows.dropped)


@pytest.mark.parametrize("name", ["clean.csv", "clean.parquet"])
def test_a_manifest_of_an_earlier_release_can_be_overwritten(tmp_path, name):
    output_directory = write_post_results(tmp_path)
    table = synvis.open_results(output_directory).training_set().kept.drop_columns("tag")
    serialize = files.serialize_csv if name.endswith("csv") else files.serialize_parquet
    (tmp_path / name).write_bytes(serialize(table))
    target = run_export(output_directory, "manifest", name, "--overwrite")
    assert "tag" in (pd.read_csv if name.endswith("csv") else pd.read_parquet)(target)


def test_a_file_listed_for_training_and_test_is_a_test_image(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        write_test_file(tmp_path / name, "x")
    text = "path,label,split\na.jpg,cat,train\nb.jpg,cat,train\na.jpg,cat,test\n"
    source = Source(str(write_test_file(tmp_path / "rows.csv", text)))
    images = list_corpus([source], ListingContext()).images
    assert count_rows(images, "path", "split") == {("a.jpg", "test"): 1, ("b.jpg", "train"): 1}
