"""The duplicate groups under `duplicate` and `distinct` decisions."""

import random
from collections import defaultdict

import pyarrow as pa
import pytest

from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.decisions import Decision, Decisions
from synvis.review.queues import Queues
from synvis.review.row_selection import RowSelection
from synvis.review.training_options import TrainingSetOptions
from synvis.store import tables
from tests.support.helpers import write_test_file


def write_groups(directory, groups, test_images="", has_content=True):
    """Return results with `groups` of image names. Names with one first letter have equal bytes."""
    names = [name for group in groups for name in group]
    uris, labels = [f"/data/{name}" for name in names], ["cat"] * len(names)
    splits = ["test" if name in test_images else "train" for name in names]
    duplicates = [
        (index, name == group[0], name[0] == group[0][0])
        for index, group in enumerate(groups)
        for name in group
    ]
    columns = dict(zip(["group", "kept", "exact"], zip(*duplicates, strict=True), strict=True))
    if has_content:
        columns["content"] = [ord(name[0]) for name in names]
    columns_by_table = {
        "features/resnet": {"uri": uris, "label": labels},
        "features/images": {"uri": uris, "path": names, "split": splits},
        "features/duplicates": {"uri": uris, **columns},
        "synsets/synsets": {"tag": ["cat"], "synset": [0]},
        "synsets/image_scores": {"uri": uris, "tag": labels, "score": [0.9] * len(uris)},
    }
    for name, table_columns in columns_by_table.items():
        tables.write_table(f"{directory}/{name}", pa.table(table_columns))
    write_test_file(directory / "run.json", '{"format_version": 1, "job": "run"}')
    return StoredResults(Outputs(str(directory)))


def apply_lines(stored, lines):
    """Apply `lines`, each "ACTION IMAGE" or "ACTION IMAGE OTHER"."""
    cells = ([*line.split(), ""] for line in lines)
    decisions = [Decision(action, other=other, uri=uri) for action, uri, other, *_ in cells]
    return CorrectedResults(stored, Decisions(decisions))


def get_names(results, images):
    return results.stored.image_metadata["path"].take(images).to_pylist()


def list_groups(results):
    members = defaultdict(list)
    duplicates = results.duplicates
    for group, name in zip(duplicates.group, get_names(results, duplicates.image), strict=True):
        members[group].append(name)
    return list(members.values())


def list_questions(results):
    queue = Queues(results)["unconfirmed"]
    return list(zip(*(get_names(results, queue[n]) for n in ("copy", "original")), strict=True))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    groups = [["a", "a2", "b", "c", "d"], ["x", "y"]]
    return write_groups(
        tmp_path_factory.mktemp("groups"), groups, test_images=["b"], has_content=False
    )


@pytest.mark.parametrize("seed", range(4))
def test_truthful_answers_recover_the_hidden_partition(tmp_path, seed):
    rng = random.Random(seed)
    groups = [["a", "a2", "b", "c", "c2", *"defg"], [*"hijk"], ["x", "y"]]
    stored = write_groups(tmp_path, groups)
    for _ in range(5):
        class_by_file = {
            name[0]: (group[0], rng.randrange(3)) for group in groups for name in group
        }
        expected, lines, answer_count = defaultdict(list), [], 0
        for name in (name for group in groups for name in group):
            expected[class_by_file[name[0]]].append(name)
        while questions := list_questions(results := apply_lines(stored, lines)):
            copy, original = rng.choice(questions)
            is_copy = class_by_file[copy[0]] == class_by_file[original[0]]
            line = f"{'duplicate' if is_copy else 'distinct'} {copy} {original}"
            assert line not in lines
            lines.append(line)
            if (answer_count := answer_count + 1) < 15 and rng.random() < 0.2:
                lines.pop(rng.randrange(len(lines)))  # an undo from the list of decisions
        assert sorted(list_groups(results)) == sorted(expected.values()), lines


@pytest.mark.parametrize(
    ("lines", "expected_groups", "expected_questions"),
    [
        ("distinct b a; distinct c a", "a a2 d; b c", "d a; c b"),
        ("distinct b a2; distinct c a; duplicate c b", "a a2 d; b c", "d a"),
        ("distinct b c", "a a2 b d; c", "b a; d a"),
        ("distinct a2 a; distinct b x; distinct c gone", "a a2 b c d", "b a; c a; d a"),
        # Without `other`, `distinct` removes any image, and `duplicate` refers to the original.
        ("distinct a2; distinct b; duplicate c", "a c d", "d a"),
        ("distinct a; distinct a2; duplicate c", "b c d", "d b"),
        # Of contradictory lines, the later ones apply.
        ("distinct b; duplicate b a", "a a2 b c d", "c a; d a"),
        ("duplicate b a; distinct b", "a a2 c d", "c a; d a"),
        ("duplicate b; distinct c a; distinct b a", "a a2 d; b c", "d a; c b"),
        ("duplicate b a; duplicate c b; duplicate d a; distinct c a", "a a2 d; b c", ""),
        ("distinct c a; duplicate b a; duplicate c b", "a a2 b c d", "d a"),
    ],
)
def test_lines_split_a_group(stored, lines, expected_groups, expected_questions):
    results = apply_lines(stored, [*lines.split(";"), "duplicate y x"])
    assert "; ".join(map(" ".join, list_groups(results))) == f"{expected_groups}; x y"
    assert sorted(map(" ".join, list_questions(results))) == sorted(
        filter(None, expected_questions.split("; "))
    )


def test_identical_copies_leave_a_group_together(tmp_path):
    results = apply_lines(write_groups(tmp_path, [["a", "b", "c", "b2"]]), ["distinct b a"])
    assert list_groups(results) == [["a", "c"], ["b", "b2"]]
    assert list_questions(results) == [("c", "a")]


def test_leaks_and_dedupe_follow_the_new_groups(stored):
    results = apply_lines(stored, ["distinct b a", "distinct c a", "distinct y x"])
    selection = RowSelection(results, TrainingSetOptions(dedupe=True))
    dropped = {
        part.reason: sorted(get_names(results, selection.images.image[part.rows]))
        for part in selection.dropped
        if len(part.rows)
    }
    assert dropped == {"leak": ["c"], "duplicate": ["a2", "d"]}
