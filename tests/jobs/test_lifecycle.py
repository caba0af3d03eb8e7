"""A failure at any stage of any job preserves the previous results."""

import contextlib
import json
import shutil
import signal
import subprocess

import pytest

from synvis.cli import main, parse_settings
from synvis.errors import SynvisError
from synvis.jobs.lifecycle import Output
from tests.support import synthetic
from tests.support.helpers import (
    build_python_command,
    patch_inference,
    read_dataframe,
    run_stub_extraction,
    write_photo_directory,
    write_test_file,
)

pytestmark = pytest.mark.usefixtures("local_ray", "in_process_inference")
NOUNS = ["cat.n.01", "dog.n.01", "violin.n.01", "car.n.01"]


def read_result_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and "_work" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, local_ray):
    directory = synthetic.write_synthetic_dataset(tmp_path_factory.mktemp("inputs"), 20)
    for label, noun in zip(
        sorted(write_photo_directory(directory / "photos", 24, 4).iterdir()), NOUNS, strict=True
    ):
        label.rename(label.with_name(noun))
    with patch_inference():
        run_stub_extraction(directory / "photos", directory / "extracted")
    main(["distance", "--features", f"{directory}/extracted", "--output", f"{directory}/distances"])
    return directory


def run_job_variant(job, inputs, output, version):
    """Run `job` with settings `version` 1 or 2, which give different results."""
    if job == "extract":
        return run_stub_extraction(inputs / "photos", output, fne_high=version, overwrite=True)
    vector_flags = f"--vectors {inputs}/vectors.txt --gated-width {8 * version} --epochs 0"
    split_flags = f"--train {inputs}/train.tsv --test {inputs}/test.tsv"
    flags = {
        "distance": f"--features {inputs}/extracted --neighbors {version}",
        "compare": f"--distances {inputs}/distances --permutations {version}",
        "train": f"--synsets {inputs}/train.tsv {vector_flags}",
        "induce": f"--features {inputs}/features --threshold 0.{version}",
        "experiments": f"{split_flags} {vector_flags} --seeds 1 --parts scorer",
    }
    return main([job, *flags[job].split(), "--output", str(output), "--overwrite"])


class InjectedError(Exception):
    pass


@pytest.mark.parametrize(
    "job", ["extract", "distance", "compare", "train", "induce", "experiments"]
)
def test_failure_after_each_stage_preserves_previous_results(
    job, inputs, tmp_path, monkeypatch, request
):
    if job == "compare":
        request.getfixturevalue("wn")
    if job in ("train", "experiments"):
        request.getfixturevalue("gensim")
        monkeypatch.setattr("synvis.jobs.train.distributed.train_on_ray", train_without_ray)
    run_job_variant(job, inputs, tmp_path, 1)
    before, stage, failed_stages = read_result_files(tmp_path), Output.time_stage, []

    @contextlib.contextmanager
    def fail_stage_once(output, name):
        with stage(output, name):
            yield
        if name not in failed_stages:
            failed_stages.append(name)
            raise InjectedError

    monkeypatch.setattr(Output, "time_stage", fail_stage_once)
    while True:
        with contextlib.suppress(InjectedError):
            run_job_variant(job, inputs, tmp_path, 2)
            break
        assert read_result_files(tmp_path) == before, failed_stages
    assert set(failed_stages) == set(json.loads((tmp_path / "run.json").read_text())["seconds"])
    assert read_result_files(tmp_path) != before and not (tmp_path / "_work/scratch").exists()


def train_without_ray(*arguments, **_):
    from synvis.venue.training import train_locally

    return train_locally(*arguments)


@pytest.mark.parametrize("moves", [0, 3])
def test_sigkill_before_or_during_publish_loses_no_data(inputs, tmp_path, moves):
    """Every job publishes through the same code."""
    for name in ("killed", "unbroken"):
        run_job_variant("distance", inputs, tmp_path / name, 1)
    before = read_result_files(tmp_path / "killed")
    flags = [
        "distance",
        "--features",
        f"{inputs}/extracted",
        "--neighbors=2",
        "--no-pairs",
        "--overwrite",
    ]
    code = f"""
import itertools, os
from synvis.cli import main
from synvis.jobs.lifecycle import Output
from synvis.store import storage
move, count = storage.move, itertools.count()
kill = lambda *_: os.kill(os.getpid(), 9)
storage.move = lambda *ends: kill() if next(count) == {moves} else move(*ends)
if not {moves}:
    Output._write_staged_run = kill
main({[*flags, "--output", str(tmp_path / "killed")]})
"""
    assert subprocess.run(build_python_command(code)).returncode == -signal.SIGKILL
    if moves:
        with pytest.raises(SystemExit, match="has not finished"):
            main(["lookup", "neighbors", NOUNS[0], "--results", str(tmp_path / "killed")])
    else:
        assert read_result_files(tmp_path / "killed") == before
    for name in ("killed", "unbroken"):
        main([*flags, "--output", str(tmp_path / name)])
    killed, uninterrupted = (read_result_files(tmp_path / name) for name in ("killed", "unbroken"))
    assert killed.keys() == uninterrupted.keys() and not (tmp_path / "killed/distances").exists()
    assert [path.name for path in killed if killed[path] != uninterrupted[path]] == ["run.json"]


