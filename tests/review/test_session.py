"""Batches, concurrent tabs and external edits of decisions.csv, through the review server."""

import collections
import csv
import dataclasses
import gzip
import random
from types import SimpleNamespace

import numpy as np
import pytest

from synvis.errors import SynvisError
from synvis.report.catalog import Catalog
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review import file_edits
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import Decision, read_decisions
from synvis.review.session import ReviewSession
from synvis.review.training_options import TrainingSetOptions
from synvis.review.training_set import build_training_set
from synvis.store import tables
from tests.support.edge_case_results import POSTS, write_decision_lines, write_post_results
from tests.support.review_server import request_json, serve_in_thread

SUGGESTED_ROWS = [("dog1.jpg", "Dog"), ("untagged.jpg", "cat")]
PATHS = [*dict.fromkeys(path for path, *_ in POSTS), "untagged.jpg"]
# Few images and tags, so that answers often collide.
ANSWERED_PATHS = ["cat0.jpg", "cat1.png", "dog0.jpg", "dog1.jpg", "untagged.jpg"]
ANSWERED_TAGS = ["cat", "kitty", "dog", "Dog", "../up", "new;1", '=new\n"2"']


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = write_post_results(tmp_path_factory.mktemp("session"))
    rows = [
        {"uri": f"{directory.parent}/photos/{path}", "tag": tag, "probability": 0.9}
        for path, tag in SUGGESTED_ROWS
    ]
    tables.write_rows(f"{directory}/synsets/label_suggestions", rows)
    return directory, StoredResults(Outputs(str(directory)))


@pytest.fixture
def output_directory(stored):
    (stored[0] / "decisions.csv").unlink(missing_ok=True)
    return stored[0]


@pytest.fixture
def url(output_directory):
    with serve_in_thread(output_directory) as server_url:
        yield server_url


def post_lines(url, *lines, **fields):
    return request_json(url, "decide", {"decisions": [line.split(",") for line in lines], **fields})


def read_saved_lines(output_directory):
    return [line[:4] for line in read_decisions(f"{output_directory}/synsets").lines]


def compute_expected_rows(lines):
    """Return {path: [[input tag, tag, status]]} after `lines`, and the row of each line or None."""
    rows_by_path, line_rows = {path: [] for path in PATHS}, []
    for path, tag, _, _, suggested_tag in POSTS:
        rows_by_path[path].append([tag, tag, "noise" if suggested_tag else "fits"])
    for action, tag, other, uri in lines:
        rows = rows_by_path[path := uri.rpartition("/")[2]]
        patterns = [(tag, tag), *[(tag, None)] * (action != "add"), (None, tag)]
        candidates = (
            [r for r in rows if input_tag in (None, r[0]) and current_tag in (None, r[1])]
            for input_tag, current_tag in patterns
        )
        matches = next(filter(None, candidates), [])
        if not matches and (action == "add" or (path, tag) in SUGGESTED_ROWS):
            rows += (matches := [[tag, tag, "fits"]])
        for row in matches:
            row[1:] = other or tag, action
        line_rows.append((path, matches[0][0]) if matches else None)
    return rows_by_path, line_rows


def get_target(line):
    return line[1], line[3]


def get_outcome(line):
    return None if line[0] == "drop" else line[2] or line[1]


