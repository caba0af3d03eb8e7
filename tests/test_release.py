"""Outputs of release 0.1.0 still load, and are valid inputs to the current jobs.

release-0.1.zip contains that release's outputs: `out/` from twelve generated images and stub
networks, and `model/` and `grouped/` from `synthetic.write_synthetic_dataset`.
"""

import zipfile

import pytest
from sklearn.metrics import adjusted_rand_score

import synvis
from synvis.cli import main
from tests.support.helpers import ROOT, read_dataframe


@pytest.fixture
def release_outputs(tmp_path, monkeypatch, local_ray):
    zipfile.ZipFile(ROOT / "tests/release-0.1.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_released_outputs_support_lookups_and_exports(release_outputs):
    results = synvis.open_results("out")
    pairs = read_dataframe("out/distances/distances")
    for label_a, label_b, distance in pairs.itertuples(index=False):
        assert results.distance(label_a, label_b) == pytest.approx(distance)
    assert results.synonyms("cat.n.01") == []
    main(["export", "manifest", "--results", "out", "--output", "clean.parquet"])
    assert len(read_dataframe("clean.parquet")) == 12
    main(["report", "out", "--output", "report.html"])


def test_released_distances_and_correlations_are_reproduced(release_outputs, wn):
    main(["distance", "--features", "out/features", "--output", "distances"])
    main(["compare", "--distances", "out/distances", "--output", "comparison", "--permutations=9"])
    assert read_dataframe("distances/distances").equals(read_dataframe("out/distances/distances"))
    actual, expected = (
        read_dataframe(f"{directory}/correlations").pearson
        for directory in ("comparison", "out/comparison")
    )
    assert actual.tolist() == pytest.approx(expected.tolist())


def test_released_model_groups_tags_and_synset_ids_are_stable(release_outputs):
    flags = ["--model", "model", "--features", "known/features", "--tags", "known/test.tsv"]
    main(["induce", *flags, "--output", "again", "--assume-synonyms"])
    main(["induce", *flags, "--output", "kept", "--existing", "grouped"])
    expected, regrouped, extended = (
        read_dataframe(f"{directory}/synsets").set_index("tag")
        for directory in ("grouped", "again", "kept")
    )
    assert adjusted_rand_score(expected.synset, regrouped.synset[expected.index]) > 0.8
    assert extended.loc[expected.index, ["synset", "name"]].equals(expected[["synset", "name"]])


def test_released_synsets_serve_as_the_previous_run(release_outputs):
    before = read_dataframe("grouped/synsets").set_index("tag").synset
    flags = ["--model", "model", "--features", "known/features", "--tags", "known/test.tsv"]
    main(["induce", *flags, "--output", "grouped"])
    after = read_dataframe("grouped/synsets").set_index("tag").synset[before.index]
    changes = read_dataframe("grouped/changes").query("kind != 'renamed'").set_index("tag")
    assert len(changes) and changes.old_synset.to_dict() == before[after != before].to_dict()
