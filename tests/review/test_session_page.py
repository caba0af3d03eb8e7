"""Undo, concurrent changes and an invalid decisions.csv, in a browser."""

import pytest
from selenium.webdriver import ActionChains

from synvis.review.decisions import read_decisions
from tests.support.browser import (
    click_button,
    get_console_errors,
    get_texts,
    open_page,
    wait_for_text,
)
from tests.support.edge_case_results import write_decision_lines, write_post_results
from tests.support.helpers import wait_until
from tests.support.review_server import request_json, serve_in_thread


@pytest.fixture
def server(tmp_path, browser):
    output_directory = write_post_results(tmp_path)
    with serve_in_thread(output_directory) as url:
        open_page(browser, f"{url}#queue=noise&at=review")
        wait_for_text(browser, ".question", "Is cat right")
        yield output_directory, url
        browser.get("about:blank")
        assert all("status of 40" in error for error in get_console_errors(browser))


def read_actions(output_directory):
    return [f"{d.action} {d.tag}" for d in read_decisions(f"{output_directory}/synsets").lines]


def press_key(browser, key, selector, expected_text):
    """Press `key` once no write is in flight, and wait for `expected_text` in `selector`."""
    wait_until(lambda: not browser.execute_script("return isWriting"), 20)
    ActionChains(browser).send_keys(key).perform()
    wait_for_text(browser, selector, expected_text)


def test_double_click_undoes_one_line_and_a_batch_has_one_undo(server, browser):
    output_directory, url = server
    decisions = [["drop_tag", tag, "", ""] for tag in ("cat", "dog", "train")]
    request_json(url, "decide", {"decisions": decisions})
    click_button(browser, "Decisions", "//nav")
    wait_for_text(browser, "#decisions", "line 4")
    button = browser.find_element("css selector", "#decisions [title='Undo line 4']")
    ActionChains(browser).double_click(button).perform()
    wait_for_text(browser, "#decisions", "Undo all 2")
    assert read_actions(output_directory) == ["drop_tag cat", "drop_tag dog"]
    browser.find_element("css selector", "#decisions input").send_keys("cat")
    wait_until(lambda: len(get_texts(browser, "#decisions .line")) == 1, 20)
    click_button(browser, "Undo all", "//*[@id='decisions']")
    wait_for_text(browser, "#notice", "Undone: drop tag · cat, and 1 more")
    assert not read_actions(output_directory)


def test_undo_works_over_an_enlarged_image(server, browser):
    press_key(browser, "n", ".question", "Is ../up right")
    browser.find_element("css selector", ".asked .tile").click()
    wait_for_text(browser, "#viewer[open] #notice", "Saved")
    click_button(browser, "Undo", "//*[@id='notice']")
    wait_for_text(browser, "#notice", "Undone")
    assert not read_actions(server[0])


def test_erased_answer_is_restored_and_a_failed_undo_reaches_no_other(server, browser):
    output_directory, path = server[0], server[0] / "decisions.csv"
    press_key(browser, "n", ".question", "Is ../up right")
    content = path.read_bytes()
    press_key(browser, "y", ".question", "Nothing is left")
    path.write_bytes(content)
    wait_for_text(browser, "#file-banner", "erased 1 answer: keep · ../up")
    wait_for_text(browser, ".question", "Is ../up right")
    for _ in range(2):
        browser.execute_script("document.getElementById('notice').replaceChildren()")
        press_key(browser, "u", "#notice.error", "no longer contains")
    assert read_actions(output_directory) == ["drop cat"]
    click_button(browser, "Restore")
    wait_for_text(browser, ".question", "Nothing is left")
    assert read_actions(output_directory) == ["drop cat", "keep ../up"]
    press_key(browser, "u", ".question", "Is ../up right")
    assert read_actions(output_directory) == ["drop cat"]
    assert not browser.find_element("id", "file-banner").is_displayed()


def test_stale_answer_is_refused_and_the_page_catches_up(server, browser):
    output_directory, url = server
    browser.execute_script("pollFileState = () => {}")
    request_json(url, "decide", {"decisions": [["keep", "cat", "", "dog0.jpg"]]})
    press_key(browser, "n", "#notice.error", "line 2: keep cat dog0.jpg")
    wait_for_text(browser, ".question", "Is ../up right")
    assert read_actions(output_directory) == ["keep cat"]


def test_invalid_line_shows_a_banner_until_it_is_corrected(server, browser):
    output_directory, url = server
    write_decision_lines(output_directory, "kep,cat,,dog0.jpg")
    open_page(browser, f"{url}#queue=noise&at=review")
    wait_for_text(browser, "#file-banner", "line 2: 'kep' is not one of")
    wait_for_text(browser, ".question", "Is cat right")
    press_key(browser, "n", "#notice.error", "Correct the decisions file first")
    write_decision_lines(output_directory, "keep,cat,,dog0.jpg")
    wait_for_text(browser, ".question", "Is ../up right")
    assert not browser.find_element("id", "file-banner").is_displayed()
