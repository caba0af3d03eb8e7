"""End-to-end tests of `synvis review`, over HTTP and in a browser."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest
from selenium.webdriver import ActionChains, Keys

from synvis.review.decisions import read_decisions
from tests.support.browser import (
    click_button,
    get_console_errors,
    get_texts,
    open_page,
    wait_for_text,
)
from tests.support.edge_case_results import (
    IMAGE_TAG,
    SCRIPT_TAG,
    write_decision_lines,
    write_post_results,
)
from tests.support.helpers import run_in_background, wait_until, write_test_file
from tests.support.review_server import request_json


@contextlib.contextmanager
def start_server(output_directory):
    command = [
        sys.executable,
        "-m",
        "synvis",
        "review",
        "--results",
        output_directory,
        "--no-browser",
    ]
    with run_in_background(command, stdout=subprocess.PIPE, text=True) as process:
        yield re.search(r"http\S+", process.stdout.readline())[0], process
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    output_directory = write_post_results(tmp_path_factory.mktemp("review"))
    with start_server(output_directory) as (url, process):
        yield output_directory, url, process


@pytest.fixture
def output_directory(server):
    (server[0] / "decisions.csv").unlink(missing_ok=True)
    request_json(server[1], "dismiss", {})
    return server[0]


@pytest.fixture
def send_request(server):
    url = urlsplit(server[1])

    def send_http_request(route, body=None, root=url.path, **headers):
        with contextlib.closing(http.client.HTTPConnection(url.netloc)) as connection:
            headers.setdefault("Content-Type", "application/json")
            method, body = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, root + route, body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    return send_http_request


def read_saved_decisions(output_directory):
    lines = read_decisions(f"{output_directory}/synsets").lines
    return [
        " ".join(
            filter(
                None, [d.action, d.tag, d.other.rpartition("/photos/")[2], d.uri.rpartition("/")[2]]
            )
        )
        for d in lines
    ]


def test_server_requires_loopback_host_origin_and_token(server, output_directory, send_request):
    (listener,) = (c for c in psutil.Process(server[2].pid).net_connections() if not c.raddr)
    assert listener.laddr.ip == "127.0.0.1" and send_request("")[0] == 200
    merge = {"decisions": [["merge", "cat", "dog", ""]]}
    for route, body in [("", None), ("picture?image=0", None), ("decide", merge)]:
        assert (
            send_request(route, body, root="/")[0]
            == send_request(route, body, root="/wrong/")[0]
            == 403
        )
        assert send_request(route, body, Host="photos.example")[0] == 403
        assert send_request(route, body, Origin="http://127.0.0.1:1")[0] == 403
    assert send_request("decide", merge, **{"Content-Type": "text/plain"})[
        0
    ] == 400 and not read_saved_decisions(output_directory)
    assert send_request("picture?image=0")[1][8:12] == b"WEBP"
    for image in ("12", "-1", f"{output_directory}/run.json"):
        assert send_request(f"picture?image={image}")[0] == 400


def test_invalid_decision_is_not_saved(output_directory, send_request):
    write_decision_lines(output_directory, "merge,cat,dog,", "merge,dog,train,")
    before = (output_directory / "decisions.csv").read_bytes()
    for body, message in [
        ([["join", "cat", "train", ""]], b"Not saved: 'join' is not one of"),
        ([["merge", "cat", "dgo", ""]], b"have no"),
        ([["keep", "dog", "", "cat0.jpg"]], b"have no"),
        ([["rename", "cat", "../up", ""]], b"also names"),
        ([["rename", "cat", "\ud800", ""]], b"expected a list"),
        ([[1, 2]], b"expected a list"),
        ([], b"at least one"),
    ]:
        status, response_body = send_request("decide", {"decisions": body})
        assert status == 400 and message in response_body, body
    assert (output_directory / "decisions.csv").read_bytes() == before


def test_parent_decision_is_served_and_a_cycle_is_not_saved(output_directory, send_request):
    decisions = [["parent", "dog", "kitty", ""], ["parent", "train", "", ""]]
    assert send_request("decide", {"decisions": decisions})[0] == 200
    assert json.loads(send_request("related?tag=dog")[1]) == [[["kitty", "cat"]], []]
    for decision in (["parent", "cat", "dog", ""], ["parent", "cat", "gone", ""]):
        assert send_request("decide", {"decisions": [decision]})[0] == 400
    assert read_saved_decisions(output_directory) == ["parent dog kitty", "parent train"]


def test_manual_lines_and_layout_are_preserved(output_directory, send_request):
    original_text = "My fixes\r\nTag;Action;Note;Other\r\ncat;separate;checked twice;kitty\r\n"
    write_test_file(output_directory / "decisions.csv", original_text)
    assert json.loads(send_request("counts")[1])["synsets"] == 0
    body = {"decisions": [["retag", "cat", "=a;b\nc", "dog0.jpg"]]}
    batch = {"batch": json.loads(send_request("decide", body)[1])["batch"]}
    assert read_saved_decisions(output_directory)[1] == "retag cat =a;b\nc dog0.jpg"
    assert "\"'=a;b" in (output_directory / "decisions.csv").read_text()
    assert send_request("undo", batch)[0] == 200 and send_request("undo", batch)[0] == 400
    text = (output_directory / "decisions.csv").read_bytes().decode("utf-8-sig")
    assert text == original_text.replace("Other", "Other;uri")


def test_key_press_saves_a_decision_and_advances_the_queue(server, output_directory, browser):
    def press_key(key, next_question):
        ActionChains(browser).send_keys(key).perform()
        wait_for_text(browser, ".question", next_question)

    open_page(browser, f"{server[1]}#at=review")
    assert get_texts(browser, "#review .tabs small") == ["2", "1", "2", "1"]
    wait_for_text(browser, ".question", "Do dog and =puppy mean the same?")
    press_key("s", f"Do cat and {SCRIPT_TAG} mean")
    assert IMAGE_TAG in get_texts(browser, ".subject .why")[0]
    press_key("n", "That was the last. 1 skipped")
    press_key("s", "Do dog and")
    press_key("y", "Nothing is left")
    assert read_saved_decisions(output_directory) == [
        f"separate cat {SCRIPT_TAG}",
        "merge dog =puppy",
    ]
    press_key("u", "Do dog and")
    click_button(browser, "Doubtful merges", "//*[@id='review']")
    wait_for_text(browser, ".question", "Do kitty and cat")
    press_key("n", "Nothing is left")
    click_button(browser, "Likely noise", "//*[@id='review']")
    wait_for_text(browser, ".question", "Is cat right")
    wait_until(
        lambda: browser.execute_script("return document.querySelector('.asked img').naturalWidth"),
        20,
    )
    press_key("r", "Is ../up right")
    browser.refresh()
    wait_for_text(browser, ".question", "Is ../up right")
    press_key("y", "Nothing is left")
    click_button(browser, "Duplicates", "//*[@id='review']")
    wait_for_text(browser, ".subject", "label conflict")
    press_key("1", "Nothing is left")
    assert read_saved_decisions(output_directory)[1:] == [
        *("separate kitty cat", "retag cat dog dog0.jpg", "keep ../up cat1.png"),
        *(
            "duplicate dog1.jpg twin.jpg",
            "keep dog dog1.jpg",
            "drop train twin.jpg",
            "add dog twin.jpg",
        ),
    ]
    wait_until(lambda: get_texts(browser, "#review .tabs small") == ["1", "0", "0", "0"], 20)
    assert not browser.execute_script("return window.broken") and not get_console_errors(browser)


def test_cards_and_images_are_editable_and_errors_are_displayed(server, output_directory, browser):
    def submit_prompt(button, text):
        click_button(browser, button, "//*[@id='found']")
        browser.find_element("id", "prompt-input").send_keys(text, Keys.ENTER)

    open_page(browser, f"{server[1]}#show=kitty&at=synsets")
    submit_prompt("Rename…", "Feline")
    wait_for_text(browser, "#found h3", "Feline")
    submit_prompt("Rename…", "train")
    wait_for_text(browser, "#notice.error", "'train' also names")
    browser.find_element("css selector", "#found .tile").click()
    wait_for_text(browser, "#viewer", "photos/c")
    click_button(browser, "Drop", "//dialog")
    wait_for_text(browser, "#viewer .tags", "dropped")
    click_button(browser, "Close")
    click_button(browser, "Decisions", "//nav")
    wait_for_text(browser, "#decisions", "line 3")
    click_button(browser, "Undo", "//*[@id='decisions']")
    wait_until(lambda: read_saved_decisions(output_directory) == ["rename cat Feline"], 20)
    assert all("status of 400" in problem for problem in get_console_errors(browser))
