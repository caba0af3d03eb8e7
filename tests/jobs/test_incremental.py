"""An update of `extract`'s output reuses earlier work, and has the tables of a first run."""

import errno
import os
import shutil
from unittest import mock

import pyarrow.parquet as pq
import pytest

from synvis.errors import ImageError
from synvis.jobs.extract import duplicates, pipeline, publish
from synvis.jobs.extract.settings import ExtractSettings
from synvis.store import tables
from tests.cleaning.test_duplicates import draw_scene, encode_jpeg
from tests.support.helpers import create_stub_networks, write_test_file

pytestmark = pytest.mark.usefixtures("local_ray", "in_process_inference")
TABLES = ("images", "resnet", "fne", "fne_statistics", "duplicates", "quality", "errors")


def run_tasks_serially(stage, function, shards, *shared_arguments, **_):
    return (function(shard, *shared_arguments) for shard in shards)


@pytest.fixture
def extract(tmp_path, monkeypatch):
    """A function that extracts some of `day0/`, `day1/` and `day2/`, in shards of four rows."""

    def run_extract(output, *days, **options):
        inputs = tuple(str(tmp_path / f"day{day}") for day in days)
        settings = ExtractSettings(inputs, str(output), device="cpu", **options)
        return pipeline.run_job(settings, create_stub_networks(settings))

    monkeypatch.setattr(publish, "ROWS_PER_FILE", 4)
    monkeypatch.setattr("synvis.runtime.cluster.run_tasks", run_tasks_serially)
    scenes = [draw_scene(seed, (160, 120)) for seed in range(16)]
    files = {f"day1/label{index % 2}/{index}.jpg": scenes[index] for index in range(14)}
    files["day1/label0/copy_of_1.jpg"] = scenes[1].reduce(2)
    files["day1/label0/copy_of_2.jpg"] = scenes[2].reduce(2)
    files["day0/label1/14.jpg"] = scenes[14]
    files["day2/label2/15.jpg"] = scenes[15]
    files["day2/label2/copy_of_3.jpg"] = scenes[3].reduce(2)
    files["day2/label2/same_as_4.jpg"] = scenes[4]
    for name, image in files.items():
        write_test_file(tmp_path / name, encode_jpeg(image))
    return run_extract


def assert_equal_to_first_run(extract, tmp_path, output, *days, **options):
    """Update `output`, and return the names in each group of its duplicates."""
    run = extract(output, *days, **options)
    shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
    expected_run = extract(tmp_path / "fresh", *days, **options)
    for name in TABLES:
        assert tables.read_table(f"{output}/{name}") == pq.read_table(tmp_path / "fresh" / name)
    for field in ("files", "fne_shares", "issue_counts"):
        assert run[field] == expected_run[field]
    groups = tables.read_table(f"{output}/duplicates").to_pandas().groupby("group").uri
    return sorted(sorted(map(os.path.basename, uris)) for _, uris in groups)


def test_updates_equal_first_runs_after_appending_editing_and_removing(extract, tmp_path):
    output = tmp_path / "out"
    extract(output, 1)
    expected = [[f"{index}.jpg", f"copy_of_{index}.jpg"] for index in (1, 2, 3)]
    expected.append(["4.jpg", "same_as_4.jpg"])
    assert assert_equal_to_first_run(extract, tmp_path, output, 1, 2) == expected

    write_test_file(tmp_path / "day1/label1/1.jpg", encode_jpeg(draw_scene(99)))
    (tmp_path / "day1/label0/2.jpg").unlink()
    (tmp_path / "day1/label1/13.jpg").rename(tmp_path / "day1/label0/13.jpg")
    assert assert_equal_to_first_run(extract, tmp_path, output, 1, 2, 0) == expected[2:]


def spy_on_function(monkeypatch, module, name):
    monkeypatch.setattr(module, name, spy := mock.Mock(wraps=getattr(module, name)))
    return spy


def test_append_repeats_no_work_on_unaffected_images(extract, tmp_path, monkeypatch):
    extract(tmp_path / "out", 1)
    fetch = spy_on_function(monkeypatch, duplicates, "fetch_rows")
    summarize = spy_on_function(monkeypatch, duplicates, "summarize_signatures")
    moments = spy_on_function(monkeypatch, publish, "compute_shard_moments")
    extract(tmp_path / "out", 1, 2)
    fetched = [os.path.basename(row.uri) for call in fetch.call_args_list for row in call.args[0]]
    assert sorted(fetched) == ["3.jpg", "copy_of_3.jpg"]
    assert sum(len(call.args[0]) for call in summarize.call_args_list) == 3
    assert sum(len(call.args[0]) for call in moments.call_args_list) <= 3 + publish.ROWS_PER_FILE


def test_unreadable_candidates_are_verified_by_the_next_update(extract, tmp_path):
    error = ImageError("unreadable: timed out")
    with mock.patch.object(duplicates, "fetch_rows", lambda rows: [error] * len(rows)):
        assert extract(tmp_path / "out", 1)["counts"]["copies"] == 0
    assert extract(tmp_path / "out", 1, 2)["counts"]["copies"] == 4


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_unchanged_feature_files_are_reused(extract, tmp_path, monkeypatch, has_hard_links):
    output, options = tmp_path / "out", {"fne_statistics": str(tmp_path / "reference")}
    if not has_hard_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "unsupported")))
    extract(tmp_path / "reference", 2)
    extract(output, 1, **options)
    write = spy_on_function(monkeypatch, publish, "write_shard")
    run = extract(output, 1, 0, **options)  # its row sorts first, so later files are renumbered
    for name in ("resnet", "fne"):
        written_count = sum(call.args[1][0].feature_set.name == name for call in write.mock_calls)
        assert 0 < written_count < sum(path.startswith(f"{name}/") for path in run["files"]) - 1
    assert_equal_to_first_run(extract, tmp_path, output, 1, 0, **options)


def test_failed_update_keeps_the_tables_and_a_deleted_file_is_rewritten(extract, tmp_path):
    output = tmp_path / "out"
    extract(output, 1)
    expected = pq.read_table(output / "resnet")
    with (
        mock.patch.object(duplicates, "find_duplicates", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        extract(output, 1, 2)
    assert pq.read_table(output / "resnet") == expected
    (output / "resnet/part-00000.parquet").unlink()
    assert_equal_to_first_run(extract, tmp_path, output, 1, 2)