class ReviewModel:
    """The expected file, as entries with a `line`, its `batch`, and the tabs that have seen it."""

    def __init__(self, rng, output_directory):
        self.rng, self.output_directory, self.entries = rng, output_directory, []
        self.outcome_counts = collections.Counter()

    @property
    def lines(self):
        return [entry.line for entry in self.entries]

    def start_server(self, url):
        self.url, self.erased = url, []
        self.tabs = [SimpleNamespace(version=0, batches=[]) for _ in range(2)]
        for entry in self.entries:
            entry.batch, entry.seen_by = 0, {0, 1}

    def refresh_tab(self, tab_index):
        self.tabs[tab_index].version = request_json(self.url, "state")[1]["version"]
        for entry in self.entries:
            entry.seen_by.add(tab_index)

    def generate_line(self):
        rng, path = self.rng, self.rng.choice(ANSWERED_PATHS)
        row_tags = [tag for row in compute_expected_rows(self.lines)[0][path] for tag in row[:2]]
        action = rng.choice(["keep", "drop", "retag", "retag", "add"])
        use_any_tag = action == "add" or not row_tags or rng.random() < 0.1
        tag = rng.choice(ANSWERED_TAGS if use_any_tag else row_tags)
        uri = rng.choice([path, f"{self.output_directory.parent}/photos/{path}"])
        return action, tag, rng.choice(ANSWERED_TAGS) * (action == "retag"), uri

    def predict_status(self, new_lines, tab_index):
        count, rows = len(self.entries), compute_expected_rows(self.lines + new_lines)[1]
        unseen_outcomes = {
            row: get_outcome(entry.line)
            for entry, row in zip(self.entries, rows, strict=False)
            if row and tab_index is not None and tab_index not in entry.seen_by
        }
        new_rows = list(zip(new_lines, rows[count:], strict=True))
        if any(unseen_outcomes.get(row, get_outcome(d)) != get_outcome(d) for d, row in new_rows):
            return 409
        return 200 if all({get_target(line): row for line, row in new_rows}.values()) else 400

    def save_batch(self, tab_index):
        tab = self.tabs[tab_index]
        lines = [self.generate_line() for _ in range(self.rng.choice([1, 1, 4]))]
        body = {"decisions": lines, "version": tab.version, "requestId": str(self.rng.random())}
        expected_status = self.predict_status(lines, tab_index)
        status, response = request_json(self.url, "decide", body)
        assert status == expected_status, response
        self.outcome_counts[f"save {status}"] += 1
        if status == 200:
            assert request_json(self.url, "decide", body) == (200, response)
            batch = response["batch"]
            self.entries += [SimpleNamespace(line=d, batch=batch, seen_by=set()) for d in lines]
            tab.batches.append(batch)
        if status != 400:
            self.refresh_tab(tab_index)

    def undo_batch(self, tab_index):
        if batches := self.tabs[tab_index].batches:
            batch = batches.pop()
            retained = [entry for entry in self.entries if entry.batch != batch]
            status, _ = request_json(self.url, "undo", {"batch": batch})
            assert status == (200 if len(retained) < len(self.entries) else 400)
            self.outcome_counts[f"undo {status}"] += 1
            if status == 200:
                self.entries, self.erased = retained, [e for e in self.erased if e.batch != batch]

    def undo_line(self, _):
        if self.entries:
            start = self.rng.randrange(len(self.entries))
            (item,) = request_json(self.url, f"decisions?start={start}&count=1")[1]["items"]
            assert tuple(item["decision"]) == self.entries.pop(-1 - start).line
            assert request_json(self.url, "undo", item | {"batch": None})[0] == 200

    def edit_file(self, _):
        """Delete all copies of some lines and append a new one, in another CSV dialect."""
        rng, old_effective = self.rng, self.list_effective_entries()
        deleted_lines = rng.sample(self.lines, min(rng.randrange(3), len(self.entries)))
        new_line = self.generate_line()
        is_new = new_line not in [entry.line for entry in self.entries + self.erased]
        erased = [entry for entry in self.entries if entry.line in deleted_lines and entry.batch]
        self.erased = sorted(erased + self.erased, key=lambda entry: entry.batch)
        self.entries = [entry for entry in self.entries if entry.line not in deleted_lines]
        # A line that equals an erased answer is that answer's only copy, which stays erased.
        self.entries += [SimpleNamespace(line=new_line, batch=0, seen_by=set())] * is_new
        for entry in self.list_effective_entries():
            if not any(entry is other for other in old_effective):
                entry.seen_by = set()
        encoding, path = rng.choice(["utf-8", "utf-8-sig"]), self.output_directory / "edited.csv"
        with open(path, "w", encoding=encoding, newline="") as file:
            writer = csv.writer(file, delimiter=rng.choice(",;\t"))
            writer.writerow(["note", "action", "tag", "other", "uri"])
            writer.writerows(["checked", *line] for line in self.lines)
        path.replace(self.output_directory / "decisions.csv")

    def list_effective_entries(self):
        return list({get_target(entry.line): entry for entry in self.entries}.values())

    def list_restorable_entries(self):
        batches = {get_target(entry.line): entry.batch for entry in self.entries}
        return [e for e in self.erased if batches.get(get_target(e.line), 0) < e.batch]

    def resolve_erased(self, _):
        entries, route = (
            self.list_restorable_entries(),
            self.rng.choice(["restore"] * 3 + ["dismiss"]),
        )
        assert request_json(self.url, route, {})[0] == 200
        if route == "restore" and entries:
            self.outcome_counts["restore"] += 1
            self.entries += [SimpleNamespace(**vars(e) | {"seen_by": set()}) for e in entries]
        self.erased = []

    def assert_state(self, stored):
        erased = request_json(self.url, "state")[1]["erased"] or {"count": 0}
        assert erased["count"] == len(self.list_restorable_entries())
        assert read_saved_lines(self.output_directory) == self.lines
        expected_rows, line_rows = compute_expected_rows(self.lines)
        fresh_results, served_rows = CorrectedResults(stored), {}
        for image, record in enumerate(Catalog(fresh_results).get_image_records(range(len(PATHS)))):
            assert request_json(self.url, f"image?image={image}")[1] == record
            rows = [[input_tag, tag, status] for _, status, input_tag, tag, _ in record[2]]
            served_rows[record[0].rpartition("/")[2]] = rows
        assert served_rows == expected_rows
        row_by_target = dict(zip(map(get_target, self.lines), line_rows, strict=True))
        counts = request_json(self.url, "counts")[1]
        assert counts["decisions"] == len(row_by_target)
        assert counts["idle"] == list(row_by_target.values()).count(None)
        kept = build_training_set(fresh_results, TrainingSetOptions()).kept.to_pylist()
        kept_rows = {(row["uri"].rpartition("/")[2], row["label"]) for row in kept}
        assert {row for row in kept_rows if row[0] in ANSWERED_PATHS} == {
            (path, "cat" if tag == "kitty" else tag)
            for path in ANSWERED_PATHS
            for _, tag, status in expected_rows[path]
            if status not in ("noise", "drop")
            and path != "cat0.jpg"  # it leaks into the test split
        }


