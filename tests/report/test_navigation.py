"""Links, focus, the menu, the map and the heatmap, in a browser."""

import itertools
import re
from collections import Counter
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from scipy.cluster import hierarchy
from selenium.webdriver import ActionChains, Keys

from synvis.report import page
from tests.support.browser import (
    click_button,
    emulate_phone,
    get_console_errors,
    get_texts,
    has_focus,
    is_in_viewport,
    open_page,
    open_report,
    wait_for_text,
    write_report,
)
from tests.support.helpers import wait_until
from tests.support.map_results import (
    CLUSTER_COUNT,
    CLUSTERS,
    DISTANCES,
    LINKAGE,
    MAP_LABELS,
    OFF_MAP_TAG,
    write_map_results,
)


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("map")
    return write_report(write_map_results(directory), directory / "r.html")


@pytest.fixture
def report(browser, report_path):
    """The browser on the report. Loading takes a second, so consecutive tests share the page."""
    if not browser.current_url.startswith(report_path.as_uri()):
        open_report(browser, report_path)
    yield browser
    assert not get_console_errors(browser)


def enter_fragment(browser, fragment):
    """Navigate as if `fragment` were pasted into the address bar."""
    browser.get(f"{browser.current_url.partition('#')[0]}#{fragment}")


def get_url_params(browser):
    return dict(parse_qsl(urlsplit(browser.current_url).fragment))


def get_box(browser, selector):
    """Return the centre x, centre y and height of the first match of `selector`."""
    script = "return document.querySelector(arguments[0]).getBoundingClientRect().toJSON()"
    box = browser.execute_script(script, selector)
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, box["height"]


def press_keys(browser, *keys):
    ActionChains(browser, 0).send_keys(*keys).perform()


def assert_label_is_displayed(browser, label):
    wait_until(lambda: get_texts(browser, "#details h2") == [label], 20)
    assert get_texts(browser, ".pin.chosen") == [label]
    wait_until(lambda: is_in_viewport(browser, "#details .gallery"), 20)
    assert is_in_viewport(browser, ".pin.chosen")


def test_link_opens_on_its_label_in_a_new_tab(report):
    enter_fragment(report, "show=c")
    link = report.find_element("css selector", "#details .nearest a")
    label, first_tab = link.get_attribute("title"), report.current_window_handle
    ActionChains(report, 0).key_down(Keys.CONTROL).click(link).key_up(Keys.CONTROL).perform()
    wait_until(lambda: len(report.window_handles) == 2, 20)
    assert get_texts(report, "#details h2") == ["c"]
    report.switch_to.window(next(tab for tab in report.window_handles if tab != first_tab))
    try:
        wait_until(lambda: report.execute_script("return document.body?.dataset.ready"), 60)
        assert_label_is_displayed(report, label)
        assert has_focus(report, "#details")
    finally:
        report.close()
        report.switch_to.window(first_tab)


def test_pasted_links_resolve_case_and_unescaped_characters(report):
    for fragment, label in [
        ("show=c++", "c++"),
        ("show=C++&at=map", "c++"),
        ("show=r&b&at=map", "r&b"),
        ("show=r&at=map", "r"),
        ("show=100%", "100%"),
        ("show=#kitty", "#Kitty"),
        ("show=new+york", "New York"),
        ("show=NAIVE 猫", "naïve 猫"),
        ("show=Dog&view=9_9_50", "Dog"),
    ]:
        report.execute_script("scrollTo(0, 0)")
        enter_fragment(report, fragment)
        assert_label_is_displayed(report, label)
        assert get_url_params(report)["show"] == label
    enter_fragment(report, "tag=R&B")
    wait_until(lambda: get_url_params(report) == {"tag": "r&b", "at": "grid"}, 20)
    assert is_in_viewport(report, "#grid h2")
    enter_fragment(report, f"show={OFF_MAP_TAG}&at=map")
    wait_for_text(report, "#found h3", OFF_MAP_TAG)
    assert is_in_viewport(report, "#found h3") and has_focus(report, "#found")


def test_unknown_or_ambiguous_label_is_reported(report):
    for name, suggestions in [("<b>zzz", []), ("DOG", ["Dog", "dog"])]:
        enter_fragment(report, f"show={name}&at=map")
        for selector in ("#notice:popover-open", "#details"):
            wait_for_text(report, selector, f"No label or tag is named {name}.")
        assert get_texts(report, "#notice a") == suggestions
        assert not get_texts(report, ".pin.chosen")
    click_button(report, "dog", "//*[@id='notice']")
    assert_label_is_displayed(report, "dog")
    assert not get_texts(report, "#notice:popover-open")


