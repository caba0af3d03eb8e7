"""`--embeddings`, through the command line."""

import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.spatial.distance import cdist

from synvis.cleaning.vector_duplicates import assign_kept_vectors
from synvis.cli import main
from synvis.datasets.labeled_images import index_labeled_images
from synvis.datasets.tag_images import TagImages
from synvis.models.names import SMALL_ENCODER
from tests.support.helpers import write_photo_directory

LABELS = ("cat", "truck", "pizza")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, local_ray):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("synvis.jobs.extract.pipeline.resolve_network", None)


def run_command(line):
    main(line.split())


def generate_vectors(count=12, width=16, seed=0):
    """Row i is near the center of class i % 3."""
    centers = np.random.default_rng(9).normal(size=(3, width)) * 2
    noise = np.random.default_rng(seed).normal(size=(count, width))
    return (centers[np.arange(count) % 3] + noise).astype(np.float32)


def build_columns(count=12, prefix="id"):
    ids = [f"{prefix}{index}" for index in range(count)]
    return {"id": ids, "label": [LABELS[index % 3] for index in range(count)]}


def write_parquet(path, vectors=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if vectors is not None:
        columns["embedding"] = list(vectors)
    pq.write_table(pa.table(columns), path, row_group_size=5)


def query_rows(sql):
    return duckdb.sql(sql).fetchall()


def read_vectors(output="out"):
    rows = query_rows(f"select uri, label, embedding from '{output}/imported/*.parquet'")
    return {(uri.removeprefix(f"{Path.cwd()}/"), label): vector for uri, label, vector in rows}


def map_rows(ids, labels, vectors):
    return dict(zip(zip(ids, labels, strict=True), np.float32(vectors).tolist(), strict=True))


@pytest.mark.parametrize(
    ("dtype", "list_type"),
    [
        ("float16", pa.list_),
        ("float32", lambda item: pa.list_(item, 16)),
        ("float64", pa.large_list),
        ("int8", pa.list_),
        ("float32", None),
    ],
)
def test_parquet_forms(dtype, list_type):
    vectors, columns = (generate_vectors() * 10).astype(dtype), build_columns()
    if list_type:
        stored = {"z": pa.array(list(vectors), list_type(pa.from_numpy_dtype(vectors.dtype)))}
    else:
        stored = {f"emb_{index}": vectors[:, index] for index in sorted(range(16), key=str)}
    write_parquet("v.parquet", **columns, **stored)
    run_command("extract --embeddings v.parquet --output out")
    assert read_vectors() == map_rows(*columns.values(), vectors)


def test_directories_and_tables_without_ids():
    vectors, labels = generate_vectors(), build_columns()["label"]
    write_parquet("parts/train.parquet", vectors[:9], label=labels[:9])
    write_parquet("parts/test.parquet", vectors[9:], label=labels[9:])
    run_command("extract --embeddings parts --output out")
    ids = [f"parts/{name}.parquet#{n}" for name, k in (("train", 9), ("test", 3)) for n in range(k)]
    assert read_vectors() == map_rows(ids, labels, vectors)
    splits = query_rows("select split, count(*) from 'out/images/*.parquet' group by 1 order by 1")
    assert splits == [("test", 3), ("train", 9)]

    np.save("x.npy", np.asfortranarray(vectors))
    Path("y.csv").write_text("\n".join(["label", *labels]))
    run_command("extract --embeddings x.npy --input y.csv --output labels")
    assert read_vectors("labels") == map_rows([f"y.csv#{n}" for n in range(12)], labels, vectors)

    Path("clip/img_emb").mkdir(parents=True)
    urls = [f"https://example.invalid/{index}.jpg" for index in range(12)]
    for index, span in ((2, slice(7)), (10, slice(7, 12))):
        np.save(f"clip/img_emb/img_emb_{index}.npy", vectors[span])
        write_parquet(f"clip/metadata/metadata_{index}.parquet", url=urls[span], label=labels[span])
    run_command("extract --embeddings clip --output retrieved")
    assert read_vectors("retrieved") == map_rows(urls, labels, vectors)


def test_npy_stays_aligned_with_manifest_rows():
    rows = "z,cat;dog", "y,", ",", "z,pet", ",dog", "x,dog", "w,cat", "v,cat", "u,cat", "u,dog"
    Path("m.csv").write_text("\n".join(["id,label", *rows, "", "a,dog", "b,cat", ""]))
    vectors = generate_vectors()
    vectors[3], vectors[5, 2], vectors[6] = vectors[0], np.nan, 0
    np.save("v.npy", vectors)
    run_command("extract --input m.csv --embeddings v.npy --output out --label-separator ;")
    labels = "cat", "dog", "pet", None, "cat", "dog", "cat"
    assert read_vectors() == map_rows("zzzyvab", labels, vectors[[0, 0, 0, 1, 7, 10, 11]])
    assert query_rows(
        "select uri, split_part(error, ':', 1) from 'out/errors/*.parquet' order by 1"
    ) == [
        ("", "missing"),
        *[("u", "conflicting vectors")] * 2,
        ("w", "invalid vector"),
        ("x", "invalid vector"),
    ]


@pytest.mark.parametrize(
    "spelling", ["{0}/{1}.jpg", "photos/{0}/{1}.jpg", "/old/{0}/{1}.jpg", "{1}"]
)
def test_join_to_image_directory(spelling):
    write_photo_directory(Path("photos"), 6)
    vectors, order = generate_vectors(7), [6, 4, 2, 0, 1, 3]
    write_parquet(
        "v.parquet", vectors[order], id=[spelling.format(f"label{n % 3}", n) for n in order]
    )
    run_command("extract --input photos --embeddings v.parquet --output out --no-duplicates")
    labels = [f"label{index % 3}" for index in range(5)]
    uris = [f"photos/{label}/{index}.jpg" for index, label in enumerate(labels)]
    assert read_vectors() == map_rows(uris, labels, vectors[:5])
    counts = json.loads(Path("out/run.json").read_text())["counts"]
    assert (counts["errors"], counts["unmatched_vectors"], counts["without_files"]) == (1, 1, 0)


def test_files_are_measured_and_joined_by_a_shared_column():
    write_photo_directory(Path("photos"), 3, label_count=1)
    shutil.copy("photos/label0/0.jpg", "photos/label0/3.jpg")
    lines = (f"photos/label0/{index}.jpg,k{index},cat" for index in range(6))
    Path("m.csv").write_text("\n".join(["path,id,label", *lines]))
    vectors = generate_vectors(6)[[0, 1, 1, 3, 4, 4]]
    write_parquet("v.parquet", vectors[::-1], id=[f"k{index}" for index in range(6)][::-1])
    run_command("extract --input m.csv --embeddings v.parquet --output out")
    groups = "select list(uri[-5] order by uri) from 'out/duplicates/*.parquet' group by \"group\""
    assert sorted(query_rows(groups)) == [(["0", "3"],), (["4", "5"],)]
    assert query_rows("select count(*) from 'out/quality/*.parquet'") == [(4,)]


def test_bad_inputs_name_their_cause():
    vectors, columns = generate_vectors(), build_columns()
    write_parquet("m.parquet", **columns)
    write_parquet("v.parquet", vectors, **columns)
    write_parquet("ragged.parquet", [*vectors[:-1], vectors[-1, :5]], **columns)
    write_parquet("two.parquet", vectors, **columns, text_embedding=list(vectors + 1))
    write_parquet("other.parquet", vectors, id=build_columns(prefix="other")["id"])
    write_parquet("unlabelled.parquet", vectors, id=columns["id"], kind=columns["label"])
    for name, array in {"short": vectors[1:], "flat": vectors[0], "v": vectors}.items():
        np.save(f"{name}.npy", array)
    np.save("objects.npy", vectors.astype(object))
    messages = {
        "--input m.parquet --embeddings short.npy": "11 vectors, but .*m.parquet has 12 rows",
        "--input m.parquet --embeddings flat.npy": r"shape \(16,\), but must be 2-D",
        "--input m.parquet --embeddings objects.npy": "Python objects",
        "--input m.parquet --embeddings other.parquet": "no id in .*other0.*id0",
        "--embeddings v.npy": "needs a manifest as --input",
        "--embeddings absent.npy": "does not exist",
        "--embeddings m.parquet": "has no vectors",
        "--embeddings ragged.parquet": r"mixed widths: \[5, 16\]",
        "--embeddings two.parquet": "text_embedding and embedding; choose one with --vector-column",
        "--embeddings unlabelled.parquet": f"{Path.cwd()}/unlabelled.parquet has no label",
        "--embeddings v.parquet --backbone vgg16": "--backbone has no effect with --embeddings",
        "--input v.parquet": "no image file was found.*pass --embeddings .*v.parquet",
    }
    for options, message in messages.items():
        with pytest.raises(SystemExit, match=message):
            run_command(f"run {options} --output out")
    run_command("run --embeddings v.parquet --output out --dry-run")
    assert not Path("out").exists()
    run_command("extract --embeddings two.parquet --vector-column text_embedding --output out")
    assert read_vectors() == map_rows(*columns.values(), vectors + 1)


def test_rerun_and_append(monkeypatch):
    first, second, third = (build_columns(prefix=prefix) for prefix in "abc")
    Path("project").mkdir()
    monkeypatch.chdir("project")
    for seed in (0, 1):
        write_parquet("day1.parquet", generate_vectors(seed=seed), **first)
        run_command("extract --embeddings day1.parquet --output out")
        expected = map_rows(*first.values(), generate_vectors(seed=seed))
        assert read_vectors() == expected
    write_parquet("day2.parquet", **second)
    np.save("day2.npy", generate_vectors(seed=2))
    with pytest.raises(SystemExit, match=r"day2\.parquet has no --embeddings"):
        run_command("extract --append --input day2.parquet --output out")
    run_command("extract --append --input day2.parquet --embeddings day2.npy --output out")
    Path.cwd().rename(moved := Path.cwd().with_name("moved"))
    monkeypatch.chdir(moved)
    write_parquet("day3.parquet", generate_vectors(seed=3), **first)
    with pytest.raises(SystemExit, match="'a0' has different vectors in"):
        run_command("extract --append --embeddings day3.parquet --output out")
    write_parquet("day3.parquet", generate_vectors(seed=3), **third)
    run_command("extract --append --embeddings day3.parquet --output out")
    expected |= map_rows(*second.values(), generate_vectors(seed=2))
    assert read_vectors() == expected | map_rows(*third.values(), generate_vectors(seed=3))


@pytest.mark.parametrize("width", [1, 2, 3, 4096])
def test_features_do_not_depend_on_offset_or_scale(width):
    vectors, features = generate_vectors(30, width), []
    for name, values in (("plain", vectors), ("shifted", vectors * 1e6 + 1e8)):
        write_parquet(f"{name}.parquet", values, **build_columns(30))
        run_command(f"extract --embeddings {name}.parquet --output {name}")
        ((_, read_features),) = index_labeled_images(TagImages(name)).create_readers(np.arange(30))
        features.append(read_features()[0])
    centered = vectors - vectors.mean(axis=0)
    expected = centered / np.sqrt((centered**2).sum(axis=1).mean())
    np.testing.assert_allclose(features[0][:, :width], expected, atol=1e-4)
    np.testing.assert_allclose(*features, atol=1e-4)


@pytest.mark.parametrize("dimension", [1, 2, 4, 8, 64])
def test_only_planted_pairs_are_duplicates(dimension):
    rng = np.random.default_rng(dimension)
    points = rng.normal(size=(1000, dimension)) @ rng.normal(size=(dimension, 64))
    assert (assign_kept_vectors(np.float32(points)) == np.arange(1000)).all()
    if dimension >= 8:
        copies = points[:20] + 0.01 * rng.normal(size=(20, 64))
        kept = assign_kept_vectors(np.float32(np.vstack([points, copies])))
        assert kept.tolist() == [*range(1000), *range(20)]


def test_distinct_vectors_are_not_exact_duplicates():
    vectors = generate_vectors(3000)
    vectors[7] = vectors[2999]
    pq.write_table(pa.table(build_columns(3000) | {"embedding": list(vectors)}), "v.parquet")
    run_command("extract --embeddings v.parquet --output out")
    rows = query_rows("select uri, kept, exact from 'out/duplicates/*.parquet'")
    assert rows == [("id2999", True, True), ("id7", False, True)]


def test_run_without_image_files(capsys, caplog):
    vectors, columns = generate_vectors(180, 32) * 50 + 1000, build_columns(180)
    columns["label"][0], vectors[10], vectors[11] = "truck", vectors[4], vectors[5] + 0.5
    write_parquet("v.parquet", vectors, **columns)
    run_command(f"run --embeddings v.parquet --output out --encoder {SMALL_ENCODER}")
    assert "can no longer be read" not in caplog.text
    assert '"imagesWithoutFiles":180' in Path("out/report.html").read_text()
    assert query_rows("select uri from 'out/synsets/image_scores/*.parquet' where noise") == [
        ("id0",)
    ]
    table = "out/features/duplicates/*.parquet"
    duplicates = f"select list(uri order by uri), bool_and(exact) from '{table}'"
    assert sorted(query_rows(f'{duplicates} group by "group"')) == [
        (["id10", "id4"], True),
        (["id11", "id5"], False),
    ]
    centered, labels = vectors - vectors.mean(axis=0, dtype=float), np.array(columns["label"])
    means = [centered[labels == label].mean(axis=0, keepdims=True) for label in LABELS]
    capsys.readouterr()
    run_command("lookup distance cat truck --results out")
    expected = cdist(means[0], means[1], "cosine").item()
    assert float(capsys.readouterr().out) == pytest.approx(expected, abs=1e-3)
    run_command("lookup similar id3 --results out --count 4")
    nearest = cdist(centered[3:4], centered, "cosine")[0].argsort()[:4]
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("\t")[0] for line in lines] == [f"id{index}" for index in nearest]
    run_command("export manifest --results out --output clean.parquet")
    assert query_rows("select count(*), count_if(uri = 'id0') from 'clean.parquet'") == [(179, 0)]
    for line, message in {
        "lookup similar new.jpg": "no network to embed a new image",
        "lookup search cat": "no network to embed a text",
        "export imagefolder --output files": "need no files: manifest, dropped",
    }.items():
        with pytest.raises(SystemExit, match=message):
            run_command(f"{line} --results out")
