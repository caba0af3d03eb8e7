"""Each grid's answers, sent to the server and checked against the training set."""

import random
from urllib.parse import urlencode

import numpy as np
import pytest

from synvis.report.catalog import Catalog
from synvis.report.grid_base import find_common_runs
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import Decision, Decisions
from synvis.review.queues import find_non_visual_tags
from synvis.review.training_options import TrainingSetOptions
from synvis.review.training_set import build_training_set
from tests.support.edge_case_results import SCRIPT_TAG
from tests.support.grid_results import FLAG_COUNT, TAGS, write_grid_results
from tests.support.review_server import request_json, serve_in_thread


class GridClient:
    def __init__(self, output_directory, url):
        self.stored, self.url = StoredResults(Outputs(str(output_directory))), url

    def get_json(self, route, **query):
        status, body = request_json(self.url, f"{route}?{urlencode(query)}")
        assert status == 200, body
        return body

    def list_items(self, kind, **query):
        """Return each item as its file names, followed by its tags."""
        uris = self.stored.images.uris.to_pylist()
        return [
            (*(uris[image].rpartition("/")[2] for image in item.get("images", ())), *item["tags"])
            for item in self.get_json("grid/items", kind=kind, start=0, count=999, **query)["items"]
        ]

    def post_selection(self, kind, ranges, answer, rest=None, query=(), **fields):
        query = dict(query, kind=kind)
        body = {"digest": self.get_json("grid", **query)["digest"], "ranges": ranges}
        body |= query | {"answer": answer, "rest": rest} | fields
        return request_json(self.url, "grid/decide", body)

    def save_selection(self, *args, **fields):
        status, body = self.post_selection(*args, **fields)
        assert status == 200, body
        return body

    def read_results(self):
        return CorrectedResults(self.stored)

    def export_rows(self, **options):
        """Return the (file name, label) of each kept row, under the decisions in the file."""
        kept = build_training_set(self.read_results(), TrainingSetOptions(**options)).kept
        return {(row["path"], row["label"]) for row in kept.to_pylist()}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return write_grid_results(tmp_path_factory.mktemp("grids"))


@pytest.fixture
def client(output_directory):
    (output_directory / "decisions.csv").unlink(missing_ok=True)
    with serve_in_thread(output_directory) as url:
        yield GridClient(output_directory, url)


def test_selected_rows_are_kept_and_the_rest_dropped_in_one_batch(client):
    query, before = {"tag": "cat"}, client.export_rows(min_score=0)
    assert client.list_items("noise", **query) == [(f"flag{n}", "cat") for n in range(FLAG_COUNT)]
    saved = client.save_selection("noise", [[1, 3], [150, 151]], "yes", "no", query)
    assert saved["count"] == FLAG_COUNT and not client.list_items("noise", **query)
    dropped_rows = {(f"flag{n}", "cat") for n in range(FLAG_COUNT) if n not in (1, 2, 150)}
    assert client.export_rows(min_score=0) == before - dropped_rows
    assert ("flag150", "cat") in client.export_rows()
    assert request_json(client.url, "undo", {"batch": saved["batch"]})[0] == 200
    assert client.export_rows(min_score=0) == before


def test_retag_uses_the_suggestion_or_a_chosen_tag(client):
    before = client.export_rows()
    assert client.save_selection("noise", [[0, 4]], "suggested")["count"] == 2
    assert client.list_items("noise")[:2] == [("flag0", "cat"), ("flag2", "cat")]
    client.save_selection("noise", [[0, 1]], "retag", newTag="pug")
    assert client.export_rows() - before == {("flag1", "dog"), ("flag3", "dog"), ("flag0", "pug")}
    assert client.list_items("tag", tag="dog")[:2] == [("flag1", "dog"), ("flag3", "dog")]
    client.save_selection("tag", [[0, 1]], "yes", query={"tag": "dog"})
    client.save_selection("tag", [[1, 2]], "no", query={"tag": "dog"})
    assert client.export_rows() - before == {("flag1", "dog"), ("flag0", "pug")}


