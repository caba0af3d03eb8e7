"""The overview, the hierarchy's tree and the table of tags in a browser, offline and served."""

import itertools

import pytest
from selenium.webdriver import Keys

from synvis.cli import main
from synvis.jobs.report import pipeline
from synvis.report.overview import get_tag_page
from synvis.report.tag_table import TAG_COLUMNS
from synvis.store import tables
from tests.report.test_overview import open_results
from tests.support.browser import (
    click_button,
    get_console_errors,
    get_texts,
    open_page,
    open_report,
    wait_for_text,
)
from tests.support.edge_case_results import (
    IMAGE_TAG,
    RELATIONS,
    SCRIPT_TAG,
    read_embedded_data,
    write_decision_lines,
    write_hierarchy_tables,
    write_post_results,
    write_quality_table,
)
from tests.support.helpers import read_dataframe, wait_until
from tests.support.review_server import serve_in_thread

EXTRA_TAGS = [f"extra {index:02}" for index in range(25)]


def write_report(directory):
    main(["report", str(directory), "--output", str(directory.parent / "report.html")])
    return directory.parent / "report.html"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """Results with every problem, markup in their name, and more than a page of tags."""
    directory = write_post_results(tmp_path_factory.mktemp("overview"))
    rows = read_dataframe(directory / "synsets/synsets")[["tag", "synset"]].to_dict("records")
    rows += [{"tag": tag, "synset": index} for index, tag in enumerate(EXTRA_TAGS, 100)]
    tables.write_rows(f"{directory}/synsets/synsets", rows)
    write_hierarchy_tables(directory, RELATIONS + [(tag, "train", 0.5, "") for tag in EXTRA_TAGS])
    return write_quality_table(directory).rename(directory.parent / IMAGE_TAG)


@pytest.fixture(params=["offline", "served"])
def page(request, browser, output_directory):
    write_decision_lines(output_directory)
    if request.param == "offline":
        open_report(browser, write_report(output_directory))
        wait_for_text(browser, "#export-summary", "It keeps")
        yield browser
    else:
        with serve_in_thread(output_directory) as url:
            open_page(browser, url)
            wait_for_text(browser, "#export-summary", "It keeps")
            yield browser
            browser.get("about:blank")
    assert not browser.execute_script("return window.broken") and not get_console_errors(browser)


def wait_for_texts(browser, selector, expected):
    wait_until(lambda: get_texts(browser, selector) == expected, 20)


def click_element(browser, selector):
    browser.execute_script("document.querySelector(arguments[0]).click()", selector)


def test_first_screen_shows_each_problem_and_links_to_it(page):
    assert page.title.startswith(IMAGE_TAG) and get_texts(page, "#overview h2") == [IMAGE_TAG]
    assert get_texts(page, ".problem .amount b") == ["2", "1", "2", "3", "1", "2", "1"]
    assert f"≈ {SCRIPT_TAG}" in get_texts(page, "#problem-merges .samples span")
    assert get_texts(page, "#export-summary .outcome") == [
        "It keeps 8 of 15 rows and drops 7, which leaves 8 of 13 images."
    ]
    assert page.execute_script(
        "return document.querySelector('#export-summary .bar').getBoundingClientRect().bottom"
        " <= innerHeight && scrollY === 0"
    )
    wait_until(
        lambda: page.execute_script(
            "return [...document.querySelectorAll('.samples img')].every((i) => i.naturalWidth)"
        )
    )
    assert len(get_texts(page, "#problem-leaks img")) == 2
    for kind in ("noise", "leaks", "duplicates", "quality", "non_visual", "merges"):
        click_element(page, f"#problem-{kind} h3 .link")
        assert f"grid={kind}" in page.current_url and "at=grid" in page.current_url
    click_element(page, "#problem-failures h3 .link")
    assert "at=failures" in page.current_url and not page.execute_script("return window.broken")


