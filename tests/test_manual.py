"""The manual's commands, queries and examples, run with the published weights."""

import contextlib
import csv
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from nltk.corpus import CorpusReader, LazyCorpusLoader
from PIL import Image

import synvis
from synvis.cli import main, parse_settings
from synvis.models.names import SMALL_ENCODER
from synvis.store.runs import read_run
from synvis.tag_files import wordnet
from tests.support.browser import open_report, wait_for_text
from tests.support.helpers import (
    ROOT,
    patch_inference,
    patch_training,
    read_dataframe,
    read_documented_columns,
    read_embedding_matrix,
    write_test_file,
)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = ROOT / "synvis/sample"
# Extra flags that only reduce each command's run time.
FAST_FLAGS = {
    "run": ["--features", "resnet", "fne"],
    "train": ["--encoders", SMALL_ENCODER, "--epochs", "1"],
    "experiments": ["--encoders", SMALL_ENCODER, "--parts", "scorer", "--seeds", "1"],
}


def read_code_blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [block for page in PAGES for block in re.findall(pattern, page.read_text(), re.M | re.S)]


def parse_documented_commands():
    """Yield each documented command's arguments, and whether it targets a cluster."""
    for line in "\n".join(read_code_blocks("sh")).splitlines():
        if match := re.search(r"(?:^|&& )synvis (.*)|python jobs/(\w+)\.py([^']*)", line):
            yield shlex.split(match[1] or match[2] + match[3], comments=True), "ray " in line


@pytest.fixture(scope="module")
def manual_directory(wn, local_ray, tmp_path_factory):
    """A directory with the manual's input files, in which every command has run in order."""
    directory = tmp_path_factory.mktemp("home")
    with open(SAMPLE / "manifest.csv") as file:
        for index, row in enumerate(csv.DictReader(file)):
            label = row["tag"] if index < 24 else row["label"]
            if index < 42:
                write_test_file(
                    directory / "photos" / label / f"{index}.jpg",
                    (SAMPLE / row["path"]).read_bytes(),
                )
    write_test_file(directory / "photos/coffee/notes.jpg", "not a picture")
    shutil.copy(SAMPLE / "images/rocket_0.jpg", directory / "new.jpg")
    shutil.copy(SAMPLE / "synsets.tsv", directory / "known.tsv")
    write_test_file(directory / "tags.txt", "sofa\ncouch\nviolin\n")
    write_test_file(directory / "test.tsv", "cat\tkitty\nsofa\tcouch\n")
    with contextlib.chdir(directory), patch_training(), contextlib.ExitStack() as patches:
        for arguments, is_cluster_command in parse_documented_commands():
            if is_cluster_command:
                parse_settings(arguments[0], arguments[1:])
            elif arguments != ["extract"]:  # test_extract.py runs the sample alone
                main(arguments + FAST_FLAGS.get(arguments[0], []))
                patches.enter_context(patch_inference())  # only the first command starts actors
        # Later pages extract out/features again, and the queries read these distances.
        main(["distance", "--features", "out/features", "--output", "out/distances"])
        yield directory


def test_sample_runs_every_step_and_renders_a_report(manual_directory, browser):
    steps = ["features", "distances", "comparison", "model", "synsets"]
    assert all(read_run(str(manual_directory / "synvis-output" / step)) for step in steps)
    main(["report", "synvis-output", "study/paper", "--output", "all.html"])
    open_report(browser, manual_directory / "all.html")
    sections = browser.find_elements("css selector", "section")
    assert " ".join(section.get_attribute("id") for section in sections) == (
        "overview grid synsets suggestions noise duplicates hierarchy tags map heatmap lexical "
        "training experiments failures"
    )
    browser.find_element("xpath", "//option[.='WordNet family']").click()
    assert (
        len(
            {
                pin.value_of_css_property("color")
                for pin in browser.find_elements("class name", "pin")
            }
        )
        > 2
    )
    browser.find_element("id", "search").send_keys("kitty\n")
    assert "show=kitty" in browser.current_url
    wait_for_text(browser, "#synsets", "kitty")


def test_run_skips_finished_steps_and_works_without_wordnet(manual_directory, monkeypatch, capsys):
    def get_modification_times():
        return {
            path: path.stat().st_mtime_ns
            for path in manual_directory.glob("synvis-output/*/run.json")
        }

    shutil.move("synvis-output/comparison", "moved")
    before = get_modification_times()
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setattr("nltk.download", lambda *args, **options: False)
    absent = LazyCorpusLoader("absent", CorpusReader)
    monkeypatch.setattr("nltk.corpus.wordnet", absent)
    monkeypatch.setattr(wordnet, "get_reader", wordnet.get_reader.__wrapped__)
    main(["run"])
    assert get_modification_times() == before
    assert capsys.readouterr().err.count("Left out compare: NLTK's wordnet") == 1
    assert synvis.open_results().neighbors("n02121620")
    shutil.rmtree("synvis-output/comparison")
    shutil.move("moved", "synvis-output/comparison")


def test_documented_queries_and_examples_run(manual_directory):
    for query in read_code_blocks("sql"):
        assert duckdb.sql(query).fetchall(), query
    exec("\n".join(read_code_blocks("python")), {})
    for settings in read_code_blocks("toml"):
        assert parse_settings(
            "extract", ["--config", str(write_test_file(manual_directory / "s.toml", settings))]
        )


def test_every_column_is_documented(manual_directory):
    directories = {
        "extract": "out/features",
        "distance": "out/distances",
        "compare": "out/comparison",
    }
    for job, directory in (
        directories | {"train": "study/model", "induce": "study/synsets"}
    ).items():
        columns_by_table = {
            file.parent.name: pq.read_schema(file).names
            for file in manual_directory.glob(f"{directory}/*/*.parquet")
        }
        assert columns_by_table and columns_by_table.items() <= read_documented_columns(job).items()


def test_api_results_match_job_outputs(manual_directory):
    uris = read_dataframe("out/features/fne").uri.tolist()
    np.testing.assert_array_equal(
        synvis.fne_features(uris, "out"), read_embedding_matrix("out/features/fne")
    )
    with open(uris[0], "rb") as file:
        image_inputs = [uris[0], file.read(), Image.open(uris[0]), np.asarray(Image.open(uris[0]))]
    expected = np.tile(read_embedding_matrix("out/features/resnet")[0], (4, 1))
    np.testing.assert_allclose(synvis.resnet_features(image_inputs), expected, atol=1e-4)
    assert synvis.open_results("out").nearest_labels("new.jpg", 1)[0].label == "rocket"
    induced = pq.read_table("study/synsets/synsets")
    assert (
        synvis.load_model("study/model").review(induced["tag"].to_pylist(), "out/features")
        == induced
    )
    assert (
        not read_dataframe("out/synsets/synsets")
        .query("tag.str.startswith('n0')")
        .nearest.str.startswith("n0")
        .any()
    )


def test_documentation_links_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_wheel_contains_every_package_file(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    files = [p for p in ROOT.glob("synvis/**/*") if p.is_file() and "__pycache__" not in p.parts]
    assert {str(path.relative_to(ROOT)) for path in files} <= set(names)
