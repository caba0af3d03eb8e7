"""Label noise detection and label suggestions, on synthetic data with known ground truth."""

import numpy as np
import pytest
from scipy import optimize
from scipy.special import softmax
from sklearn.metrics import f1_score, roc_auc_score

from synvis.cleaning.class_model import ClassModel
from synvis.cleaning.class_pairs import ImageClassPairs
from synvis.cleaning.label_suggestions import estimate_missing_counts
from synvis.cleaning.noise import predict_noise
from synvis.cleaning.noise_config import NoiseConfig
from synvis.cleaning.projection import ProjectedTexts, Projection
from synvis.cli import main
from tests.support.helpers import read_dataframe, write_feature_directory


def create_block_mapper(points):
    return lambda function, *arguments: [function(points, *arguments)]


def run_noise_model(features, images, observed, texts=None, expect_refit=False):
    """Return the predictions and suggestions. Rows of `features` after `images` are unlabelled."""
    pairs, labelled_count = ImageClassPairs.from_indices(images, observed), images[-1] + 1
    parts = [features.astype("f")] * (1 if texts is None else 2)
    projection = Projection.fit([part[:labelled_count] for part in parts])
    points = projection(parts).astype("f")
    texts = None if texts is None else projection.project_texts(texts)
    map_blocks = create_block_mapper(points)
    model = ClassModel.from_blocks(pairs, projection.look_variance, texts, map_blocks)
    model = model.fit_coefficients(points[:labelled_count], pairs)
    return predict_noise(
        pairs, model, create_block_mapper(points[:labelled_count]), map_blocks, expect_refit
    )


def predict_label_noise(features, images, observed, texts=None):
    return run_noise_model(features, images, observed, texts)[0]


def generate_blobs(classes=8, images=640, spread=1.5, seed=0):
    rng = np.random.default_rng(seed)
    true_labels = np.arange(images) % classes
    return rng.normal(size=(classes, 64))[true_labels] + rng.normal(
        0, spread, (images, 64)
    ), true_labels


@pytest.mark.parametrize("noise_rate", [0.05, 0.2, 0.45])
def test_noisy_labels_are_flagged_and_corrected(noise_rate):
    (features, true_labels), rng = generate_blobs(), np.random.default_rng(1)
    is_mislabeled = rng.random(len(true_labels)) < noise_rate
    observed = (true_labels + is_mislabeled * rng.integers(1, 8, len(true_labels))) % 8
    score, noise, suggested = predict_label_noise(features, np.arange(len(true_labels)), observed)
    assert f1_score(is_mislabeled, noise) > 0.9
    assert (suggested == true_labels)[is_mislabeled & noise].mean() > 0.95
    assert (suggested[~noise] < 0).all()
    assert 1 - score.mean() == pytest.approx(is_mislabeled.mean(), abs=0.04)


@pytest.mark.parametrize("seed", range(4))
def test_errors_are_flagged_among_few_separable_classes(seed):
    features, true_labels = generate_blobs(3, 120, spread=1, seed=seed)
    is_mislabeled = np.arange(120) < 12
    predictions = predict_label_noise(features, np.arange(120), (true_labels + is_mislabeled) % 3)
    assert f1_score(is_mislabeled, predictions.is_noise) > 0.85


def test_clean_labels_are_not_flagged_when_classes_overlap():
    for spread in (1.5, 4, 6, 9, 50):
        features, true_labels = generate_blobs(spread=spread)
        assert (
            predict_label_noise(features, np.arange(len(true_labels)), true_labels).is_noise.mean()
            < 0.02
        )


def test_multi_label_noise_is_flagged_without_suggested_class():
    rng = np.random.default_rng(0)
    tags = np.argsort(rng.random((600, 30)), axis=1)[:, :4]
    is_mislabeled = (np.arange(600)[:, None] % 3 == 0) & (np.arange(4) == 3)
    signal = np.where(is_mislabeled[..., None], 0, rng.normal(size=(30, 96))[tags]).sum(axis=1)
    features = signal + rng.normal(size=signal.shape)
    _, noise, suggested = predict_label_noise(features, np.repeat(np.arange(600), 4), tags.ravel())
    assert f1_score(is_mislabeled.ravel(), noise) > 0.85 and (suggested < 0).all()