def test_rest_skips_protected_and_decided_rows(client):
    query = {"tag": "dog"}
    client.save_selection("noise", [[0, 1]], "yes", "no", query)
    assert client.list_items("noise", **query) == [("dog_test", "dog")]
    assert client.save_selection("tag", [], "yes", "no", query)["count"] == 1
    dog_paths = {path for path, label in client.export_rows() if label == "dog"}
    assert dog_paths == {"dog0", "dog_test", "dog_fits"}
    client.save_selection("noise", [[0, 1]], "no", query=query)
    assert ("dog_test", "dog") not in client.export_rows()


def test_quality_answers_decide_the_whole_image(client):
    paths = [item[0] for item in client.list_items("quality")]
    assert paths == ["blank", "blurrier", "blurry", "untagged"]
    assert client.list_items("quality", issue="blurry", tag="kitty") == [("blurry", "kitty")]
    before = client.export_rows()
    client.save_selection("quality", [[0, 1], [2, 3]], "yes", "no")
    # The blank image's other tag is noise, and stays flagged.
    expected = before - {("blurrier", "puppy"), ("blurrier", "mood")} | {("blank", "pug")}
    assert client.export_rows() == client.export_rows(drop_issues=("blank", "blurry")) == expected
    assert client.list_items("quality") == [("untagged",)]


def test_label_suggestions_are_added_or_never_offered_again(client):
    expected = [("untagged", "cat"), ("cat2", "dog"), ("dog_fits", "pug")]
    assert client.list_items("label_suggestions") == expected
    before = client.export_rows()
    client.save_selection("label_suggestions", [[1, 2]], "no", "yes")
    assert client.export_rows(add_suggestions=0) == before | {("untagged", "cat")}
    assert client.export_rows() == before | {("untagged", "cat")}
    assert client.list_items("label_suggestions") == [("dog_fits", "pug")]
    assert ("cat2", "dog") not in client.list_items("tag", tag="dog")


def test_keep_tag_overrides_min_visualness(client):
    assert client.list_items("non_visual") == [("love",), ("mood",), ("cute",)]
    assert ("cat0", "love") not in client.export_rows(min_visualness=0.25)
    before = client.export_rows()
    client.save_selection("non_visual", [[0, 1]], "yes", "no")
    expected = before - {("blurrier", "mood")}
    assert client.export_rows() == client.export_rows(min_visualness=0.25) == expected
    assert find_non_visual_tags(client.read_results())["tag"].to_pylist() == ["cute"]


def test_parents_are_confirmed_or_removed(client):
    assert client.list_items("parents") == [("puppy", "dog"), ("love", "mood"), ("pug", "dog")]
    assert client.list_items("parents", tag="dog") == [("puppy", "dog"), ("pug", "dog")]
    client.save_selection("parents", [[0, 1]], "yes", "no")
    assert not client.list_items("parents")
    assert {("blurrier", "dog"), ("cat0", "love")} <= client.export_rows(roll_up=2)


def test_parent_queue_has_the_predicted_relations_of_the_hierarchy(client):
    rng, stored = random.Random(0), client.stored
    for _ in range(60):
        child, parent = rng.sample(["pug", "dog", "puppy", "love", "mood"], 2)
        lines = [Decision("merge", *rng.sample(TAGS[2:8], 2)) for _ in range(rng.randrange(3))]
        lines.append(Decision("parent", child, rng.choice([parent, ""])))
        results = CorrectedResults(stored, Decisions(lines))
        relations = {r for tag in TAGS for r in results.hierarchy.get_ancestor_relations(tag)}
        items = Catalog(results).get_items("parents", 0, 99)["items"]
        assert {tuple(item) for item in items} == relations & set(stored.relations), lines


