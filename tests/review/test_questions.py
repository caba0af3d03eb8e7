"""The review queues and the image viewer, in a browser."""

import json
from urllib.request import Request, urlopen

import pytest
from selenium.webdriver import ActionChains, Keys

import synvis
from synvis.review.decisions import read_decisions
from synvis.store import storage, tables
from tests.support.browser import (
    click_button,
    get_console_errors,
    get_texts,
    open_page,
    wait_for_text,
)
from tests.support.edge_case_results import (
    IMAGE_TAG,
    POSTS,
    SCRIPT_TAG,
    write_decision_lines,
    write_post_results,
)
from tests.support.helpers import wait_until
from tests.support.review_server import serve_in_thread

# The suggested tag of each noise row, by ascending score.
NOISE_ROWS = {
    ("dog0.jpg", "cat"): "dog",
    ("cat1.png", "../up"): "cat",
    ("up.jpg", "../up"): None,
    ("dog3.jpg", "Dog"): None,
}
DUPLICATE_GROUPS = [["cat1.png", "dog1.jpg"], ["cat0.jpg", "cat2.gif", "copy.jpg"]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("questions")
    output_directory, format_uri = write_post_results(directory), f"{directory}/photos/{{}}".format
    scores = [
        {"uri": format_uri(path), "tag": tag, "score": score}
        | {"noise": (path, tag) in NOISE_ROWS, "suggested_tag": NOISE_ROWS.get((path, tag))}
        for path, tag, _, score, _ in POSTS
    ]
    duplicates = [
        {"uri": format_uri(path), "group": group, "kept": index == 0, "exact": index == 0}
        for group, paths in enumerate(DUPLICATE_GROUPS)
        for index, path in enumerate(paths)
    ]
    quality = {"uri": format_uri("cat1.png"), "width": 8, "height": 8, "blur_score": 0.5}
    quality |= {"brightness": 0.5, "issues": ["low_resolution"]}
    rows_by_table = {"synsets/image_scores": scores, "features/duplicates": duplicates}
    for name, rows in (rows_by_table | {"features/quality": [quality]}).items():
        storage.remove(f"{output_directory}/{name}")
        tables.write_rows(f"{output_directory}/{name}", rows)
    with serve_in_thread(output_directory) as url:
        yield output_directory, url


class ReviewPage:
    def __init__(self, browser, output_directory, url):
        self.browser, self.output_directory, self.url = browser, output_directory, url

    def open_view(self, fragment):
        open_page(self.browser, f"{self.url}#{fragment}")

    def evaluate_script(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def wait_for_script(self, expression):
        wait_until(lambda: self.evaluate_script(expression), 20)

    def wait_for_text(self, selector, text):
        wait_for_text(self.browser, selector, text)

    def find_element(self, selector):
        self.wait_for_script(f"document.querySelector({selector!r})")
        return self.browser.find_element("css selector", selector)

    def press_key(self, key, expected_text=None, selector=".queue"):
        ActionChains(self.browser).send_keys(key).perform()
        if expected_text:
            self.wait_for_text(selector, expected_text)

    def read_lines(self):
        lines = read_decisions(f"{self.output_directory}/synsets").lines
        cells = ([d.action, d.tag, d.other, d.uri] for d in lines)
        return [" ".join(c.rpartition("photos/")[2] for c in row if c) for row in cells]

    def read_exported_labels(self, path):
        rows = synvis.open_results(self.output_directory).training_set().kept.to_pylist()
        return sorted(row["label"] for row in rows if row["uri"].endswith(f"/{path}"))


@pytest.fixture
def page(server, browser):
    write_decision_lines(server[0])
    yield ReviewPage(browser, *server)
    assert not browser.execute_script("return window.broken") and not get_console_errors(browser)
    browser.get("about:blank")


def test_keys_answer_skip_and_undo_tag_questions(page):
    page.open_view("at=review")
    assert get_texts(page.browser, "#review .tabs small") == ["2", "1", "4", "3"]
    page.wait_for_text(".question", "Do dog and =puppy mean the same?")
    page.press_key("s", f"Do cat and {SCRIPT_TAG} mean")
    assert IMAGE_TAG in get_texts(page.browser, ".subject .why")[0]
    page.press_key("n", "That was the last. 1 skipped")
    page.press_key("s", "Do dog and")
    page.press_key("y", "Nothing is left")
    assert page.read_lines() == [f"separate cat {SCRIPT_TAG}", "merge dog =puppy"]
    click_button(page.browser, "Doubtful merges")
    page.wait_for_text(".question", "Do kitty and cat")
    page.press_key("u", "Do dog and")
    page.press_key("u", f"Do cat and {SCRIPT_TAG} mean")
    assert not page.read_lines()


def test_double_click_and_keys_out_of_view_answer_nothing_unseen(page):
    page.open_view("at=review&queue=noise")
    page.wait_for_text(".asked", "dog0.jpg")
    page.evaluate_script("scrollTo(0, document.body.scrollHeight)")
    page.press_key("n")
    page.evaluate_script("document.getElementById('review').scrollIntoView()")
    ActionChains(page.browser).double_click(page.find_element(".queue [value=y]")).perform()
    page.wait_for_text(".asked", "cat1.png")
    # The second click of a slower double click arrives after the next question has rendered.
    page.evaluate_script(
        "document.querySelector('.queue [value=y]')"
        ".dispatchEvent(new MouseEvent('click', {detail: 2}))"
    )
    page.press_key("s", "up.jpg")
    assert page.read_lines() == ["keep cat dog0.jpg"]
    assert page.evaluate_script("document.activeElement.matches('.queue')")


def test_question_stays_when_another_client_changes_the_queue(page):
    page.open_view("at=review&queue=noise")
    page.wait_for_text(".asked", "dog0.jpg")
    page.press_key("s", "cat1.png")
    body = json.dumps({"decisions": [["drop", "cat", "", "dog0.jpg"]]}).encode()
    urlopen(Request(f"{page.url}decide", body, {"Content-Type": "application/json"})).close()
    page.wait_for_text(".question", "1 of 3")
    page.press_key("r", "up.jpg")
    page.press_key("s", "dog3.jpg")
    page.press_key("b", "up.jpg")
    assert page.read_lines() == ["drop cat dog0.jpg", "retag ../up cat cat1.png"]


def test_queue_follows_the_tag_filter(page):
    page.open_view("at=review&tag=../up")
    page.wait_for_text(".question", "Is ../up right for this image? 1 of 2")
    page.wait_for_text(".queue-filter", "Only questions about ../up")
    assert get_texts(page.browser, "#review .tabs small") == ["0", "0", "2", "1"]
    click_button(page.browser, "Show every tag", "//*[@id='review']")
    page.wait_for_text(".question", "Is cat right for this image? 1 of 4")
    page.browser.back()
    page.wait_for_text(".queue-filter", "Only questions about")
    click_button(page.browser, "Decide these in a grid")
    page.wait_for_script("urlState.getParam('grid') === 'noise'")
    assert page.evaluate_script("urlState.getParam('tag')") == "../up"


def test_conflict_is_settled_with_left_right_or_both_tags(page):
    page.open_view("at=review&queue=unconfirmed")
    expected_by_key = {"1": ["../up", "cat"], "2": ["dog"], "3": ["../up", "cat", "dog"]}
    for key, expected in expected_by_key.items():
        page.wait_for_text(".subject", "label conflict")
        page.press_key(key, "1 of 2")
        assert page.read_exported_labels("cat1.png") == expected
        assert page.read_exported_labels("dog1.jpg") == expected
        page.press_key("u", "1 of 3")
    assert not page.read_lines()


def test_images_rejected_from_the_kept_image_are_paired_with_each_other(page):
    write_decision_lines(page.output_directory, "duplicate,,,dog1.jpg")
    page.open_view("at=review&queue=unconfirmed")
    page.wait_for_text(".subject", "cat2.gif")
    page.press_key("n", "copy.jpg")
    page.press_key("n", "kept · test · cat2.gif")
    page.press_key("y", "Nothing is left")
    assert page.read_lines()[1:] == [
        *("distinct cat0.jpg cat2.gif", "distinct cat0.jpg copy.jpg"),
        "duplicate cat2.gif copy.jpg",
    ]


def test_viewer_steps_answers_and_adds_no_history_entries(page):
    page.open_view("at=synsets")
    page.evaluate_script("urlState.updateParams({at: 'noise'})")
    page.find_element("#noise .tile").click()
    page.wait_for_text("#viewer", "dog0.jpg")
    page.browser.back()
    page.wait_for_script("document.activeElement.matches('#noise .tile')")
    page.press_key(Keys.ENTER, "1 of 4", "#viewer[open]")
    page.press_key("r", "cat1.png", "#viewer")
    page.press_key("n", "up.jpg", "#viewer")
    page.press_key("u", "cat1.png", "#viewer")
    page.press_key(Keys.ARROW_LEFT, "was cat", "#viewer")
    page.press_key(Keys.ARROW_RIGHT, "cat1.png", "#viewer")
    page.press_key(Keys.ARROW_RIGHT, "up.jpg", "#viewer")
    assert page.read_lines() == ["retag cat dog dog0.jpg"]
    image_url = page.browser.current_url
    image = page.evaluate_script("getViewerImage()")
    page.wait_for_script("document.querySelectorAll('#noise .tile').length === 3")
    page.press_key(Keys.ESCAPE)
    page.wait_for_script(f"document.activeElement.viewerItem?.image === {image}")
    page.browser.back()
    page.wait_for_script("location.hash === '#at=synsets'")

    open_page(page.browser, image_url)
    page.wait_for_text("#viewer[open]", "up.jpg")
    click_button(page.browser, "Close", "//dialog")
    page.wait_for_script("location.hash === '#at=noise'")


def test_viewer_advances_through_the_grid(page):
    page.open_view("at=grid&grid=noise&tag=../up")
    page.wait_for_script("document.querySelector('.grid-enlarge')")
    page.evaluate_script("document.querySelector('.grid-enlarge').click()")
    page.wait_for_text("#viewer", "1 of 2")
    page.press_key("y", "2 of 2", "#viewer")
    page.press_key("n", "dropped", "#viewer")
    assert page.read_lines() == ["keep ../up cat1.png", "drop ../up up.jpg"]


def test_viewer_addresses_a_retagged_row_alone_and_adds_a_tag(page):
    write_decision_lines(page.output_directory, "retag,../up,cat,cat1.png")
    page.open_view("at=review&queue=unconfirmed")
    page.find_element(".queue .tile").click()
    page.wait_for_text("#viewer", "was ../up")
    page.wait_for_text("#viewer .issues", "low resolution")
    retagged_row = "//dialog//li[contains(., 'was ../up')]"
    click_button(page.browser, "Keep", retagged_row)
    page.wait_for_text("#notice", "Saved")
    assert page.read_exported_labels("cat1.png") == ["cat"]
    click_button(page.browser, "Drop", retagged_row)
    page.wait_for_text("#viewer", "dropped")
    assert page.read_exported_labels("cat1.png") == ["cat"]
    click_button(page.browser, "Add a tag")
    page.find_element("#prompt-input").send_keys("train", Keys.ENTER)
    page.wait_for_text("#viewer", "added")
    assert page.read_exported_labels("cat1.png") == ["cat", "train"]
