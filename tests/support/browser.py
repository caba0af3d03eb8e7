"""Headless Chromium, for the report and the review."""

import contextlib
import os
import shutil

from selenium import webdriver
from selenium.common import StaleElementReferenceException

from synvis.cli import main
from tests.support.helpers import wait_until

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
OFFLINE_FLAGS = (
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic"
)


@contextlib.contextmanager
def start_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for (
        flag
    ) in f"--headless --disable-gpu --no-first-run --window-size=1400,1000 {OFFLINE_FLAGS}".split():
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it will not start as root otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield browser


def open_report(browser, path):
    open_page(browser, path.as_uri())


def open_page(browser, url, expected_error_count=0):
    """Open `url` and wait for all sections. Fail on an unexpected error or a blocked request."""
    browser.get("about:blank")
    browser.get(url)
    errors = []

    def is_ready():
        is_drawn = browser.execute_script("return document.body.dataset.ready")
        errors.extend(get_console_errors(browser))
        assert len(errors) <= expected_error_count, errors
        return is_drawn

    wait_until(is_ready, 60)
    assert len(errors) == expected_error_count, errors


def get_texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
    return browser.execute_script(script, selector)


def wait_for_text(browser, selector, text):
    wait_until(lambda: any(text in content for content in get_texts(browser, selector)), 20)


def click_button(browser, text, within=""):
    """Click the first button or link that starts with `text`, retrying if it is re-rendered."""

    def try_click():
        with contextlib.suppress(StaleElementReferenceException):
            path = f"{within}//*[self::button or self::a][starts-with(., '{text}')]"
            button = browser.find_element("xpath", path)
            # The driver's own scrolling can leave `button` under the sticky header.
            browser.execute_script("arguments[0].scrollIntoView({block: 'nearest'})", button)
            button.click()
            return True

    wait_until(try_click, 20)


def get_console_errors(browser):
    return [line["message"] for line in browser.get_log("browser") if line["level"] == "SEVERE"]


def write_report(directory, output_path, *flags):
    main(["report", str(directory), "--output", str(output_path), *flags])
    return output_path


def get_table_rows(browser, selector):
    """Return the cell texts of each table row within `selector`, including header rows."""
    script = """return [...document.querySelectorAll(`${arguments[0]} tr`)]
        .map((row) => [...row.cells].map((cell) => cell.textContent))"""
    return browser.execute_script(script, selector)


def is_in_viewport(browser, selector):
    """Whether the first match of `selector` is entirely between the header and the bottom edge."""
    script = """const box = document.querySelector(arguments[0])?.getBoundingClientRect();
        const header = document.querySelector("header");
        return box?.height > 0 && box.top >= header.offsetHeight && box.bottom <= innerHeight"""
    return browser.execute_script(script, selector)


def has_focus(browser, selector):
    return browser.execute_script("return document.activeElement.matches(arguments[0])", selector)


@contextlib.contextmanager
def emulate_phone(browser, width=390, height=844):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": True})
    try:
        yield
    finally:
        browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": False})
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
