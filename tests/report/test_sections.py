"""The compare, train and experiments sections, and the size limits, in a browser."""

import functools
import json
import re

import numpy as np
import pytest
from scipy.cluster import hierarchy
from selenium.webdriver.support.select import Select

from synvis.clustering.scores import METRICS
from synvis.jobs.report import pipeline
from synvis.report import failures, sections, snapshot
from tests.support.browser import (
    click_button,
    emulate_phone,
    get_console_errors,
    get_table_rows,
    get_texts,
    is_in_viewport,
    open_page,
    open_report,
    wait_for_text,
    write_report,
)
from tests.support.edge_case_results import IMAGE_TAG, write_post_results
from tests.support.helpers import encode_test_image, generate_image, wait_until, write_test_file
from tests.support.map_results import DISTANCES, LINKAGE, MAP_LABELS, write_map_results, write_rows

PAIR_COLUMNS = "label_a label_b visual path wup lin"
PAIRS = [
    (f"label{index:03}", "c++", 0.1 + index / 100, 0.9 - index / 100, 0.8 - index / 50, index / 20)
    for index in range(9)
]
HISTORY = [(0, None, 0.5, True), (1, 0.4, 0.7, True), (2, 0.3, 0.6, False)]
HEATMAP_LABEL_COUNT, FAILURE_LIMIT, NOISE_LIMIT = 8, 3, 60


def write_run_file(directory, job):
    write_test_file(
        directory / "run.json", json.dumps({"format_version": 1, "job": job, "settings": {}})
    )


def write_comparison(directory):
    correlations = [("all", "wup", 7140, 0.51234, 0.4), (IMAGE_TAG, "lin", 3, None, -0.25)]
    write_rows(directory / "correlations", "subtree measure pairs pearson spearman", correlations)
    write_rows(directory / "agreement", "measure_a measure_b ari", [("visual", "wup", 0.125)])
    write_rows(directory / "pair_sample", f"{PAIR_COLUMNS} sampled", [(*p, True) for p in PAIRS])
    kinds = ["look alike"] * 7 + ["look different"] * 2
    disagreements = [(*pair, kind) for pair, kind in zip(PAIRS, kinds, strict=True)]
    write_rows(directory / "disagreements", f"{PAIR_COLUMNS} kind", disagreements)
    synsets = [("Dog", "dog.n.01", "animal.n.01"), ("dog", "dog.n.01", "animal.n.01")]
    write_rows(directory / "synsets", "label synset family", synsets)


def write_experiments(directory):
    columns = " ".join(f"{name} {name}_std" for name in METRICS)
    scores = [value for index in range(len(METRICS)) for value in (0.5 + index / 100, 0.012)]
    rows = [
        ("VENUE", "HAC", False, None, *scores),
        ("word2vec", "k-means", True, None, *scores),
        (IMAGE_TAG, "HAC", False, "no weights", *[None] * len(scores)),
    ]
    for name, table_rows in (("comparison", rows), ("ablations", rows[:1])):
        write_rows(directory / name, f"method clustering text_only not_run {columns}", table_rows)
    write_test_file(directory / "figures/sweep.png", encode_test_image(generate_image(0)))
    write_run_file(directory, "experiments")


@pytest.fixture(scope="module")
def report(browser, tmp_path_factory):
    """The browser on a report that has every job's output, and exceeds each patched limit."""
    directory = write_map_results(tmp_path_factory.mktemp("sections"))
    write_comparison(directory / "comparison")
    write_experiments(directory / "experiments")
    write_rows(directory / "model/history", "epoch loss validation_precision best", HISTORY)
    write_run_file(directory / "model", "train")
    errors = [(f"/{index}.jpg", "c", "missing: no such file") for index in range(5)]
    write_rows(
        directory / "features/errors", "uri label error", [*errors, ("/e.jpg", "r", "empty")]
    )
    with pytest.MonkeyPatch.context() as patch:
        build_heatmap = functools.partial(sections.build_heatmap, max_labels=HEATMAP_LABEL_COUNT)
        patch.setattr(sections, "build_heatmap", build_heatmap)
        patch.setattr(failures, "_MAX_ROWS_PER_CAUSE", FAILURE_LIMIT)
        patch.setitem(snapshot._MAX_LIST_ITEMS, "noise", NOISE_LIMIT)
        report_path = write_report(directory, directory.parent / "r.html")
    open_page(browser, f"{report_path.as_uri()}#at=training")
    yield browser
    assert not browser.execute_script("return window.broken") and not get_console_errors(browser)


def get_traces(browser, section):
    script = """return [...document.querySelectorAll(`#${arguments[0]} .js-plotly-plot`)]
        .flatMap((chart) => chart.data)"""
    return browser.execute_script(script, section)


