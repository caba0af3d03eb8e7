"""`synvis.run`, with stub networks."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray

import synvis
from synvis.api.arguments import convert_options
from synvis.jobs.export.settings import ExportSettings
from synvis.jobs.run.settings import RunSettings
from synvis.models.names import SMALL_ENCODER
from tests.support.helpers import (
    build_python_command,
    encode_test_image,
    generate_image,
    write_test_file,
)

OPTIONS = {"features": "resnet", "device": "cpu", "encoder": SMALL_ENCODER}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_posts(post_ids, has_labels=False):
    """Without labels, `run` needs no sentence encoder."""
    columns = {"image": [encode_test_image(generate_image(n), "JPEG") for n in post_ids]}
    if has_labels:
        columns["label"] = [("cat", "rocket")[n % 2] for n in post_ids]
    return pd.DataFrame(columns, index=pd.Index(post_ids, name="post_id"))


def get_uri_by_post(results):
    return results.to_pandas("images").set_index("post_id").uri.to_dict()


def list_stored_images(output="out"):
    return {str(path.absolute()) for path in Path(output, "_inputs/images").iterdir()}


def test_changed_frame_computes_only_new_images_and_keeps_decisions(stand_in_networks, capsys):
    job_id = ray.get_runtime_context().get_job_id()
    results = synvis.run(create_posts(range(8), True), Path("out"), **OPTIONS)
    uri_by_post = get_uri_by_post(results)
    name = f"dataframe:images/{Path(uri_by_post[3]).name}"
    write_test_file(Path("out/decisions.csv"), f"action,tag,other,uri\ndrop,rocket,,{name}\n")
    foreign_file = write_test_file(Path("out/_inputs/images/notes.txt").absolute(), "mine")
    capsys.readouterr()

    posts = create_posts([9, 8, 7, 6, 5, 4, 3, 2], True)
    with ThreadPoolExecutor(1) as pool:  # off the main thread
        results = pool.submit(synvis.run, posts, "out", **OPTIONS).result()
    output = capsys.readouterr()
    assert "(2 images computed now)" in output.out and output.err.count("[extract]") == 1
    new_uri_by_post = get_uri_by_post(results)
    assert sorted(new_uri_by_post) == list(range(2, 10))
    assert all(new_uri_by_post[post] == uri_by_post[post] for post in range(2, 8))
    assert list_stored_images() == {*new_uri_by_post.values(), str(foreign_file)}
    assert list(results.training_set(min_score=0).to_pandas("dropped").post_id) == [3]
    assert ray.is_initialized() and ray.get_runtime_context().get_job_id() == job_id


def test_moved_output_reads_its_images_and_skips_the_work(stand_in_networks, capsys):
    synvis.run(posts := create_posts(range(3)), "out", **OPTIONS)
    shutil.move("out", "moved")
    assert set(get_uri_by_post(synvis.open_results("moved")).values()) == list_stored_images(
        "moved"
    )
    capsys.readouterr()
    results = synvis.run(posts, "moved", **OPTIONS)
    assert "(0 images computed now)" in capsys.readouterr().out
    # A table of the results names the stored images, which must then be kept.
    images = results.to_pandas("images")[["uri"]]
    synvis.run(images, "moved", overwrite=True, **OPTIONS)
    assert list_stored_images("moved") == set(images.uri)


def test_failed_call_keeps_the_saved_table(stand_in_networks):
    results = synvis.run(create_posts(range(3)), "out", **OPTIONS)
    content = (path := Path("out/_inputs/dataframe.parquet")).read_bytes()
    with pytest.raises(synvis.SynvisError, match="no table or sidecar file has a absent"):
        synvis.run(create_posts([5]), "out", label_column="absent", keep_columns="post_id")
    assert path.read_bytes() == content
    assert set(get_uri_by_post(results).values()) < list_stored_images()


def test_embeddings_array_is_stored_for_each_row(local_ray):
    vectors = np.random.default_rng(0).normal(size=(5, 16)).astype(np.float32)
    for post_ids in ([2, 0, 1], [4, 3, 2, 1]):
        results = synvis.run(create_posts(post_ids), "out", embeddings=vectors[post_ids])
        [name] = [
            name for name in results.tables if "embedding" in results.table(name).schema.names
        ]
        rows = results.to_pandas(name).merge(results.to_pandas("images"), on="uri")
        assert sorted(rows.post_id) == sorted(post_ids)
        np.testing.assert_allclose(np.stack(rows.embedding), vectors[rows.post_id], atol=1e-2)


def test_dry_run_accepts_an_existing_output(stand_in_networks):
    synvis.run(create_posts(range(3)), "out", **OPTIONS)
    assert synvis.run(create_posts(range(4)), "out", dry_run=True, **OPTIONS) is None


def test_dry_run_writes_nothing(capsys):
    assert synvis.run(create_posts(range(3), True), "out", dry_run=True) is None
    assert "3 images, 2 labels" in capsys.readouterr().out and not Path("out").exists()


def test_options_are_converted_to_the_settings_types():
    options = {"synsets": Path("a.tsv"), "features": "resnet", "keep_columns": pd.Index(["a", "b"])}
    assert convert_options(RunSettings, options | {"max_failed": 1, "min_images": np.int64(2)}) == {
        "gold": "a.tsv",
        "features": ("resnet",),
        "keep_columns": ("a", "b"),
        "max_failed": 1.0,
        "min_images": 2,
    }


@pytest.mark.parametrize("settings_type", [RunSettings, ExportSettings])
def test_every_option_accepts_its_default_and_rejects_another_type(settings_type):
    for name in settings_type.__dataclass_fields__.keys() - {"ALIASES", "REPEATABLE", "input"}:
        if hasattr(settings_type, name):
            options = {name: getattr(settings_type, name)}
            assert convert_options(settings_type, options) == options
        with pytest.raises(synvis.SynvisError, match=f"`{name}` must be"):
            convert_options(settings_type, {name: object()})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label_colum": "a"}, "the closest is `label_column`"),
        ({"hashtags": "yes"}, "`hashtags` must be True or False"),
        ({"min_images": True}, "`min_images` must be an integer"),
        ({"features": ["resnet", "clipp"]}, "one of 'resnet'"),
        ({"gold": "a", "synsets": "b"}, "given twice"),
        ({"input": []}, "empty list"),
        ({"input": {"path": ["a.jpg"]}}, "not this dict"),
        ({"input": [pd.DataFrame()]}, "or one pandas"),
        ({"input": "absent"}, "does not exist"),
    ],
)
def test_invalid_argument_raises_synvis_error(arguments, message):
    with pytest.raises(synvis.SynvisError, match=message):
        synvis.run(**arguments)


def test_import_loads_no_dataframe_library():
    code = """
import sys, synvis
print("pandas" in sys.modules)
synvis.run  # pyarrow then imports pandas, if it is installed
print({"polars", "datasets"} & set(sys.modules))
"""
    assert subprocess.check_output(build_python_command(code), text=True) == "False\nset()\n"


def test_append_adds_a_frame_once(stand_in_networks, capsys):
    synvis.run(create_posts([1, 2]).assign(author="a"), "out", keep_columns="author", **OPTIONS)
    capsys.readouterr()
    for computed_count in (2, 0):
        results = synvis.run(create_posts([3, 4]).assign(author="b"), "out", append=True, **OPTIONS)
        assert f"({computed_count} images computed now)" in capsys.readouterr().out
        author_by_post = results.to_pandas("images").set_index("post_id").author.to_dict()
        assert author_by_post == {1: "a", 2: "a", 3: "b", 4: "b"}
    with pytest.raises(synvis.SynvisError, match="overwrite"):
        synvis.run(create_posts([5]), "out", **OPTIONS)
    assert set(get_uri_by_post(results).values()) < list_stored_images()
