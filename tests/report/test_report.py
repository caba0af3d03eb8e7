import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from synvis.jobs.report import pipeline
from synvis.report.dendrogram import subsample_dendrogram
from tests.support.browser import (
    click_button,
    emulate_phone,
    get_console_errors,
    get_texts,
    open_page,
    open_report,
    wait_for_text,
    write_report,
)
from tests.support.edge_case_results import (
    IMAGE_TAG,
    LABELS,
    SCRIPT_TAG,
    write_decision_lines,
    write_hierarchy_tables,
    write_post_results,
)
from tests.support.helpers import read_dataframe, wait_until, write_test_file


def submit_search(browser, text):
    search_input = browser.find_element("id", "search")
    search_input.clear()
    search_input.send_keys(f"{text}\n")


def test_labels_are_escaped_and_searchable(analysed, browser, tmp_path):
    open_report(browser, write_report(analysed, tmp_path / "r.html"))
    sections = ["Overview", "Grid", "Synsets", "Noise", "Duplicates", "Hierarchy", "Tags", "Map"]
    assert get_texts(browser, "#menu a") == [*sections, "Distances", "Failed images"]
    assert sorted(get_texts(browser, ".pin span")) == sorted(LABELS)
    assert IMAGE_TAG[:28] in get_texts(browser, "#heatmap .ytick") and IMAGE_TAG in get_texts(
        browser, "#failures td"
    )
    assert sorted(get_texts(browser, "#failures summary")) == ["1 empty", "1 missing"]
    assert len(get_texts(browser, "#synsets .noise")) == len(LABELS) - 1
    assert len(get_texts(browser, "#noise .noise")) == len(LABELS) - 1
    neighbors = read_dataframe(analysed / "distances/neighbors")
    for query, label in [
        ("</SCRIPT", SCRIPT_TAG),
        ("onerror", IMAGE_TAG),
        ("proto", "__proto__"),
        ("naive", "naïve 猫"),
    ]:
        submit_search(browser, query)
        assert get_texts(browser, "#details h2") == [label]
        assert (
            get_texts(browser, "#details .nearest span")
            == neighbors[neighbors.label == label].neighbor.tolist()
        )
        assert len(get_texts(browser, "#details .tile")) == 5
    assert browser.execute_script(
        "return [...document.images].every((image) => image.naturalWidth)"
    )
    assert not browser.execute_script("return window.broken") and not get_console_errors(browser)


def test_map_selection_follows_clicks_searches_and_the_url(analysed, browser, tmp_path):
    open_page(
        browser, f"{write_report(analysed / 'distances', tmp_path / 'r.html').as_uri()}#at=map"
    )
    for pin in browser.find_elements("class name", "pin"):
        ActionChains(browser, 0).click(pin).perform()
        assert get_texts(browser, "#details h2") == [pin.get_attribute("title")]
    previous = get_texts(browser, "#details h2")
    origin = ScrollOrigin.from_element(browser.find_element("class name", "canvas"))
    initial_offset = browser.execute_script("return scrollY")
    ActionChains(browser).scroll_from_origin(origin, 0, 120).perform()
    wait_until(lambda: browser.execute_script("return scrollY") > initial_offset + 100, 20)
    assert browser.current_url.endswith("_1")  # the wheel alone does not zoom
    ActionChains(browser).key_down(Keys.CONTROL).scroll_from_origin(origin, 0, -120).perform()
    ActionChains(browser).key_up(Keys.CONTROL).perform()
    wait_until(lambda: not browser.current_url.endswith("_1"), 20)
    browser.find_element("class name", "canvas").send_keys("++++", Keys.LEFT * 12)
    assert not get_texts(browser, ".pin.chosen")
    submit_search(browser, "kitty" if previous == ["cat"] else "cat")
    pins, selected = get_texts(browser, ".pin"), get_texts(browser, "#details h2")
    assert get_texts(browser, ".pin.chosen") == selected != previous and len(pins) < len(LABELS)
    open_page(browser, browser.current_url)
    assert (get_texts(browser, ".pin"), get_texts(browser, "#details h2")) == (pins, selected)
    submit_search(browser, "proto")
    browser.back()
    wait_for_text(browser, "#details h2", selected[0])
    click_button(browser, "Show all")
    assert len(get_texts(browser, ".pin")) == len(LABELS) and not get_console_errors(browser)