def test_training_section_plots_the_history_and_names_the_kept_epoch(report):
    assert is_in_viewport(report, "#training h2")  # it is drawn after the page has loaded
    epochs, losses, precisions, _ = map(list, zip(*HISTORY, strict=True))
    curves = [(trace["x"], trace["y"]) for trace in get_traces(report, "training")]
    assert curves == [(epochs, losses), (epochs, precisions)]
    assert len(get_texts(report, "#training .point")) == 5
    assert get_texts(report, "#training .note")[0].startswith("Epoch 1 was kept")


def test_comparison_section_displays_its_tables_and_pairs(report):
    assert get_table_rows(report, "#lexical") == [
        ["subtree", "measure", "pairs", "pearson", "spearman"],
        ["all", "wup", "7,140", "0.512", "0.400"],
        [IMAGE_TAG, "lin", "3", "", "-0.250"],
        ["measure_a", "measure_b", "ari"],
        ["visual", "wup", "0.125"],
    ]
    menu = Select(report.find_element("css selector", "#lexical select"))
    for measure, title in (("lin", "Lin"), ("path", "path"), ("wup", "Wu-Palmer")):
        menu.select_by_value(measure)
        wait_for_text(report, "#lexical .xtitle", f"{title} distance")
        trace, column = get_traces(report, "lexical")[0], PAIR_COLUMNS.split().index(measure)
        assert trace["x"] == pytest.approx([pair[column] for pair in PAIRS])
        assert trace["y"] == pytest.approx([pair[2] for pair in PAIRS])
    assert trace["name"] == "A sample of 9 pairs"
    click_button(report, "Show more: 6 of 7", "//*[@id='lexical']")
    expected = [f"visual {pair[2]:.2f} · Wu-Palmer {pair[4]:.2f}" for pair in PAIRS]
    wait_until(lambda: get_texts(report, "#lexical .pair > small") == expected, 20)
    click_button(report, "label008", "//*[@id='lexical']")
    wait_for_text(report, "#details h2", "label008")
    Select(report.find_element("css selector", "#map select")).select_by_value("family")
    assert get_texts(report, ".legend span") == ["animal (2)", f"no family ({len(MAP_LABELS) - 2})"]


def test_experiments_section_displays_scores_notes_and_figures(report):
    header = ["method", "clustering", *METRICS, "note"]
    scores = [f"{50 + index}.0 ± 1.2" for index in range(len(METRICS))]
    assert get_texts(report, "#experiments h3") == ["Comparison", "Ablations"]
    assert get_table_rows(report, "#experiments") == [
        header,
        ["VENUE", "HAC", *scores, ""],
        ["word2vec", "k-means", *scores, "text only"],
        [IMAGE_TAG, "HAC", *[""] * len(METRICS), "not run: no weights"],
        header,
        ["VENUE", "HAC", *scores, ""],
    ]
    figure = report.find_element("css selector", "#experiments img")
    assert figure.get_property("naturalWidth") == generate_image(0).width


def test_subsampled_heatmap_states_its_size_and_has_exact_distances(report):
    assert "It shows 8 of the 120 labels" in get_texts(report, "#heatmap .note")[0]
    leaves = hierarchy.leaves_list(LINKAGE)[::17]
    assert get_texts(report, "#heatmap .ytick") == [MAP_LABELS[leaf] for leaf in leaves]
    matrix = get_traces(report, "heatmap")[1]["z"]
    assert DISTANCES[leaves][:, leaves] == pytest.approx(np.array(matrix), abs=0.0006)


def test_truncated_lists_state_their_totals(report):
    assert get_texts(report, "#failures summary") == [
        "5 missing (the first 3 are listed)",
        "1 empty",
    ]
    assert [row[0] for row in get_table_rows(report, "#failures")] == [
        *("uri", "/0.jpg", "/1.jpg", "/2.jpg"),
        *("uri", "/e.jpg"),
    ]
    assert "This file holds the first 60 of 121." in report.find_element("id", "noise").text
    click_button(report, "Show more: 48 of 121", "//*[@id='noise']")
    wait_until(lambda: len(get_texts(report, "#noise figure")) == NOISE_LIMIT, 20)
    assert not report.find_element("css selector", "#noise .more").is_displayed()


def test_no_section_overflows_a_phone(report):
    with emulate_phone(report, 360, 740):
        script = "return document.documentElement.scrollWidth"
        wait_until(lambda: report.execute_script(script) <= 360, 20)  # charts resize with a delay


def test_image_that_exceeds_the_size_limit_has_a_placeholder(browser, tmp_path, monkeypatch):
    directory = write_post_results(tmp_path)
    content = write_report(directory, tmp_path / "a.html").read_bytes()
    limit = len(re.sub(rb"data:image/webp;base64,[^\"]+", b"", content))
    monkeypatch.setattr(pipeline, "MAX_REPORT_BYTES", limit)
    assert write_report(directory, tmp_path / "b.html").stat().st_size <= limit
    open_report(browser, tmp_path / "b.html")
    assert get_texts(browser, ".tile img")
    browser.find_element("css selector", ":is(#noise, #duplicates) .tile:has(.blank)").click()
    wait_for_text(browser, "#viewer[open]", "This file had no room for the image.")
