import numpy as np
import pytest
from scipy.spatial.distance import cdist

import synvis
from tests.support.helpers import generate_ternary


def test_visual_distance_matches_scipy_for_all_input_shapes():
    a, b = generate_ternary((5, 70)), generate_ternary((3, 70), 1)
    expected = cdist(a == 1, b == 1, "jaccard")
    np.testing.assert_allclose(synvis.visual_distance(a, b.tolist()), expected, atol=1e-6)
    np.testing.assert_allclose(
        synvis.visual_distance(a[0], b.astype(float)), expected[0], atol=1e-6
    )
    assert float(synvis.visual_distance(a[1], b[2])) == pytest.approx(expected[1, 2])
    assert not synvis.visual_distance(a).diagonal().any()
    assert synvis.representative([[1, 1, -1], [1, 0, -1]]).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: synvis.visual_distance([0.5, 1]), "must be -1, 0 or 1"),
        (lambda: synvis.visual_distance([1, 0], [1, 0, 0]), "mixed lengths"),
        (lambda: synvis.visual_distance([[1, 0], [1]]), "mixed lengths"),
        (lambda: synvis.resnet_features("one.jpg"), "a list of images"),
        (lambda: synvis.fne_features(["one.jpg"]), "give `statistics`"),
        (lambda: synvis.load_model().group("cat"), "a list of tags"),
        (lambda: synvis.load_model().group(["cat", None]), "only text"),
        (lambda: synvis.load_model("absent"), "does not exist"),
    ],
)
def test_invalid_input_raises_synvis_error(call, message):
    with pytest.raises(synvis.SynvisError, match=message):
        call()


def test_default_model_does_not_merge_class_ids():
    class_ids = ["n02084071", "n02084072", "n02084732", "101", "1010", "crane.n.04", "crane.n.05"]
    synsets = synvis.load_model().group(["#CarCrash", "car crashes", "violin", *class_ids])
    assert sorted(synsets[0]) == ["#CarCrash", "car crashes"] and len(synsets) == 9