def test_target_stays_in_view_until_the_user_scrolls(report):
    def resize_first_section(height):
        script = """const [height, resolve] = arguments;
            document.body.style.overflowAnchor = "none"; // as in Safari
            document.querySelector("section").style.paddingBottom = `${height}px`;
            requestAnimationFrame(() => requestAnimationFrame(resolve))"""
        report.execute_async_script(script, height)

    enter_fragment(report, "show=r")
    resize_first_section(3000)
    assert_label_is_displayed(report, "r")
    ActionChains(report, 0).scroll_by_amount(0, -2000).perform()
    wait_until(lambda: has_focus(report, "section:not(#map)"), 20)
    resize_first_section(3100)
    assert not is_in_viewport(report, "#details h2")


def test_focus_follows_the_menu_and_back(report):
    enter_fragment(report, "at=synsets")
    report.find_element("css selector", "#menu [href='#at=noise']").send_keys(Keys.ENTER)
    assert has_focus(report, "#noise") and get_texts(report, "#menu [aria-current]") == ["Noise"]
    for _ in range(5):
        press_keys(report, Keys.TAB)
        if has_focus(report, "#noise figure:first-child .tile"):
            break
    press_keys(report, Keys.RIGHT, Keys.RIGHT)
    assert has_focus(report, "#noise figure:nth-child(3) .tile")
    scroll_offset = report.execute_script("return scrollY")
    report.find_element("id", "search").send_keys("r&b")
    assert report.execute_script("return scrollY") == scroll_offset
    press_keys(report, Keys.ENTER)
    assert_label_is_displayed(report, "r&b")
    assert has_focus(report, "#details")
    report.back()
    wait_until(lambda: has_focus(report, "#noise, #noise *"), 20)
    wait_for_text(report, "#menu [aria-current]", "Noise")


@pytest.mark.parametrize("section", ["synsets", "noise", "map"])
def test_tab_passes_a_long_list_in_a_few_steps(report, section):
    enter_fragment(report, f"show=c&at={section}")
    assert len(get_texts(report, f"#{section} :is(a, button)")) > 30
    report.execute_script("document.getElementById(arguments[0]).focus()", section)
    for _ in range(3):
        press_keys(report, Keys.TAB * 8)
        if not has_focus(report, f"#{section} *"):
            break
    assert not has_focus(report, f"#{section} *")


def test_focus_survives_rendering_and_paging(report):
    enter_fragment(report, "at=noise")
    for selector in ("#noise figure:nth-child(5) .tile", "#noise .more"):
        control = report.find_element("css selector", selector)
        script = """const [control, resolve] = arguments;
            control.focus();
            reactiveViews.find((view) => view.contains(control)).renderContent()
              .then(() => resolve(control.isConnected))"""
        assert not report.execute_async_script(script, control)
        assert has_focus(report, selector)
    tile_count = len(get_texts(report, "#noise figure"))
    press_keys(report, Keys.ENTER)
    wait_until(lambda: has_focus(report, f"#noise figure:nth-child({tile_count + 1}) .tile"), 20)


def test_legend_names_the_cluster_of_every_pin(report):
    sizes, cluster_by_label = Counter(CLUSTERS), dict(zip(MAP_LABELS, CLUSTERS, strict=True))
    selected_label = min(MAP_LABELS, key=lambda label: sizes[cluster_by_label[label]])
    report.execute_script("navigateToName(arguments[0])", selected_label)
    click_button(report, "Show all", "//*[@id='map']")
    entries, pins = report.execute_script("""
        const select = (selector) => [...document.querySelectorAll(selector)];
        const getColour = (entry) => entry.firstChild.style.backgroundColor;
        return [select(".legend span").map((entry) => [getColour(entry), entry.textContent]),
                select(".pin").map((pin) => [pin.title, pin.style.color])]""")
    text_by_colour = dict(entries)
    assert len(text_by_colour) == len(entries) == 14 and len(pins) > 20
    entry_by_cluster = {cluster: f"cluster {cluster} ({size})" for cluster, size in sizes.items()}
    others = [key for key, text in entry_by_cluster.items() if text not in text_by_colour.values()]
    assert cluster_by_label[selected_label] not in others
    other_entry = f"{CLUSTER_COUNT - 13} other clusters ({sum(map(sizes.get, others))})"
    entry_by_cluster |= dict.fromkeys(others, other_entry)
    for label, colour in pins:
        assert text_by_colour[colour] == entry_by_cluster[cluster_by_label[label]]


