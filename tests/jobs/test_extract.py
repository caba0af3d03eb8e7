import json
import shutil
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from PIL import Image
from sklearn.preprocessing import StandardScaler

from synvis.cli import main
from synvis.errors import SynvisError
from synvis.features.fne import FNE_DIM
from synvis.jobs.extract import bit_depth, pipeline, publish
from synvis.jobs.extract.settings import ExtractSettings
from synvis.kernels.view import View
from synvis.store import locks
from synvis.store.runs import read_run
from tests.support.helpers import (
    StubNetwork,
    create_stub_networks,
    encode_test_image,
    generate_image,
    patch_inference,
    read_dataframe,
    read_embedding_matrix,
    run_stub_extraction,
    write_photo_directory,
    write_test_file,
)

pytestmark = pytest.mark.usefixtures("local_ray")


def assert_same_tables(first, second):
    for name in ("resnet", "fne", "fne_statistics", "errors"):
        assert pq.read_table(first / name).equals(pq.read_table(second / name)), name


def run_extract_on_inputs(inputs, output, **settings):
    job_settings = ExtractSettings(inputs, str(output), device="cpu", **settings)
    view, dims = View((8, 8), (8, 8), "squash", "bilinear"), {"resnet": 192, "fne": FNE_DIM}
    return pipeline.run_job(
        job_settings, [StubNetwork(n, "projection", None, "a", view, w) for n, w in dims.items()]
    )


@pytest.fixture
def photos(tmp_path):
    return write_photo_directory(tmp_path / "in", 30)


def test_tables_contain_each_row_once_with_correct_features(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "ROWS_PER_FILE", 8)
    write_test_file(photos / "label0/empty.jpg", "")
    lines = [f"{p.relative_to(tmp_path)},{p.parent.name}" for p in photos.rglob("*.jpg")]
    lines += ["in/label0/0.jpg,second", "gone.jpg,x"]
    output = tmp_path / "out"
    run = run_stub_extraction(
        write_test_file(tmp_path / "m.csv", "\n".join(["uri,label", *lines])), output
    )
    assert run["counts"] == {"rows": 33, "written": 31, "errors": 2, "inferred": 30, "copies": 0}
    assert run["error_causes"] == {"empty": 1, "missing": 1}

    table = pq.read_table(output / "resnet").to_pydict()
    resized = [Image.open(uri).resize((8, 8), Image.Resampling.BILINEAR) for uri in table["uri"]]
    expected = np.maximum(np.stack(resized).reshape(31, -1) - 100.0, 0)
    np.testing.assert_array_equal(table["embedding"], expected)
    is_unique = np.array(table["label"]) != "second"
    scores = StandardScaler().fit(expected[is_unique]).transform(expected)
    ternary = np.where(scores > 0.15, 1, np.where(scores < -0.25, -1, 0))
    np.testing.assert_array_equal(read_embedding_matrix(output / "fne")[:, :192], ternary)

    assert duckdb.sql(f"select sum(len(embedding)) from '{output}/fne/*.parquet'").fetchall() == [
        (31 * 12416,)
    ]
    assert pd.read_parquet(output / "fne").embedding[0].dtype == np.int8
    assert pl.read_parquet(output / "resnet").shape == (31, 3)


@pytest.mark.usefixtures("in_process_inference")
def test_incremental_update_equals_fresh_run_and_infers_only_changed_images(photos, tmp_path):
    output = tmp_path / "out"
    broken = write_test_file(photos / "label1/broken.jpg", "not yet")
    run_stub_extraction(photos, output)
    mtime = (output / "run.json").stat().st_mtime_ns
    run_stub_extraction(photos, output)
    assert (output / "run.json").stat().st_mtime_ns == mtime

    write_test_file(broken, encode_test_image(generate_image(100)))
    write_test_file(photos / "label0/0.jpg", encode_test_image(generate_image(101)))
    write_test_file(photos / "new/1.png", encode_test_image(generate_image(102)))
    shutil.rmtree(photos / "label2")
    assert run_stub_extraction(photos, output)["counts"]["inferred"] == 3
    run_stub_extraction(photos, tmp_path / "fresh")
    assert_same_tables(output, tmp_path / "fresh")

    shutil.rmtree(output / "fne")
    assert run_stub_extraction(photos, output, keep_activations=True)["counts"]["inferred"] == 0
    assert_same_tables(output, tmp_path / "fresh")
    np.testing.assert_array_equal(
        read_embedding_matrix(output / "activations")[:, :192],
        read_embedding_matrix(output / "resnet"),
    )