@pytest.mark.parametrize("seed", [0])
def test_random_actions_match_the_model(stored, output_directory, seed):
    model = ReviewModel(rng := random.Random(seed), output_directory)
    steps = [model.save_batch] * 7 + [model.undo_batch, model.edit_file] * 2
    steps += [model.undo_line, model.resolve_erased, model.resolve_erased, model.refresh_tab]
    for _ in range(2):
        with serve_in_thread(output_directory) as url:
            model.start_server(url)
            for _ in range(35):
                rng.choice(steps)(rng.randrange(2))
                model.assert_state(stored[1])
    assert model.outcome_counts.keys() >= {"save 200", "save 409", "undo 200", "restore"}


def test_incremental_rows_equal_a_fresh_read(stored, output_directory):
    session, rng, batches = ReviewSession(stored[1]), random.Random(0), []
    for _ in range(40):
        path, tag = rng.choice(PATHS), rng.choice(ANSWERED_TAGS)
        lines = [Decision("add", tag, "", path), Decision("retag", tag, rng.choice("xyz"), path)]
        batches.append(session.add_decisions(lines[: rng.randint(1, 2)])["batch"])
        if rng.random() < 0.4:
            session.undo_batch(batches.pop(rng.randrange(len(batches))))
        actual, expected = session.results, CorrectedResults(stored[1])
        assert actual.decisions.effective == expected.decisions.effective
        for field in dataclasses.fields(expected.images):
            values = (np.asarray(getattr(r.images, field.name)) for r in (actual, expected))
            np.testing.assert_array_equal(*values)


def test_drop_on_a_retagged_row_keeps_the_other_row_of_that_tag(url):
    def get_rows():
        return [row[1:4] for row in request_json(url, "image?image=1")[1][2]]

    post_lines(url, "retag,../up,cat,cat1.png", "drop,../up,,cat1.png")
    assert get_rows() == [["fits", "cat", "cat"], ["drop", "../up", "../up"]]
    post_lines(url, "retag,../up,cat,cat1.png", "drop,cat,,cat1.png")
    assert get_rows() == [["drop", "cat", "cat"], ["retag", "../up", "cat"]]


@pytest.mark.parametrize(
    ("unseen_line", "line", "expected_status"),
    [
        ("merge,dog,train,", "separate,train,dog,", 409),
        ("merge,dog,train,", "merge,dog,cat,", 200),
        ("rename,cat,Feline,", "rename,kitty,Puss,", 409),
        ("drop_tag,TRAIN,,", "keep_tag,train,,", 409),
        ("distinct,,,twin.jpg", "duplicate,,dog1.jpg,twin.jpg", 409),
        ("retag,cat,dog,dog0.jpg", "drop,dog,,dog0.jpg", 409),
        ("drop,cat,,dog0.jpg", "drop,cat,,dog0.jpg", 200),
        ("drop,cat,,cat0.jpg", "keep,kitty,,cat0.jpg", 200),
    ],
)
def test_answer_does_not_override_an_unseen_line(
    output_directory, url, unseen_line, line, expected_status
):
    write_decision_lines(output_directory, unseen_line)
    status, response = post_lines(url, line, version=0)
    assert status == expected_status
    if status == 409:
        assert "line 2" in response["error"] and len(read_saved_lines(output_directory)) == 1
        assert post_lines(url, line, version=1)[0] == 200


