import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from synvis.cli import main, parse_settings
from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows
from synvis.datasets.listing import list_rows
from synvis.datasets.source import Source, parse_sources
from synvis.errors import SynvisError
from tests.support.helpers import build_tar, write_test_file
from tests.support.images import encode_test_image, generate_image


def read_label_content_pairs(location, **options):
    """Return each row as (label, bytes or error cause)."""
    listing_rows = rows.from_table(list_rows(Source(str(location), **options)))
    actual = [(row.label, row.error.partition(":")[0]) for row in listing_rows if row.error]
    valid_rows = [row for row in listing_rows if not row.error]
    for row, data in zip(valid_rows, fetch_rows(valid_rows), strict=True):
        actual.append((row.label, data if isinstance(data, bytes) else str(data).partition(":")[0]))
    return sorted(actual, key=str)


def test_directory_labels_skip_ignored_files(tmp_path):
    for name in ["cat/deep/a.JPG", "n01443537_1.jpeg", "loose", "#tag é/b%20.png", ".22/c.jpg"]:
        write_test_file(tmp_path / name, name[0])
    for name in [".DS_Store", "cat/._a.JPG", "Thumbs.db", "__MACOSX/x.jpg", "cat/deep/a.json"]:
        write_test_file(tmp_path / name, "ignored")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    (tmp_path / "cat/gone.jpg").symlink_to(tmp_path / "nothing")
    write_test_file(tmp_path / os.fsdecode(b"cat/\xff.jpg"), "x")
    assert set(read_label_content_pairs(tmp_path)) == {
        ("cat", b"c"), ("n01443537", b"n"), (None, b"l"), ("#tag é", b"#"), (".22", b"."),
        ("cat", "missing"), ("cat", "unreadable"),
    }  # fmt: skip


@pytest.fixture
def image_directory(tmp_path):
    write_test_file(tmp_path / "i/a.jpg", "A")
    write_test_file(tmp_path / "i/b, c.jpg", "B")
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        'uri,label\ni/a.jpg,007\n"i/b, c.jpg",na\n',
        "\ufeffPath;Tag\r\ni/a.jpg;007\r\n;\r\n\r\ni/b, c.jpg;na",
        "My photos\n\nWNID\t URI \n007\ti\\a.jpg\nna\t./i/b, c.jpg\n",
        'sep=,\nuri, label,\r./i/a.jpg, 007,\r"i/b, c.jpg", na,\r',
        '{"path": "i/a.jpg", "label": "007"}\n\n{"path": "i/b, c.jpg", "label": "na"}\n',
    ],
)
def test_manifest_dialects_are_parsed(image_directory, text):
    assert read_label_content_pairs(write_test_file(image_directory / "m.txt", text)) == [
        ("007", b"A"),
        ("na", b"B"),
    ]


def test_parquet_manifest_with_several_labels_and_named_columns(image_directory):
    table = pa.table({"f": ["i/a.jpg", "nope", None], "t": [["x", "y"], [], ["z"]]})
    pq.write_table(table, image_directory / "m.parquet")
    actual = read_label_content_pairs(
        image_directory / "m.parquet", uri_column="f", label_column="t"
    )
    assert actual == [("x", b"A"), ("y", b"A"), ("z", "missing"), (None, "missing")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("photo,label\na,b\n", "no uri or path column.*--uri-column"),
        ("a,cat\nb,dog\n", "no header with a uri or path"),
        ("uri,animal\na,b\n", "--label-column"),
        ("uri,label\na,b,c\n", "line 2: 3 cells"),
        ('uri,label\n"a,b\nc,d\n', "unexpected end"),
        ("uri,label\n", "found no images"),
        ('{"uri": "a"}\n{oops\n', "line 2"),
        ("uri,label\né,b\n".encode("latin-1"), "not UTF-8"),
    ],
)
def test_invalid_manifests_raise_errors(tmp_path, text, message):
    with pytest.raises(SynvisError, match=message):
        read_label_content_pairs(write_test_file(tmp_path / "m.csv", text))


