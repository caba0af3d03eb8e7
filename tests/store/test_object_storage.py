"""Jobs against bucket servers on loopback. Each scenario runs in a subprocess with Ray."""

import dataclasses
import gc
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import ANY

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ray import cloudpickle

from synvis.cli import main
from synvis.errors import LockLostError, SynvisError
from synvis.jobs.artifacts import ArtifactSpec
from synvis.jobs.doctor import checks
from synvis.jobs.doctor import pipeline as doctor
from synvis.jobs.extract.journal import Journal, read_outputs
from synvis.jobs.lifecycle import Output
from synvis.jobs.run import pipeline as run_pipeline
from synvis.store import locks, records, storage, tables
from synvis.store.runs import read_run
from tests.support import synthetic
from tests.support.helpers import (
    ROOT,
    build_tar,
    encode_test_image,
    find_free_port,
    generate_image,
    is_listening,
    run_in_background,
    run_scenario,
    run_stub_extraction,
    wait_until,
)

SYNSETS = ["n02084071", "n02121620", "n02958343", "n04536866"]


def set_faults(period, method="", servers=("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST")):
    for server in servers:
        address = f"{os.environ[server]}/faults/{period}/{method}"
        urllib.request.urlopen(urllib.request.Request(address, method="PUT")).close()


@pytest.fixture(scope="module")
def gcs():
    """A Google Cloud Storage server on loopback, which all clients are pointed at."""
    port = find_free_port()
    server = [sys.executable, ROOT / "tests/support/gcs_server.py", port]
    with (
        pytest.MonkeyPatch.context() as patch,
        run_in_background(server, stderr=subprocess.DEVNULL),
    ):
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        storage._get_bucket_filesystem.cache_clear()
        wait_until(lambda: is_listening(port))
        yield


@pytest.fixture(autouse=True)
def fault_free_servers(s3, gcs):
    set_faults(0)


@pytest.fixture(params=["s3", "gs"])
def directory(request):
    return f"{request.param}://data/{uuid.uuid4().hex}/out"


def run_every_job_with_faults():
    """Each job reads from one kind of bucket and writes to the other."""
    s3, files = boto3.client("s3"), synthetic.write_synthetic_dataset(Path(tempfile.mkdtemp()), 30)
    storage.upload_directory(files, "s3://data/tags")
    keys = [f"in/{SYNSETS[index % 4]}/#a b%20{index}.png" for index in range(20)]
    for index, key in enumerate(keys):
        s3.put_object(Bucket="data", Key=key, Body=encode_test_image(generate_image(index)))
        storage.write_bytes(f"gs://data/{key}", encode_test_image(generate_image(index)))
    s3.put_object(
        Bucket="data",
        Key="in/s.tar",
        Body=build_tar({"t/1.png": encode_test_image(generate_image(30))}),
    )
    storage.write_bytes("gs://data/m.csv", "\n".join(["uri", *keys, "in/gone.png"]).encode())
    set_faults(7, servers=["AWS_ENDPOINT_URL"])  # Google's client waits a second after each
    assert run_stub_extraction("gs://data/m.csv", "s3://data/listed")["error_causes"] == {
        "missing": 1
    }
    output_uri = "gs://data/all/out"
    assert run_stub_extraction("s3://data/in/", output_uri) == run_stub_extraction(
        "s3://data/in", f"{output_uri}/"
    )
    model = "--features @tags/features --vectors @tags/vectors.txt --gated-width 24 --epochs 1"
    for command in (
        "distance --features %out --output @d --tile 3",
        "compare --distances @d --output %c",
        f"train --synsets @tags/train.tsv {model} --output %model",
        "induce --model %model --gold @tags/test.tsv --features @tags/features "
        "--assume-synonyms --output %i",
        f"experiments --train @tags/train.tsv --test @tags/test.tsv {model} "
        "--parts scorer --seeds 2 --output @e",
        "report gs://data/all @d @e --output @report.html",
        "export csv --results gs://data/all --output %synsets.csv",
    ):
        main(command.replace("@", "s3://data/").replace("%", "gs://data/all/").split())
    set_faults(0)
    stored = s3.get_object(Bucket="data", Key="listed/fne/part-00000.parquet")["Body"].read()
    assert pq.read_table(io.BytesIO(stored)).num_rows == 20
    assert tables.read_table("s3://data/d/distances").num_rows == 10
    assert read_run("gs://data/all/c")["counts"] == {"labels": 4, "unmatched": 1}
    assert read_run("gs://data/all/i")["metrics"]["ari"] > 0.5
    assert tables.read_table("s3://data/e/scorer").num_rows == 3
    assert storage.read_bytes("s3://data/report.html").count(b'"data:image/webp;base64,') == 21
    assert not storage.list_files(f"{output_uri}/_work/scratch")