def test_non_visual_tag_is_not_flagged_at_high_noise_rate():
    (features, true_labels), rng = generate_blobs(images=1200), np.random.default_rng(1)
    observed = np.where(rng.random(1200) < 0.4, rng.integers(0, 8, 1200), true_labels)
    observed[:200] = 8  # like #instagood
    noise = predict_label_noise(features, np.arange(1200), observed).is_noise
    assert (
        noise[:200].mean() < 0.03 and f1_score((observed != true_labels)[200:], noise[200:]) > 0.85
    )


@pytest.mark.parametrize("observed", [[0], [0, 0, 0], [0, 1], [0, 1, 2, 3], [0, 0, 1, 1, 2]])
def test_tiny_dataset_has_no_flagged_images(observed):
    for features in (generate_blobs(images=len(observed))[0], np.ones((len(observed), 5))):
        predictions = predict_label_noise(features, np.arange(len(observed)), np.array(observed))
        assert not predictions.is_noise.any() and (predictions.scores > 0.5).all()


def test_rare_class_that_looks_like_a_frequent_one_keeps_most_images():
    (features, true_labels), rng = generate_blobs(images=1600, spread=2.5), np.random.default_rng(1)
    observed = np.where(rng.random(1600) < 0.1, rng.integers(0, 8, 1600), true_labels)
    observed[np.flatnonzero(true_labels == 0)[:60]] = 8
    is_noise = predict_label_noise(features, np.arange(1600), observed).is_noise
    assert is_noise[observed == 8].mean() < 1 / 3


def test_classes_without_a_second_image_are_not_flagged_without_names():
    features, observed = generate_blobs()
    observed[:100] = 8 + np.arange(100)
    assert not predict_label_noise(features, np.arange(640), observed).is_noise.any()


@pytest.mark.parametrize("class_size", [1, 5])
def test_names_expose_errors_in_a_long_tail(class_size):
    rng, image_count = np.random.default_rng(0), 600
    texts = rng.normal(size=(image_count // class_size, 64))
    true_labels = np.arange(image_count) % len(texts)
    features = texts[true_labels] + rng.normal(size=(image_count, 64))
    if class_size == 1:  # other classes show what the error rate is
        features[300:] = texts[true_labels[300:] % 10 + 300] + rng.normal(size=(300, 64))
        true_labels[300:], texts = true_labels[300:] % 10 + 300, texts[:310]
    observed, shuffled = true_labels.copy(), rng.permutation(image_count)[:60]
    observed[shuffled] = rng.permutation(observed[shuffled])
    _, is_noise, suggested = predict_label_noise(features, np.arange(image_count), observed, texts)
    is_mislabeled = observed != true_labels
    assert f1_score(is_mislabeled[:300], is_noise[:300]) > 0.85
    assert (suggested == true_labels)[is_mislabeled].mean() > 0.8


def test_scores_rank_errors_when_most_labels_are_wrong():
    (features, true_labels), rng = generate_blobs(40, 1200), np.random.default_rng(1)
    observed = np.where(rng.random(1200) < 0.7, rng.integers(0, 40, 1200), true_labels)
    scores = predict_label_noise(features, np.arange(1200), observed).scores
    assert roc_auc_score(observed == true_labels, scores) > 0.95


def test_suggestions_for_unlabelled_images_are_calibrated():
    features, true_labels = generate_blobs(images=2000, spread=3.5)
    _, (images, classes, probabilities) = run_noise_model(
        features, np.arange(1200), true_labels[:1200]
    )
    assert images.min() >= 1200  # one class an image: a labelled image lacks none
    is_right = classes == true_labels[images]
    assert len(set(images)) > 780 and probabilities.mean() == pytest.approx(
        is_right.mean(), abs=0.05
    )
    assert (probabilities > 0.9).sum() > 50 and is_right[probabilities > 0.9].mean() > 0.9


def test_hidden_tags_are_suggested():
    rng = np.random.default_rng(0)
    tags = np.argsort(rng.random((600, 30)), axis=1)[:, :3]
    features = rng.normal(size=(30, 96))[tags].sum(axis=1) + rng.normal(size=(600, 96))
    is_hidden = (np.arange(600)[:, None] % 2 == 0) & (np.arange(3) == 2)
    _, (images, classes, _) = run_noise_model(features, np.nonzero(~is_hidden)[0], tags[~is_hidden])
    actual = set(zip(images.tolist(), classes.tolist(), strict=True))
    expected = set(zip(range(0, 600, 2), tags[is_hidden].tolist(), strict=True))
    assert len(actual & expected) > 0.9 * max(len(actual), len(expected))


def test_missing_counts_match_their_definition():
    counts = np.random.default_rng(0).integers(1, 6, 200)
    expected = [np.mean(counts[counts >= count] - count) for count in range(6)]
    np.testing.assert_allclose(estimate_missing_counts(counts), expected)


def create_random_model():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 9)).astype("f")
    points[:, :6] -= points[:, :6].mean(axis=0)
    pairs = ImageClassPairs.from_indices(
        *np.nonzero((rng.random((30, 5)) < 0.2) | np.tile(np.eye(5) > 0, (6, 1)))
    )
    arguments = (
        rng.random(6).astype("f"),
        ProjectedTexts(rng.normal(size=(5, 3)).astype("f"), *rng.random((2, 5), "f")),
    )
    return points, pairs, ClassModel.from_blocks(pairs, *arguments, create_block_mapper(points))