def test_heatmap_zoom_names_every_row_and_double_click_resets_it(report):
    def get_row_range():
        return report.execute_script("return document.querySelector('.wide').layout.yaxis.range")

    enter_fragment(report, "at=heatmap")
    labels = [MAP_LABELS[leaf] for leaf in hierarchy.leaves_list(LINKAGE)]
    initial_ticks = get_texts(report, "#heatmap .ytick")
    assert initial_ticks == labels[::3]
    plot = report.find_element("css selector", "#heatmap .xy .nsewdrag")
    ActionChains(report, 0).drag_and_drop_by_offset(plot, 120, 80).perform()
    wait_until(lambda: get_row_range()[1] > 0, 20)
    bottom, top = get_row_range()
    expected = [label for index, label in enumerate(labels) if top <= index <= bottom]
    wait_until(lambda: get_texts(report, "#heatmap .ytick") == expected, 20)
    assert len(expected) > 5
    ActionChains(report, 0).move_to_element(plot).pause(0.4).click().perform()
    wait_until(lambda: get_texts(report, ".selected-pair a"), 20)
    row, column = get_texts(report, ".selected-pair a")
    distance = DISTANCES[MAP_LABELS.index(row), MAP_LABELS.index(column)]
    assert row in expected and get_texts(report, ".selected-pair")[0].endswith(f"{distance:.3f}")
    x, y, _ = get_box(report, "#heatmap .xy .nsewdrag")
    for count, event_type in itertools.product((1, 2), ("mousePressed", "mouseReleased")):
        event = {"type": event_type, "x": x, "y": y, "button": "left", "clickCount": count}
        report.execute_cdp_cmd("Input.dispatchMouseEvent", event)
    wait_until(lambda: get_texts(report, "#heatmap .ytick") == initial_ticks, 20)
    assert get_url_params(report) == {"at": "heatmap"} and is_in_viewport(report, "#heatmap h2")


def send_touch_gesture(browser, *frames):
    """Touch the (x, y) points of the first of `frames`, move them through the rest, and release."""
    for index, points in enumerate([*frames, []]):
        event_type = "touchEnd" if not points else "touchMove" if index else "touchStart"
        touches = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(points)]
        browser.execute_cdp_cmd(
            "Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touches}
        )


def test_phone_has_a_menu_and_a_map_that_pans_pinches_and_selects(report):
    def get_view():
        return [float(value) for value in get_url_params(report)["view"].split("_")]

    with emulate_phone(report):
        enter_fragment(report, "show=r&view=0.5_0.5_1")
        assert_label_is_displayed(report, "r")
        x, y, height = get_box(report, ".canvas")
        send_touch_gesture(report, *([(x, y + offset)] for offset in (0, 30, 60)))
        wait_until(lambda: get_view() == pytest.approx([0.5, 0.5 - 60 / height, 1], abs=0.01), 20)
        send_touch_gesture(report, *([(x - offset, y), (x + offset, y)] for offset in (40, 60, 80)))
        wait_until(lambda: get_view()[2] == pytest.approx(2, abs=0.01), 20)
        assert get_box(report, ".canvas") == (x, y, height)
        report.execute_script("scrollBy(0, -300)")
        assert not is_in_viewport(report, "#details .gallery")
        label = get_texts(report, ".pin:not(.chosen)")[0]
        send_touch_gesture(report, [get_box(report, ".pin:not(.chosen)")[:2]])
        assert_label_is_displayed(report, label)
        assert get_texts(report, "#menu-button") == ["Map"]
        click_button(report, "Map", "//header")
        assert is_in_viewport(report, "#menu a:last-child")
        click_button(report, "Noise", "//nav")
        assert is_in_viewport(report, "#noise h2") and not is_in_viewport(report, "#menu a")


def test_error_in_one_section_leaves_the_others(browser, report_path, tmp_path):
    content = report_path.read_text("utf-8")
    for key in ("cluster", "matrix"):
        content = content.replace(f'"{key}":[', '"missing":[')
    (tmp_path / "r.html").write_text(content, "utf-8")
    open_page(browser, (tmp_path / "r.html").as_uri(), expected_error_count=2)
    assert get_texts(browser, "section:has(> .render-error) > h2") == ["Map", "Distances"]
    assert get_texts(browser, "#noise figure") and get_texts(browser, "#failures h2")


def test_page_scripts_declare_each_global_function_once():
    """The files are concatenated, so a later declaration would replace an earlier one silently."""
    script = "\n".join(path.read_text("utf-8") for path in Path(page.__file__).parent.glob("*.js"))
    counts = Counter(re.findall(r"^(?:async )?function\*? (\w+)", script, re.MULTILINE))
    assert counts and not [name for name, count in counts.items() if count > 1]
