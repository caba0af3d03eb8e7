"""--dry-run reports unreadable rows, and its advice works when followed."""

import json
import shlex

import pytest

from synvis.cli import main
from tests.support.helpers import build_tar, write_test_file
from tests.support.images import encode_test_image, generate_image
from tests.support.layouts import encode_files, write_files

JPEG = encode_test_image(generate_image(0))


def run_dry(tmp_path, *options, command="extract"):
    main([command, *map(str, options), "--output", f"{tmp_path}/out", "--dry-run"])


@pytest.mark.parametrize("command", ["extract", "run"])
def test_missing_files_fail_until_the_advice_is_followed(tmp_path, capsys, command):
    write_files(tmp_path, {"a/m.csv": "path,label\n1.jpg,cat\n", "b/1.jpg": JPEG})
    options = ["--input", tmp_path / "a/m.csv"]
    with pytest.raises(SystemExit, match=r"1 of 1 rows would fail.*--max-failed 0\.5"):
        run_dry(tmp_path, *options, command=command)
    stdout = capsys.readouterr().out
    assert f"1 missing: no such file, such as '{tmp_path}/a/1.jpg'" in stdout
    assert "--image-folder" in stdout
    run_dry(tmp_path, *options, "--image-folder", tmp_path / "b", command=command)
    assert "cannot be read" not in capsys.readouterr().out


def test_empty_files_and_documents_count_against_max_failed(tmp_path, capsys):
    write_files(tmp_path / "in", {"cat/1.jpg": JPEG, "cat/2.jpg": b"", "dog/a.pdf": "x"})
    with pytest.raises(SystemExit, match="2 of 3 rows would fail"):
        run_dry(tmp_path, "--input", tmp_path / "in")
    stdout = capsys.readouterr().out
    assert "1 empty:" in stdout and "1 not an image:" in stdout
    run_dry(tmp_path, "--input", tmp_path / "in", "--max-failed", "0.7")


@pytest.mark.parametrize("url_column", ["url", "uri", "it's $(a link)"])
@pytest.mark.parametrize("suffix", [".jpg", "?size=2"])
def test_url_column_gives_a_quoted_img2dataset_command(tmp_path, capsys, url_column, suffix):
    table = tmp_path / "my $posts.csv"
    table.write_text(f"id,{url_column},species\n7,https://a.invalid/1{suffix},cat\n")
    with pytest.raises(SystemExit, match="would fail"):
        run_dry(tmp_path, "--input", table)
    lines = capsys.readouterr().out.splitlines()
    _, *arguments = shlex.split(next(line for line in lines if line.startswith("  img2dataset")))
    values = dict(zip(arguments[::2], arguments[1::2], strict=True))
    assert (values["--url_list"], values["--url_col"]) == (str(table), url_column)
    assert json.loads(values["--save_additional_columns"]) == ["id", "species"]
    sample = {"000000000.jpg": JPEG, "000000000.json": {"id": 7, "species": "cat"}}
    shard = tmp_path / values["--output_folder"] / "00000.tar"
    write_test_file(shard, build_tar(encode_files(sample)))
    advice = next(line for line in lines if line.startswith("Then use: "))
    run_dry(tmp_path, *shlex.split(advice.removeprefix("Then use: ")))
    assert "Commonest labels: cat (1)" in capsys.readouterr().out


def test_undecodable_images_fail(tmp_path, capsys):
    write_files(tmp_path / "in", {"cat/1.jpg": JPEG, "cat/2.jpg": b"<html>", "dog/3.jpg": b"<p>"})
    with pytest.raises(SystemExit, match="2 of 3 sampled images cannot be decoded: 2 not an image"):
        run_dry(tmp_path, "--input", tmp_path / "in")
    run_dry(tmp_path, "--input", tmp_path / "in", "--max-failed", "0.7")
    assert "2 of 3 sampled" in capsys.readouterr().out


@pytest.mark.usefixtures("stand_in_networks")
def test_bad_weights_and_changed_settings_fail(tmp_path):
    write_files(tmp_path, {"a/cat/1.jpg": JPEG, "b/dog/2.jpg": JPEG, "w.pt": b"PK" * 20})
    with pytest.raises(SystemExit, match="not a safetensors file"):
        run_dry(tmp_path, "--input", tmp_path / "a", "--weights", tmp_path / "w.pt")
    main(["extract", "--input", f"{tmp_path}/a", "--output", f"{tmp_path}/out", "--device", "cpu"])
    with pytest.raises(SystemExit, match="--input now lacks"):
        run_dry(tmp_path, "--input", tmp_path / "b")
    with pytest.raises(SystemExit, match=r"instead of --fne-high 0\.3"):
        run_dry(tmp_path, "--input", tmp_path / "a", "--fne-high", "0.3")
    run_dry(tmp_path, "--input", tmp_path / "b", "--append")
