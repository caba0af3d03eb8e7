import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from synvis.jobs.recipe_changes import describe_changes
from tests.support.helpers import ROOT, read_dataframe, run_command, write_test_file
from tests.support.images import encode_test_image, generate_image

FIRST_DAY = "--input day1.csv --hashtags --label-column caption --keep-columns likes"
EXTRACT = "extract --output out --device cpu"


def write_posts(path, seeds, tag):
    """The `label` column is a decoy, which is detected unless --label-column is inherited."""
    for seed in seeds:
        write_test_file(
            Path(path).parent / f"img/{seed}.jpg", encode_test_image(generate_image(seed))
        )
    lines = [f"img/{seed}.jpg,decoy,Nice #{tag} #day,{seed}" for seed in seeds]
    write_test_file(Path(path), "\n".join(["path,label,caption,likes", *lines]))


def read_rows(output):
    rows = read_dataframe(f"{output}/resnet").merge(read_dataframe(f"{output}/images"))
    rows["embedding"] = rows.embedding.map(tuple)
    return rows.values.tolist()


def read_run(output):
    return json.loads(Path(output, "run.json").read_text())


@pytest.fixture
def first_day(stand_in_networks, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write_posts("day1.csv", range(6), "sea")
    write_posts("day2.csv", range(6, 8), "sun")
    run_command(f"{EXTRACT} {FIRST_DAY} --features resnet --append")


@pytest.mark.usefixtures("first_day")
def test_append_inherits_options_and_equals_a_fresh_run():
    run_command(f"{EXTRACT} --append --input day2.csv")
    assert read_run("out")["counts"]["inferred"] == 2
    run_command(f"extract --output fresh {FIRST_DAY} --input day2.csv --features resnet")
    assert read_rows("out") == read_rows("fresh")
    assert set(read_dataframe("out/resnet").label) == {"sea", "sun", "day"}
    before = read_run("out")
    for repeat in ("--input day2.csv", "--input day1.csv", ""):
        run_command(f"{EXTRACT} --append {repeat}")
        assert read_run("out") == before


@pytest.mark.usefixtures("first_day")
def test_each_source_keeps_its_options_and_name_after_a_move(monkeypatch):
    write_posts("later/day1.csv", [9], "snow")
    run_command(f"{EXTRACT} --append --input later/day1.csv --label-column label")
    monkeypatch.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    run_command(f"{EXTRACT} --append --input day2.csv --label-column caption --hashtags")
    assert read_run("out")["counts"]["inferred"] == 2
    rows = read_dataframe("out/resnet").merge(read_dataframe("out/images"))
    assert rows.groupby("source").label.agg(set).to_dict() == {
        "day1": {"sea", "day"},
        "later/day1": {"decoy"},
        "day2": {"sun", "day"},
    }


@pytest.mark.usefixtures("first_day")
def test_errors_name_the_difference_and_their_advice_works():
    command = f"{EXTRACT} --input day2.csv --hashtags --label-column caption --features resnet"
    with pytest.raises(SystemExit, match=r"day1\.csv, which --input now lacks.*pass --append"):
        run_command(command)
    run_command(f"{command} --append")
    with pytest.raises(SystemExit, match="without fne among --features") as error:
        run_command(f"{EXTRACT} --append --features fne")
    assert "--append" not in str(error.value)
    run_command(f"{EXTRACT} --append --features fne --overwrite")
    assert len(read_dataframe("out/fne")) == 16


@pytest.mark.usefixtures("first_day")
def test_append_refuses_to_lose_a_replaced_or_deleted_input():
    run_command(f"{EXTRACT} --append --input day2.csv")
    before = read_rows("out")
    write_posts("day2.csv", [20, 21], "rain")
    with pytest.raises(SystemExit, match="day2 no longer lists 2 of its 2 images"):
        run_command(f"{EXTRACT} --append --input day2.csv")
    Path("day2.csv").rename("day3.csv")
    with pytest.raises(SystemExit, match=r"day2\.csv no longer exists"):
        run_command(f"{EXTRACT} --append --input day3.csv")
    assert read_rows("out") == before
    run_command(f"{EXTRACT} {FIRST_DAY} --input day3.csv --overwrite")
    assert set(read_dataframe("out/images").source) == {"day1", "day3"}


def test_run_appends_from_another_directory_with_its_previous_settings(project, monkeypatch):
    write_test_file(project / "gold.txt", "label0, label1\nlabel2, other\n")
    run_command("run --append --output out --gold gold.txt --device cpu")
    write_posts("new/posts.csv", range(30, 33), "sea")
    shutil.move("new", project.parent)
    monkeypatch.chdir(project.parent)
    run_command("run --append --input new/posts.csv --output project/out --device cpu")
    run = read_run("project/out")
    assert run["succeeded"]
    assert run["settings"]["gold"] == str(project / "gold.txt")
    assert run["settings"]["features"] == ["resnet"]
    tags = set(read_dataframe("project/out/synsets/synsets").tag)
    assert tags >= {"label0", "label1", "label2", "decoy"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"metric": "cosine"}, {"metric": "jaccard"}, "with --metric cosine instead of --metric j"),
        ({}, {"layers": ["fc6", "fc7"]}, "without --layers fc6 fc7"),
        ({"wordnet": False}, {}, "with --no-wordnet, which is now absent"),
        ({"fne_thresholds": [0, 1]}, {"fne_thresholds": [0, 2]}, "with --fne-high 1 instead of"),
        (
            {"sources": [], "resnet": {"model": "a"}},
            {"sources": [], "resnet": {"model": "b"}},
            "with a for resnet/ instead of b",
        ),
        (
            {"sources": [{"input": "/a.csv", "hashtags": True}]},
            {"sources": [{"input": "/a.csv"}, {"input": "/b.csv"}]},
            "from /a.csv with --hashtags, which is now absent",
        ),
    ],
)
def test_recipe_differences_are_described_as_options(old, new, expected):
    [change] = describe_changes(old, new, old | new)
    assert re.match(re.escape(expected), change)


def test_cron_script_appends_every_manifest_and_exports(project):
    """A stub on the PATH records the script's commands, which then run in this process."""
    stub = write_test_file(project / "bin/synvis", '#!/bin/sh\necho "$@" >> commands.txt\n')
    stub.chmod(0o755)
    write_posts("incoming/1.csv", [30, 31], "sea")
    write_posts("incoming/2.csv", [32], "sun")
    command = [ROOT / "examples/daily_update.sh", "incoming", "out", "clean.parquet"]
    subprocess.run(command, env={"PATH": str(stub.parent)}, check=True)
    for line in Path("commands.txt").read_text().splitlines():
        run_command(line + " --device cpu" * line.startswith("run"))
    assert set(read_dataframe("clean.parquet").source) == {"photos", "1", "2"}