def test_overwrite_with_invalid_input_preserves_previous_results(inputs, tmp_path):
    run_job_variant("induce", inputs, tmp_path / "synsets", 1)
    shutil.copytree(inputs / "extracted", tmp_path / "features")
    model = {"format_version": 1, "job": "train", "recipe": {}, "fingerprint": ""}
    model["files"] = {"model.json": 2}
    write_test_file(tmp_path / "model/run.json", json.dumps(model))
    write_test_file(tmp_path / "model/model.json", "{}")
    readme = write_test_file(tmp_path / "empty/README", "nothing here").parent
    before = read_result_files(tmp_path)
    for line, message in [
        (
            f"train --synsets {inputs}/train.tsv --encoders {readme} --output {tmp_path}/model",
            "encoder",
        ),
        (
            f"induce --features {inputs}/features --model absent --output {tmp_path}/synsets",
            "absent",
        ),
    ]:
        with pytest.raises(SystemExit, match=message):
            main([*line.split(), "--overwrite"])
    with pytest.raises(SynvisError, match=r"no images|rows failed"):
        run_stub_extraction(readme, tmp_path / "features", overwrite=True)
    assert read_result_files(tmp_path) == before


def test_dropping_over_half_of_rows_requires_overwrite(tmp_path):
    photos, output = write_photo_directory(tmp_path / "in", 24), tmp_path / "out"
    run_stub_extraction(photos, output)
    before = read_result_files(output)
    for name in ("label0", "label1"):
        shutil.rmtree(photos / name)
    with pytest.raises(SynvisError, match=r"16 of the 24 rows.*--overwrite"):
        run_stub_extraction(photos, output)
    assert read_result_files(output) == before
    assert run_stub_extraction(photos, output, overwrite=True)["counts"]["written"] == 8


def test_exceeding_max_failed_raises_and_keeps_results(inputs, tmp_path):
    rows = [f"{next(inputs.glob('photos/*/*'))},a", "gone.jpg,b", "lost.jpg,b"]
    manifest = write_test_file(tmp_path / "m.csv", "\n".join(["uri,label", *rows]))
    for _ in range(2):
        with pytest.raises(SynvisError, match=r"2 of 3 rows failed.*--max-failed"):
            run_stub_extraction(manifest, tmp_path / "out")
    assert len(read_dataframe(tmp_path / "out/resnet")) == 1
    assert run_stub_extraction(manifest, tmp_path / "out", max_failed=0.7)["counts"]["errors"] == 2


def test_an_interrupted_induce_does_not_encode_again(inputs, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Output, "_write_staged_run", lambda *_: 1 / 0)
        run_job_variant("induce", inputs, tmp_path, 1)
    monkeypatch.setattr("synvis.models.text_source.TextSource._encode_distributed", None)
    monkeypatch.setattr("synvis.jobs.induce.induction.embed_instances", None)
    run_job_variant("induce", inputs, tmp_path, 1)
    assert len(read_dataframe(tmp_path / "synsets")) > 40


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("induce --tags a --tags=b", "--tags is given 2 times"),
        ("distance --pairs --no-pairs", "--pairs is given 2 times"),
        ("run --gold a --synsets b", "--gold is given 2 times"),
        ("report --output figure.pdf", r"must end in \.html"),
        ("extract --features fne --backbone resnet18", "--backbone has no effect"),
        ("induce --tags a --seed 1", "--seed has no effect"),
        ("train --synsets a --no-masking", "--masking has no effect"),
        ("lookup synonyms cat --count 3", "--count has no effect"),
    ],
)
def test_repeated_or_inapplicable_options_are_rejected(line, message):
    job, *options = line.split()
    with pytest.raises(SynvisError, match=message):
        parse_settings(job, options)
