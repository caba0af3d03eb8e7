"""Reruns of `induce` after its inputs change."""

import json
import shutil

import numpy as np
import pytest

import synvis
from synvis.cli import main
from synvis.jobs.lifecycle import Output
from synvis.models.text_source import TextSource
from synvis.store.vector_cache import get_or_compute_vectors
from tests.support.helpers import read_dataframe, write_feature_directory, write_test_file


def run_induce(output, tags, *flags, filename="tags.txt"):
    """Run on `tags`, and return the kind of each changed tag."""
    tag_file = write_test_file(output.parent / filename, "\n".join(tags.split()))
    main(["induce", "--tags", str(tag_file), "--output", str(output), *map(str, flags)])
    changes = read_dataframe(output / "changes")
    return dict(zip(changes.tag, changes.kind, strict=True))


def test_changes_list_each_kind_and_survive_interrupted_and_skipped_runs(
    tmp_path, monkeypatch, capsys
):
    output, tags = tmp_path / "out", "sofa sofas violin zebra kettle"
    assert run_induce(output, f"{tags} yak") == dict.fromkeys([*tags.split(), "yak"], "new")
    before = read_dataframe(output / "synsets").set_index("tag").synset
    decisions = "merge,zebra,violin,\nseparate,sofa,sofas,\nrename,kettle,teapot,\n"
    write_test_file(output / "decisions.csv", f"action,tag,other,uri\n{decisions}")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Output, "_write_staged_run", lambda *_: 1 / 0)
        run_induce(output, f"{tags} abacus", filename="day2.txt")
    expected = {"abacus": "new", "violin": "merged", "sofas": "split", "kettle": "renamed"}
    expected["yak"] = "removed"
    for _ in range(2):
        assert run_induce(output, f"{tags} abacus", filename="day2.txt") == expected
        assert "1 new, 1 merged, 1 split, 1 renamed, 1 removed" in capsys.readouterr().out
    changes = synvis.open_results(output).changes().to_pydict()
    assert dict(zip(changes["tag"], changes["kind"], strict=True)) == expected
    counts = json.loads((output / "run.json").read_text())["changes"]
    assert counts == dict.fromkeys(expected.values(), 1)
    after = read_dataframe(output / "synsets").set_index("tag").synset
    assert after[["sofa", "zebra", "kettle"]].equals(before[["sofa", "zebra", "kettle"]])
    assert run_induce(tmp_path / "next", "bagel", "--existing", output) == {"bagel": "new"}


@pytest.mark.parametrize("filename", ["tags.txt", "other.txt"])
def test_losing_over_half_of_the_tags_requires_overwrite(tmp_path, filename):
    output = tmp_path / "out"
    run_induce(output, "sofa violin zebra kettle")
    run_json = (output / "run.json").read_text()
    with pytest.raises(SystemExit, match=r"3 of the 4 tags .*--overwrite"):
        run_induce(output, "sofa bagel", filename=filename)
    with pytest.raises(SystemExit, match="made without --threshold"):
        run_induce(output, "sofa violin zebra", "--threshold", 0.5, filename=filename)
    assert (output / "run.json").read_text() == run_json
    assert len(run_induce(output, "sofa bagel", "--overwrite", filename=filename)) == 4
    assert run_induce(output, "sofa") == {"bagel": "removed"}  # exactly half remain


def test_an_update_encodes_only_new_tags_and_equals_a_fresh_run(tmp_path, monkeypatch):
    monkeypatch.setattr("synvis.cleaning.class_model._MAX_CANDIDATE_CLASSES", 3)  # sizes tie
    rng, tags = np.random.default_rng(0), ["abacus", "kettle", "sofa", "sofas", "violin", "zebra"]
    vectors = rng.normal(size=(6, 16)).repeat(12, axis=0) + rng.normal(size=(72, 16))
    labels = np.repeat(tags, 12).tolist()
    flags = "--features", write_feature_directory(tmp_path / "in", labels, vectors, "resnet")
    updated, fresh, encoded_tags = tmp_path / "updated", tmp_path / "fresh", []
    run_induce(updated, " ".join(tags[1:]), *flags)
    run_induce(fresh, " ".join(tags), *flags)
    encode = TextSource._encode_distributed

    def record_tags(source, batch, *arguments):
        encoded_tags.extend(batch)
        return encode(source, batch, *arguments)

    monkeypatch.setattr(TextSource, "_encode_distributed", record_tags)
    assert run_induce(updated, " ".join(tags), *flags) == {"abacus": "new"}
    assert encoded_tags == ["abacus"]
    names = {path.parent.name for path in fresh.glob("*/*.parquet")}
    names -= {"changes", "synsets", "model_synsets"}  # these have synset ids
    assert {"embeddings", "image_scores", "tag_statistics"} <= names
    for name in names:
        assert read_dataframe(updated / name).equals(read_dataframe(fresh / name)), name
    actual, expected = (
        read_dataframe(output / "synsets").set_index("tag").drop(columns="synset").sort_index()
        for output in (updated, fresh)
    )
    assert actual.equals(expected)


def test_tag_vectors_are_cached_by_words_and_encoder_content(tmp_path, monkeypatch):
    encoded_words, directory = [], write_test_file(tmp_path / "a/weights", "1").parent

    def record_words(_, tags, words, device):
        encoded_words.extend(words)
        return np.ones((len(tags), 2), np.float16)

    def encode_words(location, words):
        TextSource((str(location),), cache_directory=str(tmp_path)).encode_tags(["ab"], [words])

    monkeypatch.setattr(TextSource, "_encode_distributed", record_words)
    encode_words(directory, ["ab"])
    encode_words(shutil.copytree(directory, tmp_path / "copy"), ["ab"])
    encode_words(directory, ["a", "b"])
    write_test_file(directory / "weights", "2")
    encode_words(directory, ["a", "b"])
    assert encoded_words == [["ab"], ["a", "b"], ["a", "b"]]


def test_vector_cache_returns_each_keys_vector_and_recovers_from_truncation(tmp_path):
    rng, location = np.random.default_rng(0), tmp_path / "cache.npz"
    for step in range(30):
        values, version = rng.integers(8, size=rng.integers(1, 7)), step // 10
        expected = np.column_stack([values, np.full(len(values), version)])
        keys = list(map(str, values))
        actual = get_or_compute_vectors(str(location), str(version), keys, expected.__getitem__)
        np.testing.assert_array_equal(actual, expected)
        actual = get_or_compute_vectors(str(location), str(version), keys[::-1], None)
        np.testing.assert_array_equal(actual, expected[::-1])
        if step % 7 == 0:
            location.write_bytes(location.read_bytes()[:100])