@pytest.mark.parametrize(
    ("invalid_line", "message"),
    [("join,a,b,", "line 3: 'join'"), ('keep,"cat', "line 3"), ("rename,dog,train,", "line 3")],
)
def test_invalid_file_keeps_the_last_valid_state(output_directory, url, invalid_line, message):
    batch = post_lines(url, "drop_tag,dog,,")[1]["batch"]
    write_decision_lines(output_directory, "drop_tag,dog,,", invalid_line)
    content = (output_directory / "decisions.csv").read_bytes()
    assert message in request_json(url, "state")[1]["problem"]
    assert request_json(url, "counts")[1]["decisions"] == 1
    for status, body in (
        post_lines(url, "drop_tag,cat,,"),
        request_json(url, "undo", {"batch": batch}),
    ):
        assert status == 400 and message in body["error"]
    assert (output_directory / "decisions.csv").read_bytes() == content
    write_decision_lines(output_directory, "drop_tag,dog,,")
    assert request_json(url, "state")[1] == {"version": 1, "problem": None, "erased": None}
    assert request_json(url, "undo", {"batch": batch})[0] == 200


def test_utf16_file_is_reported_and_not_modified(output_directory, url):
    (path := output_directory / "decisions.csv").write_text("action,tag\n", "utf-16")
    status, response = post_lines(url, "drop_tag,cat,,")
    assert status == 400 and "save it as UTF-8" in response["error"]
    assert path.read_text("utf-16") == "action,tag\n"


def test_erased_answers_are_restored_or_rejoin_their_batch(output_directory, url):
    batch = post_lines(url, "drop_tag,dog,,", "drop_tag,cat,,")[1]["batch"]
    write_decision_lines(output_directory, "keep_tag,dog,,")
    expected = {"count": 2, "first": ["drop_tag", "dog", "", ""], "overrides": 1}
    assert request_json(url, "state")[1]["erased"] == expected
    write_decision_lines(output_directory, "keep_tag,dog,,", "drop_tag,cat,,")
    assert request_json(url, "restore", {"version": 2})[0] == 409
    assert request_json(url, "restore", {"version": 3})[1]["erased"] is None
    assert request_json(url, "undo", {"batch": batch})[1]["count"] == 2
    assert read_saved_lines(output_directory) == [("keep_tag", "dog", "", "")]


def test_decisions_list_filters_and_rejects_a_stale_line_number(url):
    post_lines(url, "drop_tag,dog,,", "keep,cat,,cat0.jpg", "drop,cat,,cat0.jpg")
    items = request_json(url, "decisions?start=0&count=9&text=CAT0+keep")[1]["items"]
    assert [(i["line"], i["isOverridden"], i["batchSize"]) for i in items] == [(3, True, 3)]
    assert request_json(url, "undo", {"line": 2, "decision": items[0]["decision"]})[0] == 409


@pytest.mark.parametrize(
    "content",
    [
        "action,tag,other,uri\ndrop_tag,猫,,".encode("utf-8-sig"),
        "action,tag,other,uri\ndrop_tag,猫,,\n".encode(),
        "```csv\naction,tag\ndrop_tag,猫\n```".encode(),
        gzip.compress("action,tag\ndrop_tag,猫\n".encode(), mtime=0),
    ],
)
def test_answers_are_appended_whatever_the_encoding(stored, output_directory, content):
    (path := output_directory / "decisions.csv").write_bytes(content)
    session = ReviewSession(stored[1])
    session.add_decisions([Decision("rename", "cat", "naïve")])
    before, inode = path.read_bytes(), path.stat().st_ino
    batch = session.add_decisions([Decision("drop", "cat", "", "cat0.jpg")])["batch"]
    assert [line[:3] for line in read_saved_lines(output_directory)] == [
        *(("drop_tag", "猫", ""), ("rename", "cat", "naïve"), ("drop", "cat", ""))
    ]
    session.undo_batch(batch)
    assert (path.read_bytes(), path.stat().st_ino) == (before, inode)


def test_failed_append_leaves_the_file_unchanged(stored, output_directory, monkeypatch):
    class FullDiskFile(file_edits.io.FileIO):
        def write(self, content):
            super().write(content[:5])
            raise OSError(28, "No space left on device")

    session, path = ReviewSession(stored[1]), output_directory / "decisions.csv"
    session.add_decisions([Decision("drop_tag", "cat")])
    content = path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(SynvisError, match="No space left"):
        patch.setattr(file_edits, "open", lambda name, *_, **__: FullDiskFile(name, "a"), False)
        session.add_decisions([Decision("drop_tag", "dog")])
    assert path.read_bytes() == content and session.results.dropped_tags == {"cat"}
