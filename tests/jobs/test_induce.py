import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import synvis
from synvis.cli import main
from synvis.clustering.cuts import cut_by_threshold
from synvis.clustering.graph import SimilarityEdges, compute_graph_linkage
from synvis.clustering.scores import compute_clustering_scores
from synvis.models.names import SMALL_ENCODER
from tests.support import synthetic
from tests.support.helpers import read_dataframe, write_feature_directory, write_test_file


def run_induce(output, *flags):
    main(["induce", "--output", str(output), *map(str, flags)])
    return read_dataframe(output / "synsets").set_index("tag")


@pytest.fixture(scope="module")
def trained_directory(local_ray, gensim, tmp_path_factory):
    """A directory with a trained model that was moved, and whose vector file was deleted."""
    files = synthetic.write_synthetic_dataset(tmp_path_factory.mktemp("files"))
    flags = ["--synsets", files / "train.tsv", "--features", files / "features"]
    flags += ["--vectors", files / "vectors.txt", "--output", files / "first"]
    main(["train", *map(str, flags), "--gated-width", "24"])  # on the logical GPU
    (files / "vectors.txt").unlink()
    shutil.move(files / "first", files / "model")
    return files


@pytest.mark.parametrize("method", ["auto", "cosine", "kmeans"])
def test_a_trained_model_groups_unseen_tags(trained_directory, tmp_path, method):
    test = trained_directory / "test.tsv"
    flags = [
        "--model",
        trained_directory / "model",
        "--features",
        trained_directory / "features",
        "--method",
        method,
    ]
    flags += ["--assume-synonyms"] * (method == "auto")
    synsets = run_induce(tmp_path, *flags, "--tags", test, "--gold", test)
    gold = {tag: n for n, line in enumerate(test.read_text().splitlines()) for tag in line.split()}
    ari = adjusted_rand_score(list(gold.values()), synsets.synset[list(gold)])
    assert read_dataframe(tmp_path / "metrics").ari[0] == pytest.approx(ari) and ari > 0.7
    assert (synsets.synset[synsets.name].to_numpy() == synsets.synset).all()
    assert synsets.confidence.dropna().between(0, 1).all()
    assert set(read_dataframe(tmp_path / "embeddings").tag) == gold.keys()
    scores = read_dataframe(tmp_path / "image_scores")
    assert roc_auc_score(scores.uri.str.endswith(("/0", "/1")), -scores.score) > 0.95
    assert {path.suffix for path in (trained_directory / "model").rglob("*.*")} == {
        ".json",
        ".safetensors",
        ".parquet",
    }


def test_new_tags_join_existing_synsets_without_renumbering(trained_directory, tmp_path):
    lines = [line.split() for line in (trained_directory / "test.tsv").read_text().splitlines()]
    model = ["--model", trained_directory / "model", "--features", trained_directory / "features"]
    model += ["--assume-synonyms"]
    old = write_test_file(
        tmp_path / "old.txt", "\n".join(tag for line in lines[2:] for tag in line[1:])
    )
    before = run_induce(tmp_path / "a", *model, "--tags", old)
    after = run_induce(
        tmp_path / "b",
        *model,
        "--tags",
        trained_directory / "test.tsv",
        "--existing",
        tmp_path / "a",
    )
    assert after.loc[before.index, ["synset", "name"]].equals(before[["synset", "name"]])
    assert np.mean([after.synset[line[0]] == after.synset[line[1]] for line in lines]) > 0.8
    assert after.synset[lines[0][0]] > before.synset.max()


def test_features_from_another_backbone_are_rejected(trained_directory, tmp_path):
    other = write_feature_directory(tmp_path / "other", ["a", "b"], np.ones((2, 7)), "resnet")
    with pytest.raises(SystemExit, match=r"width 24, but .* width 7"):
        run_induce(tmp_path / "out", "--model", trained_directory / "model", "--features", other)


@given(seed=st.integers(0, 999), count=st.integers(2, 40), density=st.floats(0.02, 1))
def test_graph_linkage_equals_scipy_on_the_dense_matrix(seed, count, density):
    rng, (a, b) = np.random.default_rng(seed), np.triu_indices(count, 1)
    strength = rng.random(len(a)) * (rng.random(len(a)) < density)
    tree = compute_graph_linkage(
        count, SimilarityEdges(*(part[strength > 0] for part in (a, b, strength)))
    )
    expected = hierarchy.linkage(1 - strength, "average")
    np.testing.assert_allclose(tree[:, 2], expected[:, 2], atol=1e-12)
    assert (
        adjusted_rand_score(
            cut_by_threshold(tree, 0.8), hierarchy.fcluster(expected, 0.8, "distance")
        )
        == 1
    )