def test_tree_expands_and_pages_by_keyboard(page):
    def press_keys(*keys):
        page.switch_to.active_element.send_keys(*keys)

    def wait_for_focus(label):
        script = "return document.activeElement.ariaLabel"
        wait_until(lambda: page.execute_script(script) == label, 20)

    names = "#hierarchy .link"
    wait_for_texts(page, names, [SCRIPT_TAG, "train"])
    page.find_element("css selector", "#hierarchy [tabindex='0']").send_keys(Keys.RIGHT)
    wait_for_texts(page, names, [SCRIPT_TAG, "cat", "dog", "train"])
    press_keys(Keys.RIGHT, Keys.DOWN)
    wait_for_focus("dog · 3 images · 1 of its own · 1 child")
    press_keys(Keys.LEFT, Keys.LEFT, Keys.DOWN, Keys.RIGHT)
    wait_for_text(page, names, "Show more: 20 of 25")
    press_keys(Keys.END, Keys.ENTER)
    wait_for_texts(page, names, [SCRIPT_TAG, "train", *EXTRA_TAGS])
    wait_for_focus("extra 20 · 0 images")
    press_keys(Keys.ENTER)
    wait_for_text(page, "#found h3", "extra 20")


def test_table_sorts_by_each_column_and_pages(page, output_directory):
    results, first_cells = open_results(output_directory), "#tags td:first-child"

    def wait_for_page(column, is_descending, start=0):
        rows = get_tag_page(results, column, is_descending, start, 20)["items"]
        wait_for_texts(page, first_cells, [row[0] for row in rows])

    wait_for_page("images", True)
    assert get_texts(page, "#tags tr:first-child td") == [
        "cat", "cat", "4", "1", "25.0%", "0.90", SCRIPT_TAG
    ]  # fmt: skip
    for (position, column), _ in itertools.product(enumerate(TAG_COLUMNS, 1), range(2)):
        header, previous = f"#tags th:nth-child({position})", page.current_url
        click_element(page, f"{header} button")
        is_descending = "tag_order=-" in page.current_url
        assert page.current_url != previous
        wait_for_text(page, f"{header}[aria-sort^={'desc' if is_descending else 'asc'}]", "")
        wait_for_page(column, is_descending)
    click_button(page, "Next", "//*[@id='tags']")
    wait_for_page("parent", True, 20)
    assert get_texts(page, "#tags .pager small") == ["21–33 of 33 tags"]  # noqa: RUF001
    click_button(page, "../up", "//*[@id='tags']")
    assert "grid=tag&tag=..%2Fup" in page.current_url


@pytest.mark.parametrize("page", ["served"], indirect=True)
def test_overview_follows_decisions(page):
    decisions = [["keep", "cat", "", "dog0.jpg"], ["drop", "../up", "", "cat1.png"]]
    page.execute_script("return saveDecisions(arguments[0])", decisions)
    wait_for_text(page, "#problem-noise .status", "None left.")
    wait_for_text(page, "#export-summary", "It keeps 9 of 15 rows")
    assert "dropped by decision" in get_texts(page, "#export-summary td")


def test_partial_results_say_what_was_not_checked(browser, tmp_path):
    open_report(browser, write_report(write_post_results(tmp_path) / "features"))
    assert get_texts(browser, ".problem .amount b") == ["–", "1", "2", "–", "–", "–", "1"]  # noqa: RUF001
    assert get_texts(browser, "#problem-noise .status") == [
        "Not checked. These results include no output of induce."
    ]
    assert get_texts(browser, "#overview .command") == ["synvis review --results features"]


def test_examples_keep_their_thumbnails_under_a_size_limit(tmp_path, monkeypatch):
    directory = write_post_results(tmp_path)
    path = write_report(directory)
    records = read_embedded_data(path)["answers"]["images"]
    limit = path.stat().st_size - sum(len(record[-1]) for record in records) + 2000
    monkeypatch.setattr(pipeline, "MAX_REPORT_BYTES", limit)
    path.unlink()
    answers = read_embedded_data(write_report(directory))["answers"]
    embedded_images = {record[0] for record in answers["images"] if record[-1]}
    examples = answers["overview"]["problems"][0]["examples"]
    assert path.stat().st_size <= limit and len(embedded_images) < len(records)
    assert embedded_images >= {image for example in examples for image in example["images"]}