@pytest.mark.slow
def test_every_job_tolerates_transient_bucket_errors(wn):
    run_scenario(run_every_job_with_faults)


def test_link_or_copy_in_a_bucket_keeps_the_source(s3):
    source, target = "s3://data/copies/a", "s3://data/copies/staged/b"
    storage.write_bytes(source, b"content")
    storage.link_or_copy(source, target)
    assert storage.read_bytes(source) == storage.read_bytes(target) == b"content"


@dataclasses.dataclass
class Settings:
    output: str
    overwrite: bool = True


def produce_output(directory, version, names, after_write=lambda: None):
    output = Output(ArtifactSpec("job", 1, ("table", "other")), Settings(directory))

    def write_results():
        for name in names:
            storage.write_bytes(output.get_staged_path(name), version.encode())
        after_write()
        return {}

    return output.produce_results({"version": version}, "", write_results, shared_inputs=None)


def read_results(directory):
    files = [f.location for f in storage.list_files(directory) if "/_work/" not in f.location]
    return {
        location.removeprefix(f"{directory}/"): storage.read_bytes(location) for location in files
    }


def test_failed_overwrite_preserves_previous_results(directory):
    produce_output(directory, "old", ["table/1", "table/2", "other/1"])
    previous_results = read_results(directory)
    with pytest.raises(ZeroDivisionError):
        produce_output(directory, "new", ["table/1", "table/3"], lambda: 1 / 0)
    assert read_results(directory) == previous_results
    assert produce_output(directory, "old", [], pytest.fail) == read_run(directory)

    produce_output(directory, "newer", ["table/1"])
    assert read_results(directory) == {"table/1": b"newer", "run.json": ANY}
    assert not storage.exists(f"{directory}/other")


@pytest.mark.parametrize("move_count", range(3))
def test_next_run_completes_interrupted_publication(directory, monkeypatch, move_count):
    produce_output(directory, "old", ["table/1", "table/2", "other/1"])
    move, allowed_moves = storage.move, iter(range(move_count))

    def move_or_fail(source, target):
        if next(allowed_moves, None) is None:
            raise OSError("outage")
        move(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="outage"):
        patch.setattr(storage, "move", move_or_fail)
        produce_output(directory, "new", ["table/1", "table/3"])
    assert "run.json" not in read_results(directory)  # so nothing reads old and new files together
    produce_output(directory, "new", [], pytest.fail)
    assert read_results(directory) == {"table/1": b"new", "table/3": b"new", "run.json": ANY}


def test_directories_need_no_markers_or_bucket_permissions(directory):
    for name in ("a/deep/file", "b c/file", "file"):
        storage.write_bytes(f"{directory}/{name}", b"")
    assert storage.list_directories(directory) == [f"{directory}/a", f"{directory}/b c"]
    root = storage.get_parent(storage.get_parent(directory))
    assert storage.is_directory(root) and storage.get_parent(directory) in storage.list_directories(
        root
    )
    filesystem, path = storage.prepare_directory(f"{directory}/b c")
    filesystem.create_dir(f"{path}/as/ray/train/does")
    assert storage.list_directories(directory) == [f"{directory}/a", f"{directory}/b c"]
    storage.remove(directory)
    assert not storage.list_files(directory)


def test_gcs_objects_are_read_concurrently():
    def get_peak_concurrency():
        response = urllib.request.urlopen(f"{os.environ['STORAGE_EMULATOR_HOST']}/busiest")
        return json.load(response)["error"]["message"]

    objects = {f"gs://data/slow/{index}.gz": bytes([index]) * 300_000 for index in range(12)}
    storage.map_in_threads(
        lambda location: storage.write_bytes(location, objects[location]), objects
    )
    get_peak_concurrency()
    assert storage.map_in_threads(storage.read_bytes, objects) == list(objects.values())
    assert get_peak_concurrency() > 6


def test_failed_request_is_retried(directory):
    storage.write_json(f"{directory}.json", 1)
    set_faults(1000)
    assert storage.read_json(f"{directory}.json") == 1


def test_reads_shorter_than_the_error_message_are_retried(monkeypatch):
    table = pa.table({"label": ["a"], "embedding": [[1.0]]})
    tables.write_table("s3://data/short", table)
    storage.write_json("s3://data/short.json", 1)
    journal = Journal("s3://data/short_journal", "a")
    journal.append(["key"], {"fne": np.ones((1, 2), np.float16)})
    located = journal.locate_rows(pa.table({"key": ["key"]}))

    set_faults(2, "GET")  # each read's first attempt fails
    assert storage.read_json("s3://data/short.json") == 1
    assert records.is_parquet("s3://data/short/part-00000.parquet")
    with tables.open_parquet("s3://data/short/part-00000.parquet") as file:
        assert file.read()["label"] == table["label"]
    assert next(read_outputs(located, "fne"))[1].tolist() == [[1, 1]]

    set_faults(1, "GET")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with pytest.raises(OSError, match=r"short\.json: the request failed 2 times"):
        storage.read_json("s3://data/short.json")


