"""The grid in a browser."""

import pytest
from selenium.webdriver import ActionChains, Keys

from synvis.cli import main
from synvis.review.decisions import read_decisions
from tests.support.browser import (
    click_button,
    get_console_errors,
    get_texts,
    open_page,
    wait_for_text,
)
from tests.support.edge_case_results import SCRIPT_TAG
from tests.support.grid_results import FLAG_COUNT, write_grid_results
from tests.support.helpers import wait_until
from tests.support.review_server import request_json, serve_in_thread


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return write_grid_results(tmp_path_factory.mktemp("grid_page"))


@pytest.fixture
def url(output_directory, browser):
    (output_directory / "decisions.csv").unlink(missing_ok=True)
    with serve_in_thread(output_directory) as page_url:
        yield page_url
        assert not browser.execute_script("return window.broken")
        assert not get_console_errors(browser)
        browser.get("about:blank")


def read_actions(output_directory):
    lines = read_decisions(f"{output_directory}/synsets").lines
    return {line.uri.rpartition("/")[2]: line.action for line in lines}


def find_cell(browser, index):
    return browser.find_element("css selector", f".grid-cell[aria-posinset='{index + 1}']")


def press_keys(browser, keys, modifier=None):
    chain = ActionChains(browser, duration=0)
    if modifier:
        chain.key_down(modifier).send_keys(keys).key_up(modifier).perform()
    else:
        chain.send_keys(keys).perform()


def clear_tag_by_mouse(browser):
    click_button(browser, "Next tag", "//*[@id='grid']")
    wait_for_text(browser, ".grid-status", f"0 of {FLAG_COUNT} selected")
    find_cell(browser, 1).click()
    chain = ActionChains(browser, duration=0).key_down(Keys.SHIFT)
    chain.click(find_cell(browser, 3)).key_up(Keys.SHIFT).perform()
    find_cell(browser, 6).click()
    click_button(browser, "Keep 4, drop the rest (196)")


def clear_tag_by_keyboard(browser):
    press_keys(browser, "j")
    wait_for_text(browser, ".grid-status", f"0 of {FLAG_COUNT} selected")
    press_keys(browser, Keys.RIGHT * 2)  # the first one focuses the first cell
    press_keys(browser, Keys.RIGHT * 2, Keys.SHIFT)
    press_keys(browser, "y", Keys.SHIFT)


@pytest.mark.parametrize(
    ("clear_tag", "kept_indices"),
    [(clear_tag_by_mouse, (1, 2, 3, 6)), (clear_tag_by_keyboard, (1, 2, 3))],
)
def test_tag_with_200_flags_takes_under_ten_actions_and_one_undo(
    browser, url, output_directory, clear_tag, kept_indices
):
    open_page(browser, f"{url}#at=grid")
    clear_tag(browser)
    wait_for_text(browser, "#prompt", "You have not seen")
    press_keys(browser, Keys.ENTER)
    wait_for_text(browser, ".grid-message", "Nothing is left here for cat")
    assert read_actions(output_directory) == {
        f"flag{n}": "keep" if n in kept_indices else "drop" for n in range(FLAG_COUNT)
    }
    press_keys(browser, "u")
    wait_for_text(browser, ".grid-status", f"{len(kept_indices)} of {FLAG_COUNT} selected")
    assert not read_actions(output_directory)
    press_keys(browser, "j")
    wait_for_text(browser, ".grid-status", "0 of 4 selected · “Drop the rest” skips 1 in valid")
    assert get_texts(browser, ".grid-split.protected") == ["test"]


def test_dom_is_bounded_and_selection_follows_its_items(browser, url, output_directory):
    open_page(browser, f"{url}#at=grid&grid=noise&tag=cat")
    press_keys(browser, Keys.DOWN + Keys.END + Keys.SPACE)
    wait_for_text(browser, ".grid-cell[aria-selected=true]", "0.20")
    assert browser.switch_to.active_element == find_cell(browser, FLAG_COUNT - 1)
    assert len(get_texts(browser, ".grid-cell")) < FLAG_COUNT / 2
    assert len(get_texts(browser, ".grid-viewport [tabindex='0']")) == 1
    press_keys(browser, Keys.ENTER)
    wait_for_text(browser, "#viewer", "flag199")
    click_button(browser, "Close", "//dialog")
    request_json(url, "decide", {"decisions": [["keep", "cat", "", "flag0"]]})
    wait_for_text(browser, ".grid-status", "1 of 199 selected")
    press_keys(browser, "r")
    wait_for_text(browser, ".grid-status", "0 of 198 selected")
    press_keys(browser, "a", Keys.CONTROL)
    press_keys(browser, "n")
    wait_for_text(browser, "#prompt", "Drop 198?")
    click_button(browser, "Cancel", "//dialog")
    press_keys(browser, Keys.ESCAPE)
    wait_for_text(browser, ".grid-status", "0 of 198 selected")
    assert read_actions(output_directory) == {"flag0": "keep", "flag199": "retag"}

    click_button(browser, "Show every tag", "//*[@id='grid']")
    click_button(browser, "Suggested merges", "//*[@id='grid']")
    wait_for_text(browser, ".grid-cell", SCRIPT_TAG)
    press_keys(browser, Keys.DOWN + Keys.SPACE + "n")
    wait_until(lambda: read_actions(output_directory).get("") == "separate", 20)


def test_offline_report_has_read_only_grids(browser, output_directory, tmp_path):
    (output_directory / "decisions.csv").unlink(missing_ok=True)
    main(f"report {output_directory} --output {tmp_path}/report.html".split())
    open_page(browser, f"{(tmp_path / 'report.html').as_uri()}#at=grid&grid=quality&issue=blurry")
    assert get_texts(browser, ".grid-cell .grid-caption:not(.secondary)") == [
        "puppy, mood",
        "kitty",
    ]
    assert len(get_texts(browser, ".grid-cell img")) == 2
    assert not browser.find_element("css selector", ".grid-bar").is_displayed()
    find_cell(browser, 0).click()
    wait_for_text(browser, "#viewer", "blurrier")
    open_page(browser, f"{(tmp_path / 'report.html').as_uri()}#at=grid&grid=noise&tag=dog")
    assert len(get_texts(browser, ".grid-cell")) == len(get_texts(browser, "#noise figure")) == 4