@pytest.mark.usefixtures("in_process_inference")
def test_added_source_joins_corpus_and_infers_only_its_images(photos, tmp_path, capsys):
    output, posts = tmp_path / "out", tmp_path / "posts.csv"
    write_test_file(tmp_path / "p/1.png", encode_test_image(generate_image(40)))
    write_test_file(
        posts, "path,caption,likes,source\np/1.png,Hi #Sea #sun,7,app\ngone.png,#x,1,web\n"
    )
    run_stub_extraction(photos, output)
    options = {"hashtags": True, "label_column": "caption", "keep_columns": ("likes", "source")}
    sources = (f"instagram={posts}", str(photos))
    assert run_extract_on_inputs(sources, output, dry_run=True, **options)["counts"]["labels"] == 6
    assert "32 images, 6 labels, 33 rows" in (stdout := capsys.readouterr().out)
    assert "1 images to compute" in stdout

    run = run_extract_on_inputs(sources, output, **options)
    assert run["counts"] == {"rows": 33, "written": 32, "errors": 1, "inferred": 1, "copies": 0}
    joined = duckdb.sql(
        f"select source, path, likes, input_source, label from '{output}/images/*.parquet' "
        f"join '{output}/resnet/*.parquet' using (uri) where path like '%/1.%' order by all"
    )
    assert joined.fetchall() == [
        ("in", "label1/1.jpg", None, None, "label1"),
        ("instagram", "p/1.png", "7", "app", "sea"),
        ("instagram", "p/1.png", "7", "app", "sun"),
    ]
    assert pq.read_table(output / "images").num_rows == 31
    with pytest.raises(SynvisError, match=r"other settings.*posts\.csv"):
        run_stub_extraction(photos, output)


@pytest.mark.usefixtures("in_process_inference")
def test_first_release_output_recomputes_only_high_bit_depth_images(tmp_path):
    photos, output = write_photo_directory(tmp_path / "in/train", 6).parent, tmp_path / "out"
    write_test_file(photos / "train/label0/plain.tif", encode_test_image(generate_image(7), "TIFF"))
    write_test_file(
        photos / "train/label0/deep.tif", encode_test_image(Image.new("I;16", (9, 9), 4000), "TIFF")
    )
    with mock.patch.object(bit_depth, "assign_scaled_keys", lambda rows, _: (rows["key"], {})):
        run = run_stub_extraction(photos, output, label_depth=1)  # the keys and labels of 0.1.0
    del run["recipe"]["sources"]
    run["recipe"] |= {
        "input": str(photos),
        "uri_column": None,
        "label_column": None,
        "solution": None,
    }
    write_test_file(output / "run.json", json.dumps(run))
    counts = run_stub_extraction(photos, output)["counts"]
    assert counts == {"rows": 8, "written": 8, "errors": 0, "inferred": 1, "copies": 0}
    assert set(pq.read_table(output / "resnet")["label"].to_pylist()) == {
        "label0",
        "label1",
        "label2",
    }


@pytest.mark.usefixtures("in_process_inference")
def test_changed_settings_require_overwrite(photos, tmp_path):
    output = tmp_path / "out"
    before = run_stub_extraction(photos, output)
    for change in ({"fne_high": 0.5}, {"version": "b"}, {"features": ("fne",)}):
        with pytest.raises(SynvisError, match=r"other settings.*--overwrite"):
            run_stub_extraction(photos, output, **change)
    assert json.loads((output / "run.json").read_text()) == before
    assert (
        run_stub_extraction(photos, output, fne_high=0.5, overwrite=True)["counts"]["inferred"] == 0
    )
    assert (
        run_stub_extraction(photos, output, "b", features=("fne",), overwrite=True)["counts"][
            "inferred"
        ]
        == 30
    )
    assert not (output / "resnet").exists()


@pytest.mark.usefixtures("in_process_inference")
def test_output_with_foreign_files_or_held_lock_is_rejected(photos, tmp_path):
    user_file = write_test_file(tmp_path / "out/fne/mine.parquet", "mine")
    with pytest.raises(SynvisError, match="did not write"):
        run_stub_extraction(photos, tmp_path / "out")
    assert user_file.read_text() == "mine"
    with (
        locks.hold_exclusive_lock(f"{tmp_path}/busy/_work"),
        pytest.raises(SynvisError, match="another job"),
    ):
        run_stub_extraction(photos, tmp_path / "busy", overwrite=True)


