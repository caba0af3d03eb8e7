"""Parsing decisions.csv and applying it to a synsets table."""

import itertools

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.cluster.hierarchy import DisjointSet

from synvis.errors import SynvisError
from synvis.review.decided_synsets import SynsetResolver, apply_decisions, decide_synsets
from synvis.review.decisions import Decision, Decisions, locate_decisions, read_decisions
from synvis.store.spreadsheet import escape_formulas, unescape_formulas
from tests.support.helpers import write_test_file

HEADER = "action,tag,other,uri\n"
PETS = pa.table(
    {
        "tag": ["cat", "kitty", "dog", "puppy", "hound", "car", "auto"],
        "synset": [4, 4, 4, 4, 7, 9, 9],
        "name": ["cat"] * 4 + ["hound", "car", "car"],
        "confidence": [0.9, 0.8, 0.7, 0.6, 0.5, 0.9, 0.9],
        "nearest": ["kitty", "cat", "puppy", "dog", None, "auto", "car"],
    }
)


def create_decisions(*lines):
    return Decisions(Decision(*line.split(), line=n) for n, line in enumerate(lines, 2))


def group_tags_by_synset(table):
    tags_by_synset = {}
    for row in table.to_pylist():
        tags_by_synset.setdefault((row["synset"], row["name"]), set()).add(row["tag"])
    return tags_by_synset


def test_separation_cuts_the_weakest_link_and_merge_joins_synsets():
    after = apply_decisions(PETS, create_decisions("separate cat dog", "merge Hound #puppy"))
    assert group_tags_by_synset(after) == {
        (4, "cat"): {"cat", "kitty"},
        (7, "hound"): {"dog", "puppy", "hound"},
        (9, "car"): {"car", "auto"},
    }
    hound = after.to_pylist()[4]
    assert (hound["nearest"], hound["reason"]) == ("puppy", "your decision")


def test_separated_tag_keeps_its_synset_name():
    decisions = create_decisions("separate cat kitty", "separate cat dog", "rename auto Vehicle")
    decided = decide_synsets(SynsetResolver(PETS, min_new_id=20), decisions)
    assert group_tags_by_synset(decided.table) == {
        (4, "kitty"): {"kitty", "dog", "puppy"},
        (7, "hound"): {"hound"},
        (9, "Vehicle"): {"car", "auto"},
        (20, "cat"): {"cat"},
    }
    with pytest.raises(SynvisError, match="line 3: 'car' also names the synset of"):
        apply_decisions(PETS, create_decisions("merge a b", "rename hound car"))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["detach dog"], {"cat": "cat kitty puppy", "dog": "dog"}),
        (["detach cat"], {"kitty": "dog kitty puppy", "cat": "cat"}),
        (["rename cat Pets", "detach cat"], {"Pets": "dog kitty puppy", "cat": "cat"}),
        (["rename cat dog", "detach dog"], {"cat": "cat kitty puppy", "dog": "dog"}),
        (["detach cat", "rename cat Pets"], {"kitty": "dog kitty puppy", "Pets": "cat"}),
        (["detach cat", "merge dog cat"], {"cat": "cat dog kitty puppy"}),
        (["separate cat dog", "detach cat"], {"kitty": "kitty", "dog": "dog puppy", "cat": "cat"}),
        (
            [
                "merge dog hound",
                "merge dog car",
                "detach dog",
                "separate hound dog",
                "detach puppy",
            ],
            {"cat": "auto car cat hound kitty", "dog": "dog", "puppy": "puppy"},
        ),
    ],
)
def test_detach_leaves_the_other_members_and_their_name(lines, expected):
    groups = group_tags_by_synset(apply_decisions(PETS, create_decisions(*lines)))
    actual = {name: " ".join(sorted(tags)) for (_, name), tags in groups.items()}
    assert expected.items() <= actual.items()


def test_later_lines_override_and_conflicts_report_line_numbers():
    assert [d.line for d in create_decisions("merge a b", "separate b a").effective] == [3]
    with pytest.raises(SynvisError, match=r"line 5: 'a' and 'c' .* lines 2 and 4 merge them"):
        create_decisions("merge a b", "merge b x", "merge c b", "separate a c")
    with pytest.raises(SynvisError, match=r"line 4: .* lines 2 and 3 merge them"):
        apply_decisions(
            PETS, create_decisions("merge cat car", "merge Car dog", "separate DOG cat")
        )