def test_unpickled_s3_client_retries_without_quota():
    storage.write_bytes("s3://data/busy", b"")
    filesystem, path = storage.resolve_filesystem("s3://data/busy")
    unpickled = cloudpickle.loads(cloudpickle.dumps(filesystem))
    set_faults(2)
    assert all(unpickled.get_file_info(path).is_file for _ in range(120))


def run_outage_and_resume():
    locks.RENEWAL_SECONDS, locks.LEASE_SECONDS = 1.5, 3
    os.environ.update(SECONDS_PER_IMAGE="0.05", AWS_MAX_ATTEMPTS="1")
    for index in range(120):
        storage.write_bytes(f"s3://data/many/{index}.png", encode_test_image(generate_image(index)))

    def start_outage():
        wait_until(lambda: storage.list_files("s3://data/cut/_work/journal"))
        set_faults(1)

    threading.Thread(target=start_outage).start()
    with pytest.raises(SynvisError, match="AWS Error"):
        run_stub_extraction("s3://data/many", "s3://data/cut")
    set_faults(0)
    gc.collect()  # frees the failed job's actors, as the end of its process would
    counts = run_stub_extraction("s3://data/many", "s3://data/cut")["counts"]
    assert counts["written"] == 120 > counts["inferred"]


def test_job_fails_on_bucket_outage_and_resumes():
    run_scenario(run_outage_and_resume)


def test_lease_excludes_other_writers_until_it_expires(directory, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.5)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)
    work_directory = f"{directory}/_work"
    storage.write_bytes(f"{work_directory}/killed.lease", b"")
    with (
        locks.hold_exclusive_lock(work_directory),
        pytest.raises(SynvisError, match="another job"),
        locks.hold_exclusive_lock(work_directory),
    ):
        pass
    assert not storage.list_files(work_directory)


def test_require_lock_held_checks_the_storage(directory, tmp_path):
    for work_directory in (f"{directory}/_work", f"{tmp_path}/_work"):
        with (
            pytest.raises(LockLostError),
            locks.hold_exclusive_lock(work_directory) as require_lock_held,
        ):
            require_lock_held()
            lock_files = storage.list_files(work_directory)
            storage.remove(work_directory)
            # A delayed renewal recreates the heartbeat; another job recreates the local lock file.
            for file in lock_files:
                if file.location.endswith((".heartbeat.lease", "/lock")):
                    storage.write_bytes(file.location, b"")
            require_lock_held()
            pytest.fail("require_lock_held accepted a lost lock")


@pytest.mark.parametrize("in_main_thread", [True, False])
def test_a_lost_lease_stops_the_job_without_sigint(directory, monkeypatch, request, in_main_thread):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.2)
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    produce_output(directory, "old", ["table/1"])
    expected = read_results(directory)

    def lose_lease():
        for file in storage.list_files(f"{directory}/_work", recursive=False):
            if file.location.endswith(".lease"):
                storage.remove(file.location)
        wait_until(lambda: False, 20)

    arguments = (directory, "new", ["table/2"], lose_lease)
    with ThreadPoolExecutor(1) as pool, pytest.raises(LockLostError, match="lost the lock"):
        produce_output(*arguments) if in_main_thread else pool.submit(
            produce_output, *arguments
        ).result()
    assert read_results(directory) == expected
    assert storage.exists(f"{directory}/_work/claim.json")


def test_a_lost_lease_interrupts_ray_get(local_ray, monkeypatch):
    import ray

    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.2)
    pending = ray.remote(lambda: time.sleep(600)).remote()
    with pytest.raises(LockLostError), locks.hold_exclusive_lock("s3://data/blocked/_work"):
        threading.Timer(0.5, storage.remove, ["s3://data/blocked"]).start()
        ray.get(pending, timeout=30)
    ray.cancel(pending, force=True)


def test_run_starts_no_step_after_a_lost_lock(monkeypatch, tmp_path):
    def lose_lock(job, settings):
        raise LockLostError("lost the lock")

    monkeypatch.setattr(run_pipeline.registry, "run_job", lose_lock)
    with pytest.raises(LockLostError):
        run_pipeline._StepRunner(Settings(str(tmp_path))).run_step(
            "distance", "distances", features="f"
        )


def test_doctor_checks_bucket_and_deletes_its_objects(directory, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.5)
    with doctor._create_test_directory(directory) as trial_directory:
        assert checks.check_output_writable(trial_directory) == "wrote, moved, listed and locked"
        checks.check_output_shared(trial_directory)
    assert not storage.list_files(directory)