@pytest.mark.usefixtures("in_process_inference")
def test_saved_statistics_apply_to_new_images(photos, tmp_path):
    run_stub_extraction(photos, tmp_path / "all")
    statistics = str(tmp_path / "all")
    run_stub_extraction(photos / "label0", photos / "label0/out", fne_statistics=statistics)
    np.testing.assert_array_equal(
        read_embedding_matrix(photos / "label0/out/fne"),
        read_embedding_matrix(tmp_path / "all/fne")[:10],
    )
    with pytest.raises(SynvisError, match="other VGG16 weights"):
        run_stub_extraction(photos, tmp_path / "other", "b", fne_statistics=statistics)


def test_input_without_readable_images_raises(tmp_path):
    write_test_file(tmp_path / "in/.DS_Store", "x")
    with pytest.raises(SynvisError, match="found no images"):
        run_stub_extraction(tmp_path / "in", tmp_path / "out")
    write_test_file(tmp_path / "in/a.jpg", "text")
    with pytest.raises(SynvisError, match=r"all 1 rows failed.*not an image"):
        run_stub_extraction(tmp_path / "in", tmp_path / "out")
    assert pq.read_table(tmp_path / "out/errors").num_rows == 1
    assert not (tmp_path / "out/run.json").exists()


def test_gpus_are_used_when_the_cluster_has_them(photos, tmp_path):
    write_test_file(photos / "label0/bad.jpg", "text")
    write_test_file(photos / "label0/other.png", encode_test_image(generate_image(50)))
    assert run_stub_extraction(photos, tmp_path / "gpu", device="auto")["device"] == "gpu"
    with patch_inference():
        run_stub_extraction(photos, tmp_path / "cpu")
    assert_same_tables(tmp_path / "gpu", tmp_path / "cpu")
    run_stub_extraction(photos, tmp_path / "jpeg", device="auto", gpu_decode=True)
    assert (
        np.abs(
            read_embedding_matrix(tmp_path / "jpeg/resnet")
            - read_embedding_matrix(tmp_path / "cpu/resnet")
        ).max()
        <= 2
    )


@pytest.mark.usefixtures("in_process_inference")
def test_the_sample_is_the_default_input(tmp_path, caplog):
    caplog.set_level("INFO", "synvis")
    assert run_stub_extraction(None, tmp_path)["counts"]["written"] == 72
    assert "built-in sample" in caplog.text


# The fractions for 20 synsets are from timm's VGG16 in float32 and scikit-learn.
@pytest.mark.parametrize(
    ("synset_count", "expected_fractions"),
    [
        (20, [(0.661, 0.117, 0.223), (0.507, 0.164, 0.329), (0.744, 0.093, 0.163)]),
        pytest.param(
            100,
            [(0.680, 0.097, 0.223), (0.506, 0.167, 0.327), (0.778, 0.061, 0.161)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_fne_value_fractions_on_real_photos_match_reference_values(
    extract_photo_features, synset_count, expected_fractions
):
    fne = read_embedding_matrix(extract_photo_features(synset_count) / "fne")
    assert len(fne) == 5 * synset_count
    parts = fne, fne[:, :4224], fne[:, -4096:]
    for part, expected in zip(parts, expected_fractions, strict=True):
        assert [(part == value).mean() for value in (-1, 0, 1)] == pytest.approx(
            expected, abs=0.005
        )


@pytest.mark.usefixtures("in_process_inference")
def test_default_feature_sets_update_existing_clip_table(tmp_path, monkeypatch):
    photos, output = write_photo_directory(tmp_path / "in", 4), tmp_path / "out"
    run_stub_extraction(photos, output, features=("resnet", "fne", "clip"))
    monkeypatch.setattr("synvis.jobs.extract.pipeline._describe_networks", create_stub_networks)
    write_test_file(photos / "label0/new.jpg", (photos / "label0/0.jpg").read_bytes())
    main(["extract", "--input", str(photos), "--output", str(output), "--device", "cpu"])
    assert (
        len(read_dataframe(output / "clip")) == 5
        and read_run(str(output))["counts"]["inferred"] == 1
    )
