"""The data of the overview, the hierarchy's tree and the table of tags."""

import random
import shlex
import shutil
from collections import Counter

import pyarrow as pa
import pytest

from synvis.cli import main
from synvis.report.overview import build_overview, get_tag_page, get_tree_page
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.store import tables
from tests.support.edge_case_results import (
    POSTS,
    SCRIPT_TAG,
    TAGS,
    write_decision_lines,
    write_hierarchy_tables,
    write_post_results,
    write_quality_table,
)
from tests.support.helpers import read_dataframe, run_command


@pytest.fixture
def output_directory(tmp_path):
    return write_quality_table(write_hierarchy_tables(write_post_results(tmp_path)))


def open_results(*directories):
    return CorrectedResults(StoredResults(Outputs(*map(str, directories))))


def get_problems(*directories):
    return {p["kind"]: p for p in build_overview(open_results(*directories))["problems"]}


def assert_export_matches(output_directory):
    summary = build_overview(open_results(output_directory))["export"]
    frames = []
    for kind in ("manifest", "dropped"):
        path = output_directory.parent / f"{kind}.parquet"
        main(["export", kind, f"--results={output_directory}", f"--output={path}", "--overwrite"])
        frames.append(read_dataframe(path))
    kept, dropped = frames
    assert {reason: count for reason, count, _ in summary["dropped"]} == Counter(dropped.reason)
    assert (summary["keptRows"], summary["keptImages"]) == (len(kept), kept.uri.nunique())
    assert summary["droppedImages"] == len(set(dropped.uri) - set(kept.uri))
    return set(dropped.reason)


def test_problems_have_counts_and_examples_that_follow_decisions(output_directory):
    problems = get_problems(output_directory)
    assert {kind: problem["count"] for kind, problem in problems.items()} == {
        "noise": 2, "leaks": 1, "duplicates": 2, "quality": 3, "non_visual": 1, "merges": 2,
        "failures": 1,
    }  # fmt: skip
    assert {kind: problem["examples"][0]["names"] for kind, problem in problems.items()} == {
        "noise": ["cat", "dog"], "leaks": ["train", "test"], "duplicates": ["dog", "train"],
        "quality": ["blank"], "non_visual": ["../up"], "merges": ["dog", "=puppy"],
        "failures": ["gone.jpg"],
    }  # fmt: skip
    assert problems["quality"]["breakdown"] == {"blank": 2, "blurry": 1, "dark": 1}
    lines = "keep,cat,,dog0.jpg", "distinct,,,copy.jpg", "keep_tag,../up,,", "merge,dog,=puppy,"
    write_decision_lines(output_directory, *lines, "drop,../up,,up.jpg")
    assert [p["count"] for p in get_problems(output_directory).values()] == [1, 0, 1, 2, 0, 1, 1]


def test_unchecked_problems_have_a_reason_and_no_count(output_directory):
    def get_reasons(directory):
        return {k: p["note"] for k, p in get_problems(directory).items() if p["count"] is None}

    reasons = get_reasons(output_directory / "features")
    assert list(reasons) == ["noise", "non_visual", "merges"] and "`induce`" in reasons["noise"]
    reasons = get_reasons(output_directory / "synsets")
    assert list(reasons) == ["leaks", "duplicates", "quality", "failures"]
    assert build_overview(open_results(output_directory / "features"))["export"] is None
    for name in (
        "features/images",
        "features/quality",
        "features/errors",
        "synsets/tag_statistics",
    ):
        shutil.rmtree(output_directory / name)
    assert get_reasons(output_directory) == {
        "leaks": "The dataset has no splits.",
        "quality": "`extract` wrote no quality table.",
        "non_visual": "There is no tag_statistics table: run `induce` again with `--features`.",
    }
    assert get_problems(output_directory)["failures"]["count"] == 0