def test_pair_metrics_count_pairs():
    scores = compute_clustering_scores(np.array([0, 0, 0, 1, 1]), np.array([0, 0, 1, 1, 2]))
    assert (scores["p"], scores["r"], scores["f"]) == pytest.approx((1 / 2, 1 / 4, 1 / 3))


def test_rerun_preserves_ids_and_names_and_applies_decisions(tmp_path, capsys):
    out, tags = tmp_path / "out", tmp_path / "tags.csv"
    before = run_induce(
        out, "--tags", write_test_file(tags, "tag,count\nsofa,2\nsofas,9\nviolin,1\nzebra,4\nyak,1")
    )
    assert before.name["sofa"] == "sofas"
    write_test_file(
        out / "decisions.csv", "action,tag,other,uri\nmerge,zebra,violin,\nmerge,gone,sofa,\n"
    )
    write_test_file(tags, "tag,count\nsofa,20\nsofas,9\nviolin,1\nzebra,4\nabacus,1")
    after = run_induce(out, "--tags", tags)
    assert after.loc[["sofa", "sofas"], ["synset", "name"]].equals(
        before.loc[["sofa", "sofas"], ["synset", "name"]]
    )
    assert after.synset["zebra"] == after.synset["violin"] == before.synset["zebra"]
    assert after.synset["abacus"] > before.synset.max()
    stdout, stderr = capsys.readouterr()
    assert "1 new, 1 merged, 0 split, 0 renamed, 1 removed" in stdout
    assert "1 decisions are about tags" in stderr

    main(["export", "csv", "--results", str(out), "--output", str(tmp_path / "kept.csv")])
    new_tags = write_test_file(tmp_path / "more.txt", "violins\nbagel")
    joined = run_induce(tmp_path / "next", "--tags", new_tags, "--existing", tmp_path / "kept.csv")
    assert joined.loc[after.index, ["synset", "name"]].equals(after[["synset", "name"]])


def test_training_on_decisions_generalises_to_other_tags(tmp_path):
    nouns = ["apple", "bread", "cheese", "coffee", "garlic", "honey", "lemon", "olive"]
    nouns += ["onion", "pasta", "pepper", "rice", "salmon", "sugar", "tomato", "walnut"]
    tags = write_test_file(
        tmp_path / "tags.txt", "\n".join(nouns + [f"fresh {noun}" for noun in nouns])
    )
    run_induce(tmp_path / "out", "--tags", tags)
    lines = [f"merge,{noun},fresh {noun}," for noun in nouns[:12]]
    write_test_file(tmp_path / "out/decisions.csv", "\n".join(["action,tag,other,uri", *lines]))
    flags = ["--decisions", tmp_path / "out", "--encoders", SMALL_ENCODER]
    main(["train", *map(str, flags), "--output", str(tmp_path / "model")])

    def compute_probabilities(model):
        table = synvis.load_model(model).review(tags.read_text().splitlines(), threshold=0.98)
        return table.to_pandas().set_index("tag").confidence[nouns[12:]]

    assert (compute_probabilities(tmp_path / "model") > compute_probabilities(None).fillna(0)).all()


def test_lookup_places_a_tag_that_the_results_lack(tmp_path, capsys):
    tags = write_test_file(tmp_path / "tags.txt", "sofa\nsofas\nviolin\nred dress\nzebra")
    run_induce(tmp_path / "out", "--tags", tags)
    capsys.readouterr()
    main(["lookup", "synonyms", "couch", "--results", str(tmp_path / "out")])
    assert sorted(line.split()[0] for line in capsys.readouterr().out.splitlines()) == [
        "sofa",
        "sofas",
    ]
    results = synvis.open_results(tmp_path / "out")
    assert results.synonyms("dress") == [] and results.suggestions("dress")[0].tag == "red dress"
    with pytest.raises(synvis.SynvisError, match="unknown tag 'parliament'"):
        results.synonyms("parliament")