def test_missing_tag_is_reported_and_merges_transitively():
    decisions = create_decisions(
        "merge car gone", "merge gone hound", "separate Cat cat", "drop_tag dog"
    )
    assert [d.line for d in decisions.find_missing_tag_decisions(PETS["tag"].to_pylist())] == [
        2,
        3,
        4,
    ]
    assert group_tags_by_synset(apply_decisions(PETS, decisions))[9, "car"] == {
        "car",
        "auto",
        "hound",
    }


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 7)), min_size=8, max_size=8),
    st.lists(
        st.tuples(st.sampled_from(["merge", "separate", "rename"]), st.permutations("abcdefghi")),
        max_size=6,
    ),
)
def test_decisions_are_satisfied_and_idempotent(members, choices):
    tags, synset_ids = list("abcdefgh"), [synset_id for synset_id, _ in members]
    before = pa.table({"tag": tags, "synset": synset_ids, "nearest": [tags[n] for _, n in members]})
    lines = [f"{act} {a} {b if act != 'rename' else a * 2}" for act, (a, b, *_) in choices]
    action_by_pair = {
        frozenset(order[:2]): action for action, order in choices if action != "rename"
    }
    merged = DisjointSet("abcdefghi")
    for pair in (pair for pair in action_by_pair if action_by_pair[pair] == "merge"):
        merged.merge(*pair)
    separated = [pair for pair in action_by_pair if action_by_pair[pair] == "separate"]
    if any(merged.connected(*pair) for pair in separated):
        with pytest.raises(SynvisError, match="merge them"):
            create_decisions(*lines)
        return
    after = apply_decisions(before, create_decisions(*lines))
    assert apply_decisions(after, create_decisions(*lines)) == after
    old = dict(zip(tags, synset_ids, strict=True))
    new = {row["tag"]: row["synset"] for row in after.to_pylist()}
    # Each tag's synset, with the absent tag "i" if a merge connects it.
    members_by_tag = {
        tag: set().union(*(merged.subset(other) for other in tags if new[other] == new[tag]))
        for tag in tags
    }
    for a, b in itertools.combinations(tags, 2):
        assert new[a] == new[b] or not merged.connected(a, b)
        assert new[a] != new[b] or {a, b} not in separated
        if old[a] == old[b] and new[a] != new[b]:  # only a separation between the two parts splits
            assert any(pair & members_by_tag[a] and pair & members_by_tag[b] for pair in separated)
    affected = {old.get(tag) for _, order in choices for tag in order[:2]}
    assert all(new[tag] == old[tag] for tag in tags if old[tag] not in affected)
    assert (
        len({name for _, name in group_tags_by_synset(after)})
        == len(set(new.values()))
        == len(group_tags_by_synset(after))
    )


def test_spreadsheet_csv_dialect_is_parsed(tmp_path):
    text = '\ufeffMy fixes\r\n\r\nTag;Action;Other;Note\r\n\'=1;Merge;"a\nb";\r\n;;;\r\nx;drop tag'
    write_test_file(tmp_path / "decisions.csv", text)
    assert read_decisions(str(tmp_path)).effective == [
        Decision("merge", "=1", "a\nb", line=4),
        Decision("drop_tag", "x", line=7),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "\njoin,a,b,", "line 3: 'join' is not one of merge"),
        (HEADER + "drop,a,,", "line 2: drop needs a value in the uri column"),
        (HEADER + "merge,a,b,c", "line 2: merge takes nothing in the uri column"),
        (HEADER + "merge,a,b,,c", "line 2: 5 cells under 4 columns"),
        (HEADER + 'merge,"a,b,\nmerge,c,d,', "line 2: unexpected end"),
        ("merge,a,b,", "has no header"),
    ],
)
def test_invalid_lines_report_line_numbers(tmp_path, text, message):
    write_test_file(tmp_path / "decisions.csv", text)
    with pytest.raises(SynvisError, match=message):
        read_decisions(str(tmp_path))


def test_decisions_file_is_in_the_job_or_run_directory(tmp_path):
    job = str(tmp_path / "model")
    write_test_file(tmp_path / "decisions.csv", HEADER)
    assert locate_decisions(job) == f"{job}/decisions.csv" and not read_decisions(job)
    assert locate_decisions(f"{tmp_path}/synsets") == f"{tmp_path}/decisions.csv"
    write_test_file(tmp_path / "run.json", '{"format_version": 1, "job": "run"}')
    assert locate_decisions(job) == f"{tmp_path}/decisions.csv"
    write_test_file(tmp_path / "model/decisions.csv", HEADER)
    with pytest.raises(SynvisError, match="both"):
        locate_decisions(job)


@settings(max_examples=300)
@given(st.text("'=;\n \"a@", max_size=7))
def test_formula_escaping_round_trips(text):
    assert unescape_formulas(escape_formulas(text)) == text and not escape_formulas(
        text
    ).lstrip().startswith(("=", "@"))
