"""The conversions, exports and notebook summary of `Results`."""

import shutil
import threading
from html.parser import HTMLParser
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest

import synvis
from synvis.report import notebook_summary
from tests.support.edge_case_results import IMAGE_TAG
from tests.support.helpers import run_command


class SummaryParser(HTMLParser):
    def __init__(self, results):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(results._repr_html_())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def list_image_sources(self):
        return [attributes["src"] for tag, attributes in self.elements if tag == "img"]

    def get_count(self, description):
        return int(self.texts[self.texts.index(description) + 1])


def test_every_table_converts_to_pandas_and_polars(project):
    results = synvis.open_results("out")
    for name in results.tables:
        table = results.table(name)
        assert results.to_polars(name).to_dicts() == table.to_pylist(), name
        assert results.to_pandas(name).shape == table.shape, name
    table = results.table("images")
    assert duckdb.from_arrow(table).shape == pl.from_arrow(table).shape == table.shape


def test_export_and_training_set_match_the_command(project):
    run_command("export manifest --results out --output command.parquet --min-score 0")
    results, expected = synvis.open_results("out"), pq.read_table("command.parquet").to_pylist()
    location = results.export("manifest", Path("api.parquet"), min_score=0)
    assert location == str(project / "api.parquet")
    training_set = results.training_set(min_score=0)
    assert pq.read_table(location).to_pylist() == training_set.to_polars().to_dicts() == expected
    assert list(training_set.to_pandas().uri) == [row["uri"] for row in expected]
    for call, message in [
        (lambda: results.export("manifest", "api.parquet"), "overwrite"),
        (lambda: results.export("parquet", "a.parquet"), "`format` must be one of 'manifest'"),
        (lambda: results.export("csv", "a.csv", dedup=True), "the closest is `dedupe`"),
        (lambda: results.training_set(minscore=1), "the closest is `min_score`"),
        (lambda: training_set.to_polars("summary"), "'kept' or 'dropped'"),
    ]:
        with pytest.raises(synvis.SynvisError, match=message):
            call()


def test_summary_shows_labels_as_text_with_thumbnails(analysed):
    summary = SummaryParser(synvis.open_results(analysed))
    assert IMAGE_TAG in summary.texts and summary.get_count("Failures") == 2
    assert summary.get_count("Labels") == 10 and summary.get_count("Synsets of several labels") == 3
    assert {tag for tag, _ in summary.elements} <= {
        *["div", "p", "b", "br", "span", "table", "tr", "td", "img"]
    }
    sources = summary.list_image_sources()
    assert sources and all(source.startswith("data:image/webp;base64,") for source in sources)


def test_summary_of_partial_outputs_and_unreadable_images(project):
    assert SummaryParser(synvis.open_results("out/features")).get_count("Images") == 9
    assert (
        SummaryParser(synvis.open_results("out/distances")).get_count("Labels with distances") == 3
    )
    for path in Path("photos").glob("*/*.jpg"):
        path.write_bytes(bytes(path.stat().st_size))
    summary = SummaryParser(results := synvis.open_results("out"))
    assert summary.get_count("Images") == 9 and not summary.list_image_sources()
    shutil.rmtree("out")
    assert "does not exist" in results._repr_html_() and "induce" in repr(results)


def test_summary_omits_thumbnails_after_the_timeout(analysed, monkeypatch):
    release_event = threading.Event()
    monkeypatch.setattr(notebook_summary, "_THUMBNAIL_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(
        notebook_summary, "create_thumbnail_urls", lambda *_, **__: release_event.wait() and {}
    )
    try:
        assert "too slow to load" in synvis.open_results(analysed)._repr_html_()
    finally:
        release_event.set()