def test_export_counts_equal_the_export_under_random_decisions(output_directory):
    rng, tags, reasons = random.Random(0), [tag for tag, *_ in TAGS], set()

    def generate_line():
        path, tag, *_ = rng.choice(POSTS)
        other = rng.choice([name for name in tags if name != tag])
        return rng.choice([
            f"keep,{tag},,{path}", f"drop,{tag},,{path}", f"retag,{tag},{other},{path}",
            f"add,{other},,{rng.choice([path, 'untagged.jpg'])}", f"distinct,,,{path}",
            f"drop_tag,{tag},,", f"merge,{tag},{other},", f"rename,{tag},name {rng.random()},",
        ])  # fmt: skip

    for line_count in range(15):
        write_decision_lines(output_directory, *(generate_line() for _ in range(line_count)))
        reasons |= assert_export_matches(output_directory)
    assert len(reasons) == 8  # all that the default options give, but `not scored`


def test_export_counts_use_the_extraction_of_the_tag_column(project):
    paths = sorted(path.relative_to(project) for path in project.glob("photos/*/*.jpg"))
    lines = [
        f"{path},{path.parent.name},{['', 'sun', 'sea'][n % 3]}" for n, path in enumerate(paths)
    ]
    (project / "posts.csv").write_text("\n".join(["path,label,topic", *lines]))
    run_command(
        "run --input posts.csv --tag-column topic --output posts --features resnet --device cpu"
    )
    stored = open_results(project / "posts").stored
    assert stored.extraction is not stored.outputs.find_tag_extraction()
    assert_export_matches(project / "posts")


@pytest.mark.parametrize("name", ["my 'results' $HOME", "-out"])
def test_commands_run_in_the_parent_directory(output_directory, tmp_path, monkeypatch, name):
    directory = output_directory.rename(tmp_path / name)
    overview = build_overview(open_results(directory / "features", directory / "synsets"))
    assert str(tmp_path) not in str(overview["nextSteps"]) + str(overview["evaluation"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("aiohttp.web.run_app", lambda _, sock, **__: sock.close())
    monkeypatch.setattr("webbrowser.open", lambda _: None)
    for *_, command in overview["nextSteps"]["commands"]:
        main(shlex.split(command)[1:])
    kept_lines = (tmp_path / "cleaned.csv").read_text().splitlines()
    assert len(kept_lines) - 1 == overview["export"]["keptRows"]
    assert (tmp_path / "dropped.csv").exists()


def test_tree_counts_each_image_once_per_subtree(output_directory):
    write_decision_lines(output_directory, "parent,../up,kitty,", "rename,dog,hound,")
    results = open_results(output_directory)
    assert get_tree_page(results, None, 0, 9)["items"] == [[SCRIPT_TAG, SCRIPT_TAG, 1, 10, 2]]
    children = [["cat", "cat", 5, 6, 1], ["dog", "hound", 1, 3, 1]]
    assert get_tree_page(results, SCRIPT_TAG, 0, 9) == {"total": 2, "items": children}
    assert get_tree_page(results, SCRIPT_TAG, 1, 1) == {"total": 2, "items": children[1:]}
    assert get_tree_page(results, "kitty", 0, 9)["items"] == [["../up", "../up", 2, 2, 0]]
    assert get_tree_page(results, "train", 0, 9) == {"total": 0, "items": []}


def test_tag_table_sorts_missing_values_last_and_lists_new_tags(output_directory):
    write_decision_lines(output_directory, "retag,Dog,wolf,dog3.jpg")
    results = open_results(output_directory)
    page = get_tag_page(results, "images", True, 0, 1)
    assert page == {"total": 9, "items": [["cat", "cat", 4, 1, 0.25, 0.9, SCRIPT_TAG]]}
    for is_descending in (False, True):
        values = [
            row[5] for row in get_tag_page(results, "visualness", is_descending, 0, 9)["items"]
        ]
        assert values == sorted([0, 0.25, 0.5, 0.9], reverse=is_descending) + [None] * 5
    assert get_tag_page(results, "synset", False, 8, 9)["items"] == [
        ["wolf", None, 1, 0, 0, None, None]
    ]


def test_results_without_tags_have_an_empty_tree_and_table(tmp_path):
    tables.write_table(
        f"{tmp_path}/resnet", pa.table({"uri": ["a"], "label": [""], "embedding": [[1.0]]})
    )
    results, expected = open_results(tmp_path), {"total": 0, "items": []}
    assert (
        get_tree_page(results, None, 0, 9) == get_tag_page(results, "tag", False, 0, 9) == expected
    )
    assert [p["count"] for p in build_overview(results)["problems"]] == [None] * 6 + [0]