def test_posteriors_match_a_literal_leave_one_out_softmax():
    points, pairs, model = create_random_model()
    likelihoods = model.compute_likelihoods(model.compute_terms(points, pairs))
    _, given, actual = model.compute_posteriors(likelihoods, pairs.classes)
    actual[pairs[:2]] = given
    looks, is_given = points[:, :6], np.zeros((30, 5), bool)
    is_given[pairs[:2]] = True
    for image in range(30):
        z_scores = model.texts.vectors @ points[image, 6:]
        logits = z_scores * model.texts.stds + model.texts.means + np.arcsinh(z_scores)
        logits += np.log(is_given.sum(axis=0))
        for index, members in enumerate(is_given.T):
            others = (np.arange(30) != image) | ~members[image]
            direction = (members & others) @ (looks - looks[others].mean(axis=0))
            z_score = looks[image] @ direction / np.sqrt(direction**2 @ model.look_variance)
            logits[index] += z_score + np.arcsinh(z_score)
        np.testing.assert_allclose(actual[image], softmax(logits), atol=1e-4)


@pytest.mark.parametrize("max_candidates", [5, 3])
def test_analytic_gradient_matches_finite_differences(monkeypatch, max_candidates):
    monkeypatch.setattr("synvis.cleaning.class_model._MAX_CANDIDATE_CLASSES", max_candidates)
    points, pairs, model = create_random_model()
    terms, parameters = model.compute_terms(points, pairs), np.array([-1, 0.3, 1.5, 0.4, 0.7])
    expected = optimize.approx_fprime(parameters, lambda v: model.compute_loss(terms, v)[0], 1e-3)
    np.testing.assert_allclose(model.compute_loss(terms, parameters)[1], expected, atol=2e-3)


def compute_image_scores(features, output):
    main(["induce", "--features", str(features), "--output", str(output)])
    return read_dataframe(output / "image_scores").set_index(["uri", "tag"]).sort_index()