def test_rest_never_contradicts_the_selected_merges(client):
    assert client.save_selection("merges", [[0, 2]], "yes", "no")["count"] == 3
    assert {("blurrier", "dog"), ("cat1", "dog"), ("cat0", "love")} <= client.export_rows()
    assert not client.list_items("merges")
    request_json(client.url, "undo", {"batch": 1})
    assert client.save_selection("merges", [[2, 3]], "no", "yes")["count"] == 2
    assert client.list_items("merges") == [("puppy", "dog"), ("hound", "dog")]
    assert {("blurrier", "puppy"), ("cat1", "hound")} <= client.export_rows()


def test_doubtful_merge_is_separated(client):
    assert client.list_items("doubts") == [("kitty", "cat")]
    assert ("blurry", "cat") in client.export_rows()
    client.save_selection("doubts", [[0, 1]], "no")
    assert ("blurry", "kitty") in client.export_rows() and not client.list_items("doubts")


def test_duplicates_and_leaks_are_confirmed_or_rejected(client):
    assert client.list_items("leaks") == [("dog_fits", "leak", "dog", "cute")]
    before = client.export_rows(dedupe=True)
    assert ("cat3", "cat") not in before
    assert client.post_selection("duplicates", [[2, 3]], "no")[0] == 400  # an exact copy
    client.save_selection("duplicates", [[0, 1]], "no", "yes")
    assert client.export_rows(dedupe=True) == before | {("leak", "dog")}
    assert not client.list_items("duplicates") and not client.list_items("leaks")


def test_every_queue_follows_the_tag_filter(client):
    expected = {"noise": 4, "quality": 0, "label_suggestions": 1, "non_visual": 0, "merges": 2}
    expected |= {"doubts": 0, "parents": 2, "duplicates": 1}
    for kind, total in (expected | {"unconfirmed": 1}).items():
        assert client.get_json("items", kind=kind, start=0, count=9, tag="dog")["total"] == total
        assert client.get_json("items", kind=kind, start=0, count=9, tag="none")["total"] == 0
    assert client.get_json("grid/counts", tag="dog")["kinds"] == expected | {"tag": 6, "leaks": 1}
    assert client.get_json("grid/tags", kind="noise") == ["cat", "dog", SCRIPT_TAG]


def test_common_runs_locate_every_retained_key():
    rng = np.random.default_rng(0)
    for _ in range(200):
        old_keys, keys = (np.flatnonzero(rng.random(12) < rng.random()) for _ in range(2))
        keys[3:6] = rng.permutation(keys[3:6])
        runs = find_common_runs(old_keys, keys)
        pairs = [[a + offset, b + offset] for a, b, length in runs for offset in range(length)]
        assert pairs == np.argwhere(old_keys[:, None] == keys).tolist()


def test_stale_or_invalid_selection_saves_nothing(client):
    digest = client.get_json("grid", kind="noise")["digest"]
    client.save_selection("noise", [[2, 5]], "no")
    assert client.get_json("grid", kind="noise", previous=digest)["runs"] == [
        [0, 0, 2],
        [5, 2, 200],
    ]
    for ranges, answer, fields, message in [
        ([[2, 3]], "no", {"digest": digest}, "the list has changed"),
        ([[0, 999]], "no", {}, "within 0 to 202"),
        ([[-1, 2]], "no", {}, "within 0 to 202"),
        ([["a", 2]], "no", {}, "expected `ranges`"),
        ([[0, 1]], "merge", {}, "`answer` must be"),
        ([[0, 1]], "retag", {}, "`newTag`"),
        ([[0, 1]], "no", {"rest": "no"}, "`rest`"),
        ([[0, 1]], "suggested", {}, "applies to no selected item"),
        ([[0, 1]], "no", {"issue": "ugly"}, "`issue` must be"),
    ]:
        status, body = client.post_selection("noise", ranges, answer, **fields)
        assert status == 400 and message in body["error"], body
    assert len(client.read_results().decisions.lines) == 3