def test_tags_noise_and_duplicates_agree_with_the_export(browser, tmp_path):
    out = write_post_results(tmp_path)
    write_report(out, tmp_path / "r.html")
    write_decision_lines(out, "keep,../up,,cat1.png", "merge,cat,gone,")
    open_report(browser, write_report(out, tmp_path / "r.html"))
    assert get_texts(browser, "#noise figcaption") == ["cat→ dog"]
    assert "1 of 13 rows, on 1 image" in get_texts(browser, "#noise .note")[0]
    assert get_texts(browser, "#duplicates .flag") == ["label conflict", "leak across splits"]
    assert get_texts(browser, "#overview .sizes span")[-1] == (
        "1 decision about a missing tag or image"
    )
    assert not get_texts(browser, "#review, .tools")
    submit_search(browser, "#KITY")
    assert get_texts(browser, "#found .why") == ["same images, with kitty", "same images, with cat"]
    assert get_texts(browser, "#found .row span") == [SCRIPT_TAG]
    browser.find_element("css selector", "#found .tile.noise").send_keys(Keys.ENTER)
    wait_for_text(browser, "#viewer[open] .path", str(tmp_path / "photos/dog0.jpg"))
    assert get_texts(browser, "#viewer li") == ["cat 0.01 · noise · perhaps dog"]
    browser.back()
    wait_until(lambda: not get_texts(browser, "#viewer[open]"), 20)
    assert not browser.execute_script("return window.broken") and not get_console_errors(browser)


def test_cards_link_to_parents_and_children_and_show_visualness(browser, tmp_path):
    output_directory = write_hierarchy_tables(write_post_results(tmp_path))
    write_decision_lines(output_directory, "rename,dog,<i>Hound,", "parent,../up,kitty,")
    open_report(browser, write_report(output_directory, tmp_path / "r.html"))
    submit_search(browser, "kitty")
    wait_for_text(browser, "#found .parent .link", SCRIPT_TAG)
    assert get_texts(browser, "#found .visualness") == [" · visualness 0.90", " · visualness 0.25"]
    assert len(get_texts(browser, "#found meter")) == 2
    click_button(browser, "../up", "//*[@id='found']")
    wait_for_text(browser, "#found .visualness", "0.00")
    submit_search(browser, "kitty")
    click_button(browser, "</script>", "//*[@id='found']")
    wait_for_text(browser, "#found h3", SCRIPT_TAG)
    assert get_texts(browser, "#found .children .link") == ["<i>Hound", "cat"]
    assert not get_texts(browser, "#found :is(.parent, .visualness, meter)")
    assert not browser.execute_script("return window.broken") and not get_console_errors(browser)


def test_page_does_not_overflow_a_mobile_viewport(analysed, browser, tmp_path):
    with emulate_phone(browser, 360, 740):
        for directory in (analysed, write_hierarchy_tables(write_post_results(tmp_path))):
            open_report(browser, write_report(directory, tmp_path / "r.html"))
            assert browser.execute_script("return document.documentElement.scrollWidth") <= 360


def test_only_a_report_is_replaced_and_only_when_it_would_change(analysed, tmp_path):
    output_path = write_test_file(tmp_path / "r.html", "<p>mine</p>")
    for flags in ([], ["--overwrite"]):
        with pytest.raises(SystemExit, match="is not a report"):
            write_report(analysed, output_path, *flags)
    output_path.unlink()
    written = write_report(analysed, output_path).stat()
    assert write_report(analysed, output_path).stat().st_mtime_ns == written.st_mtime_ns
    assert write_report(analysed / "distances", output_path).stat().st_size < written.st_size


def test_thumbnails_shrink_to_fit_the_size_limit(analysed, tmp_path, monkeypatch):
    limit = write_report(analysed, tmp_path / "a.html").stat().st_size - 10_000
    monkeypatch.setattr(pipeline, "MAX_REPORT_BYTES", limit)
    content = write_report(analysed, tmp_path / "b.html").read_bytes()
    assert len(content) <= limit and content.count(b'"data:image/webp;base64,') >= len(LABELS)


@given(st.integers(0, 99), st.integers(2, 40), st.integers(2, 45))
def test_subsampled_dendrogram_matches_scipy_order_and_heights(seed, count, limit):
    tree = hierarchy.linkage(np.random.default_rng(seed).random((count, 3)), "average")
    leaves, _, y = subsample_dendrogram(tree, limit)
    assert len(leaves) == min(count, limit)
    assert leaves.tolist() == [leaf for leaf in hierarchy.leaves_list(tree) if leaf in leaves]
    heights = squareform(hierarchy.cophenet(tree))[leaves[:-1], leaves[1:]]
    np.testing.assert_allclose(y[1::5], np.sort(heights))