def test_image_scores_are_invariant_to_row_order_and_layout(local_ray, tmp_path, monkeypatch):
    (features, true_labels), names = (
        generate_blobs(4, 400),
        np.array(["anchor", "bagel", "violin", "zebra"]),
    )
    observed = np.where(np.arange(400) < 20, (true_labels + 1) % 4, true_labels)
    uris, order = (
        np.array([f"{n}.jpg" for n in range(400)]),
        np.random.default_rng(0).permutation(400),
    )
    write_feature_directory(tmp_path / "a", names[observed], features, "resnet", list(uris))
    expected = compute_image_scores(tmp_path / "a", tmp_path / "first")
    flagged = expected[expected.noise].reset_index().set_index("uri").suggested_tag
    assert len(expected) == 400 and len(flagged) < 24
    assert (flagged.reindex(uris[:20]) == names[true_labels[:20]]).mean() >= 0.9

    monkeypatch.setattr("synvis.store.feature_table._VALUES_PER_TASK", 64 * 100)
    shuffled = names[observed[order]], features[order], "resnet", list(uris[order])
    write_feature_directory(tmp_path / "b", *shuffled, row_group_size=50)
    actual = compute_image_scores(tmp_path / "b", tmp_path / "second")
    np.testing.assert_allclose(actual.score, expected.score, atol=0.01)

    (tmp_path / "arrays").mkdir()
    for index, name in enumerate(names):
        np.save(tmp_path / f"arrays/{name}.npy", features[observed == index])
    actual = compute_image_scores(tmp_path / "arrays", tmp_path / "third")
    np.testing.assert_allclose(np.sort(actual.score), np.sort(expected.score), atol=0.05)


def test_duplicates_of_mislabeled_image_are_all_flagged(tmp_path):
    (features, true_labels), names = (
        generate_blobs(4, 120),
        np.array(["anchor", "bagel", "violin", "zebra"]),
    )
    duplicate_features = np.random.default_rng(0).normal(features[1], 0.01, (40, 64))
    labels = [*names[true_labels], *["anchor"] * 40]
    write_feature_directory(
        tmp_path / "in", labels, np.vstack([features, duplicate_features]), "resnet"
    )
    duplicate_uris = [f"{index}.jpg" for index in range(120, 160)]
    (tmp_path / "in/duplicates").mkdir()
    table = read_dataframe(tmp_path / "in/resnet")[["uri"]][120:]
    table.assign(group=0, kept=table.uri == duplicate_uris[5]).to_parquet(
        tmp_path / "in/duplicates/0.parquet"
    )
    scores = compute_image_scores(tmp_path / "in", tmp_path / "out")
    assert scores.loc[duplicate_uris].noise.all() and scores.noise.sum() < 43


@pytest.mark.parametrize("refit_rate", [0, 1])
def test_induce_suggests_labels_for_unlabelled_images(tmp_path, monkeypatch, refit_rate):
    monkeypatch.setattr("synvis.cleaning.noise.CONFIG", NoiseConfig(refit_rate=refit_rate))
    (features, true_labels), names = generate_blobs(4, 160), ["anchor", "bagel", "violin", "zebra"]
    labels = [None if n % 5 == 0 else names[label] for n, label in enumerate(true_labels)]
    write_feature_directory(tmp_path / "in", labels, features, "resnet")
    assert len(compute_image_scores(tmp_path / "in", tmp_path / "out")) == 128
    suggestions = read_dataframe(tmp_path / "out/label_suggestions")
    assert list(suggestions) == ["uri", "tag", "probability"]
    actual = suggestions[suggestions.probability > 0.5].set_index("uri").tag.to_dict()
    assert actual == {f"{n}.jpg": names[true_labels[n]] for n in range(0, 160, 5)}


@pytest.mark.parametrize("error_rate", [0.05, 0.5])
def test_expecting_a_refit_changes_no_result(error_rate):
    rng, classes = np.random.default_rng(0), np.arange(700) % 5
    features = 2 * rng.normal(size=(5, 16))[classes] + rng.normal(size=(700, 16))
    observed = np.where(rng.random(700) < error_rate, rng.integers(5, size=700), classes)[:600]
    actual, expected = (
        run_noise_model(features, np.arange(600), observed, expect_refit=flag)
        for flag in (True, False)
    )
    assert expected[0].is_noise.any() and len(expected[1].images)
    np.testing.assert_equal(actual, expected)