def test_hugging_face_class_ids_are_decoded(tmp_path):
    metadata = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    cells = [{"bytes": data, "path": None} for data in (b"A", b"B", None, b"D")]
    table = pa.table({"image": cells, "label": [0, 1, 1, -1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(metadata)})
    pq.write_table(table, tmp_path / "train.parquet", row_group_size=3)
    expected = [("cat", b"A"), ("dog", "missing"), ("dog", b"B"), (None, b"D")]
    assert (
        read_label_content_pairs(tmp_path)
        == read_label_content_pairs(tmp_path / "train.parquet")
        == expected
    )


@pytest.mark.parametrize(("name", "mode"), [("00000.tar", "w"), ("00000.TAR.GZ", "w:gz")])
def test_webdataset_sidecars_label_images(tmp_path, name, mode):
    members = {"0.cls": b"7\n", "0.jpg": b"A", "1.jpg": b"B", "1.json": b'{"tag": ["x", "y"]}'}
    write_test_file(
        tmp_path / name, build_tar(members | {"1.txt": b"a caption", "._1.jpg": b"ignored"}, mode)
    )
    assert read_label_content_pairs(tmp_path) == [("7", b"A"), ("x", b"B"), ("y", b"B")]
    assert ("a caption", b"B") in read_label_content_pairs(tmp_path, label_column="txt")


def test_img2dataset_metadata_is_not_an_image(tmp_path):
    write_test_file(tmp_path / "00000.tar", build_tar({"0.jpg": b"A", "0.json": b'{"label": "x"}'}))
    write_test_file(tmp_path / "00000_stats.json", "{}")
    pq.write_table(pa.table({"url": ["u"]}), tmp_path / "00000.parquet")
    assert read_label_content_pairs(tmp_path) == [("x", b"A")]


@pytest.mark.parametrize("byte_count", [1024, 1100, 1800])
def test_truncated_tar_yields_intact_members_and_error_row(tmp_path, byte_count):
    archive = build_tar({"x/a.jpg": b"A", "x/b.jpg": b"B" * 600})
    actual = read_label_content_pairs(write_test_file(tmp_path / "t.tar", archive[:byte_count]))
    assert ("x", b"A") in actual
    assert (None, "corrupt") in actual


def test_imagenet_tar_names_label_images(tmp_path):
    inner = {f"n0000000{n}.tar": build_tar({"1.JPEG": b"%d" % n}) for n in (1, 2)}
    for name, content in inner.items():
        write_test_file(tmp_path / "train" / name, content)
    nested = write_test_file(tmp_path / "ILSVRC2012_img_train.tar", build_tar(inner))
    expected = [("n00000001", b"1"), ("n00000002", b"2")]
    assert (
        read_label_content_pairs(tmp_path / "train") == read_label_content_pairs(nested) == expected
    )


def test_imagenet_solution_file_labels_images(tmp_path):
    directory = write_test_file(
        tmp_path / "ILSVRC/Data/CLS-LOC/val/ILSVRC2012_val_00000001.JPEG", "A"
    ).parent
    solution = "ImageId,PredictionString\nILSVRC2012_val_00000001,n01751748 1 2 3 4\n"
    write_test_file(tmp_path / "LOC_val_solution.csv", solution)
    assert read_label_content_pairs(directory) == [("n01751748", b"A")]


def test_an_oversized_file_is_not_read(tmp_path):
    os.truncate(write_test_file(tmp_path / "a.jpg", ""), rows.MAX_FILE_BYTES + 1)
    assert read_label_content_pairs(tmp_path) == [(None, "oversized")]


def test_inputs_are_parsed_from_flags_and_toml(tmp_path):
    def parse_input(*flags):
        return parse_settings("extract", list(map(str, flags))).input

    assert parse_input() is None
    assert parse_input("--input", "a", "--input", "n=b") == ("a", "n=b")
    assert parse_input("--config", write_test_file(tmp_path / "s.toml", 'input = "a"')) == "a"
    assert parse_input("--config", write_test_file(tmp_path / "s.toml", 'input = ["a", "b"]')) == (
        "a",
        "b",
    )
    assert parse_input("--config", tmp_path / "s.toml", "--input", "c") == "c"


def test_sources_have_names_and_scoped_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_test_file(tmp_path / "split=val/1.jpg", "")
    sources = parse_sources(
        ["a/m.csv.gz", "x=b.tar", "split=val"], Source("", label_column="x=txt")
    )
    assert [(s.name, s.label_column) for s in sources] == [
        ("m", None),
        ("x", "txt"),
        ("split=val", None),
    ]
    for duplicates in (["a", "n=a"], ["n=a", "n=b"]):
        with pytest.raises(SynvisError, match=r"twice|two inputs"):
            parse_sources(duplicates, Source(""))


def test_a_dry_run_writes_nothing_and_starts_no_ray(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("synvis.datasets.trees._CONTAINER_BYTES_PER_TASK", 1)
    monkeypatch.setattr("synvis.runtime.cluster.connect_ray", lambda: pytest.fail("Ray"))
    for split in ("train", "val"):
        members = dict.fromkeys(["cat/1.jpg", "dog/1.jpg"], encode_test_image(generate_image(0)))
        write_test_file(tmp_path / f"in/{split}.tar", build_tar(members))
    main(["extract", "--input", f"{tmp_path}/in", "--output", f"{tmp_path}/out", "--dry-run"])
    stdout = capsys.readouterr().out
    assert "Commonest labels: cat (2), dog (2)\nSplits: train (2), val (2)\nEstimate" in stdout
    assert not (tmp_path / "out").exists()
