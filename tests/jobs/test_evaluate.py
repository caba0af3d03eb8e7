"""`evaluate` on generated features whose wrong labels, flags, splits and duplicates are known."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import synvis
from synvis.errors import StaleResultsError, SynvisError
from synvis.evaluation.config import CONFIG
from tests.support.edge_case_results import read_embedded_data
from tests.support.helpers import (
    read_dataframe,
    read_documented_columns,
    run_command,
    run_project,
    write_feature_directory,
    write_photo_directory,
    write_test_file,
)

CLASSES = np.array(["cat", "hot dog", "owl"])
pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def working_directory(tmp_path, monkeypatch, local_ray):
    monkeypatch.chdir(tmp_path)


def generate_rows(count=600):
    """Rows in which 60% of the cats are tagged as owls, and exactly those are flagged."""
    rng, truth = np.random.default_rng(0), np.arange(count) % 3
    is_wrong = (truth == 0) & (rng.random(count) < 0.6)
    return pd.DataFrame(
        {
            "uri": [f"/data/{index}.jpg" for index in range(count)],
            "path": [f"{index}.jpg" for index in range(count)],
            "split": "train",
            "truth": CLASSES[truth],
            "tag": CLASSES[np.where(is_wrong, 2, truth)],
            "noise": is_wrong,
            "embedding": list(rng.normal(size=(count, 8)) + 4 * np.eye(3, 8)[truth]),
        }
    )


def write_table(directory, frame):
    Path(directory).mkdir(parents=True, exist_ok=True)
    frame.to_parquet(f"{directory}/0.parquet", index=False)


def write_results(rows, synset_by_tag=None, **options):
    uris, labelled = rows.uri.tolist(), rows[rows.tag.notna()]
    write_feature_directory(
        Path("out/features"), rows.tag, rows.embedding, "resnet", uris, **options
    )
    write_table("out/features/images", rows[["uri", "split", "path"]].drop_duplicates())
    scores = labelled[["uri", "tag", "noise"]].assign(score=1.0 - labelled.noise)
    write_table("out/synsets/image_scores", scores)
    tags = sorted(set(labelled.tag))
    synsets = [(synset_by_tag or {}).get(tag, tag) for tag in tags]
    write_table("out/synsets/synsets", pd.DataFrame({"tag": tags, "synset": synsets}))


def add_test_split(rows):
    is_test = rows.index >= 450
    rows.loc[is_test, ["split", "noise"]] = "test", False
    rows.loc[is_test, "tag"] = rows.truth
    return rows


def run_evaluation(options=""):
    run_command(f"evaluate --results out --overwrite {options}")
    return read_dataframe("out/evaluation/overall").iloc[0]


def test_gain_on_the_test_split_agrees_with_the_predictions(capsys):
    rows = add_test_split(generate_rows())
    write_results(rows)
    overall, held_out = run_evaluation(), read_dataframe("out/evaluation/held_out")
    assert set(held_out.uri) == set(rows.uri[450:]) and overall.held_out_source == "splits"
    assert (overall.raw_rows, overall.cleaned_rows) == (450, 450 - rows.noise.sum())
    for arm in ("raw", "cleaned"):
        assert overall[arm] == pytest.approx(
            (held_out.label == held_out[f"{arm}_prediction"]).mean()
        )
    assert overall.verdict == "gain" and 0.1 < overall.low < overall.difference < overall.high
    by_class = read_dataframe("out/evaluation/by_class").set_index("label")
    assert by_class.query("verdict == 'gain'").index.tolist() == ["cat"]
    stdout = capsys.readouterr().out
    assert "Cleaning helped: accuracy" in stdout and "look wrong" not in stdout
    columns_by_table = {
        directory.name: list(read_dataframe(directory))
        for directory in {file.parent for file in Path("out/evaluation").glob("*/*.parquet")}
    }
    assert columns_by_table == read_documented_columns("evaluate")
    assert run_evaluation("--min-score 0").verdict == "no measurable difference"
    assert "Cleaning made no measurable difference" in capsys.readouterr().out


def test_loss_is_reported_and_flagged_test_rows_are_still_scored(capsys):
    rows = add_test_split(generate_rows())
    write_results(rows.assign(tag=rows.truth, noise=rows.truth == "owl"))
    for options in ("", "--clean-splits train test"):
        overall = run_evaluation(options)
        assert (overall.verdict, overall.held_out_images) == ("loss", 150)
        assert overall.held_out_noise == pytest.approx(1 / 3)
        stdout = capsys.readouterr().out
        assert "Cleaning hurt" in stdout and "1 with a loss ('owl' -" in stdout
        assert "33% of the held-out labels look wrong" in stdout


def test_neither_arm_trains_on_duplicates_of_held_out_images(capsys):
    rows = add_test_split(generate_rows()).assign(noise=False)
    write_results(rows)
    members = rows.uri[[*range(30), *range(450, 480)]]
    duplicates = {"uri": members, "group": [*range(30)] * 2, "kept": members.index < 30}
    write_table("out/features/duplicates", pd.DataFrame(duplicates | {"exact": True}))
    overall = run_evaluation()
    assert (overall.raw_rows, overall.cleaned_rows, overall.difference) == (420, 420, 0)
    assert "Neither probe trained on 30 duplicates" in capsys.readouterr().out


def test_holdout_replaces_an_unlabelled_split_and_ignores_row_order():
    rows = add_test_split(generate_rows())
    rows.loc[450:, "tag"] = None
    write_results(rows)
    overall, uris = run_evaluation(), set(read_dataframe("out/evaluation/held_out").uri)
    assert overall.held_out_source == "holdout" and overall.raw_rows + len(uris) == 450
    assert overall.held_out_noise == pytest.approx(rows.noise[rows.uri.isin(uris)].mean())
    write_results(rows[::-1])
    assert run_evaluation().raw == pytest.approx(overall.raw)
    assert set(read_dataframe("out/evaluation/held_out").uri) == uris


def test_merging_tags_is_not_a_gain(capsys):
    rows = add_test_split(generate_rows()).assign(noise=False)
    write_results(rows, {"owl": "cat"})
    overall = run_evaluation()
    assert overall.difference == 0 and overall.raw > 0.95
    assert "2 labels for 3 tags" in capsys.readouterr().out


def test_several_tags_use_average_precision_and_shards_change_nothing(monkeypatch):
    rows = add_test_split(generate_rows())
    write_results(
        pd.concat([rows, rows[rows.truth != "hot dog"].assign(tag="animal", noise=False)]),
        row_group_size=400,
    )
    overall = run_evaluation()
    assert overall.metric == "mean average precision" and overall.cleaned > 0.95
    shutil.rmtree("out/evaluation")
    monkeypatch.setattr("synvis.store.feature_table._VALUES_PER_TASK", 1000)
    assert run_evaluation().raw == pytest.approx(overall.raw, abs=1e-4)


def test_large_test_split_is_sampled_and_the_rest_is_not_trained_on(monkeypatch, capsys):
    monkeypatch.setattr(
        "synvis.jobs.evaluate.dataset.CONFIG", replace(CONFIG, max_accuracy_images=55)
    )
    write_results(add_test_split(generate_rows()))
    overall = run_evaluation()
    assert (overall.sampled, overall.held_out_images, overall.raw_rows) == (True, 55, 450)
    assert "(a sample of 150)" in capsys.readouterr().out
    rare_classes = read_dataframe("out/evaluation/by_class").query("held_out_images < 20")
    assert set(rare_classes.verdict) == {"too few images"} and rare_classes.low.isna().all()


def test_trusted_labels_are_held_out_and_replace_the_input_labels(capsys):
    rows = generate_rows()
    rows.loc[:9, "tag"] = None
    write_results(rows)
    trusted = rows[:120].assign(label=rows.truth.str.title())
    trusted[["path", "label"]].to_csv("trusted.csv", index=False)
    with open("trusted.csv", "a") as file:
        file.write("absent.jpg,cat\n200.jpg,unicorn\n")
    trusted[["uri", "label"]].to_parquet("trusted.parquet")
    for name in ("trusted.csv", "trusted.parquet"):
        overall = run_evaluation(f"--trusted-labels {name}")
        assert (overall.verdict, overall.raw_rows) == ("gain", 480)
        held_out = read_dataframe("out/evaluation/held_out")
        assert dict(held_out[["uri", "label"]].values) == dict(trusted[["uri", "truth"]].values)
    stderr = capsys.readouterr().err
    assert "1 of 122 images are not in the results" in stderr and "'unicorn'" in stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\n", "has no rows"),
        ("path,note\n0.jpg,x\n", "needs a uri or path column and a label column"),
        ("path,label\nabsent.jpg,cat\n", "1 of 1 images are not in the results"),
        ("path,label\n0.jpg,unicorn\n", "1 of 1 labels are not in the results"),
        ("path,label\n0.jpg,cat\n", "too few distinct held-out images to evaluate: 1,"),
        ("path,label\n" + "".join(f"{n}.jpg,cat\n" for n in range(60)), "too few held-out classes"),
    ],
    ids=range(6),
)
def test_unusable_trusted_labels_raise_and_write_nothing(content, message):
    write_results(generate_rows(200))
    write_test_file(Path("trusted.csv"), content)
    with pytest.raises(SystemExit, match=message):
        run_evaluation("--trusted-labels trusted.csv")
    assert not Path("out/evaluation").exists()


def test_a_decision_makes_the_evaluation_stale_and_applies_to_held_out_rows():
    write_results(add_test_split(generate_rows()))
    run_evaluation()
    run_file, results = Path("out/evaluation/run.json"), synvis.open_results("out")
    modification_time = run_file.stat().st_mtime_ns
    run_command("evaluate --results out")
    assert run_file.stat().st_mtime_ns == modification_time and results.table("overall")
    decisions = "action,tag,other,uri\ndrop,cat,,/data/450.jpg\ndrop_tag,hot dog,,\n"
    write_test_file(Path("out/synsets/decisions.csv"), decisions)
    with pytest.raises(StaleResultsError, match=r"decisions\.csv"):
        results.table("overall")
    run_command("evaluate --results out")
    assert results.table("overall")["held_out_images"].to_pylist() == [99]


def test_run_skips_too_few_images_then_keeps_the_evaluation_options(project, monkeypatch, capsys):
    run_project()
    assert "Left out evaluate: too few distinct held-out images" in capsys.readouterr().err
    assert not Path("out/evaluation").exists()
    monkeypatch.setattr("synvis.jobs.evaluate.dataset.CONFIG", replace(CONFIG, min_images=3))
    lines = [f"photos/label{n}/{n}.jpg,label{n}" for n in range(3)]
    write_test_file(Path("trusted.csv"), "\n".join(["path,label", *lines]))
    run_evaluation("--trusted-labels trusted.csv --min-score 0")
    write_photo_directory(Path("photos"), 12)
    run_project()
    assert json.loads(Path("out/run.json").read_text())["steps"][-2]["status"] == "done"
    [overall] = synvis.open_results("out").table("overall").to_pylist()
    assert (overall["held_out_source"], overall["raw_rows"]) == ("trusted labels", 9)
    report = Path("out/report.html").read_text()
    assert json.loads(Path("out/evaluation/run.json").read_text())["verdict"][0] in report
    assert '"options":"--trusted-labels FILE --min-score 0' in report


@pytest.mark.parametrize("error", [SynvisError, MemoryError])
def test_run_updates_the_report_when_evaluate_fails(project, monkeypatch, error):
    def raise_injected_error(*_):
        raise error("injected failure")

    monkeypatch.setattr("synvis.jobs.evaluate.pipeline.build_dataset", raise_injected_error)
    write_test_file(Path("out/decisions.csv"), "action,tag,other,uri\nrename,label0,new name,\n")
    with pytest.raises((SystemExit, MemoryError), match="injected failure"):
        run_project()
    assert "new name" in Path("out/report.html").read_text()


def test_overview_shows_the_evaluation_until_its_command_updates_it():
    write_results(add_test_split(generate_rows()))

    def read_evaluation():
        run_command("report out/features out/synsets --output report.html")
        return read_embedded_data(Path("report.html"))["answers"]["overview"]["evaluation"]

    evaluation = read_evaluation()
    assert not evaluation["lines"] and evaluation["note"].startswith("Not measured")
    run_command(evaluation["command"].removeprefix("synvis "))
    evaluation = read_evaluation()
    assert evaluation["lines"][0].startswith("Cleaning helped: accuracy")
    assert (evaluation["note"], evaluation["command"]) == (None, None)
    run_evaluation("--min-score 0 --drop-issues none")
    write_test_file(Path("out/synsets/decisions.csv"), "action,tag,uri\ndrop,cat,/data/450.jpg\n")
    evaluation = read_evaluation()
    assert "before the decisions last changed" in evaluation["note"]
    run_command(evaluation["command"].removeprefix("synvis "))
    assert read_evaluation()["note"] is None and "149 images" in read_evaluation()["lines"][1]
