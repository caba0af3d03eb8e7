"""Answers about synsets, with reruns and undos, through the review server."""

import contextlib
import csv
import itertools
import random
import re
import shutil
from collections import defaultdict

import pytest
from selenium.webdriver import ActionChains, Keys

from synvis.cli import main
from synvis.jobs.train.from_decisions import read_training_decisions
from synvis.review.decisions import read_decisions
from tests.support.browser import (
    click_button,
    get_console_errors,
    get_texts,
    open_page,
    wait_for_text,
)
from tests.support.edge_case_results import write_decision_lines
from tests.support.helpers import read_dataframe, wait_until
from tests.support.review_server import request_json, serve_in_thread
from tests.support.stub_induction import run_stub_induction

AIRCRAFT = [["aeroplane", "airplane"], ["plane"], ["jet"], ["vehicle"], ["sofa", "couch"]]


def group_rows(rows):
    """Map each set of tags in the (tag, synset, name) `rows` to its (synset, name)."""
    tags_by_synset = defaultdict(set)
    for tag, synset, name in rows:
        tags_by_synset[int(synset), name].add(tag)
    return {frozenset(tags): synset for synset, tags in tags_by_synset.items()}


def read_table_synsets(directory):
    return group_rows(read_dataframe(directory)[["tag", "synset", "name"]].to_numpy())


class Review(contextlib.ExitStack):
    """A review of `directory` whose server restarts after each rerun."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory

    def run_induction(self, synsets, **options):
        self.close()
        self.tags = sorted(tag for synset in synsets for tag in synset)
        run_stub_induction(self.directory, synsets, **options)
        self.url = self.enter_context(serve_in_thread(self.directory))

    def get_json(self, route):
        status, body = request_json(self.url, route)
        assert status == 200, body
        return body

    def post_answers(self, *answers):
        rows = [[*answer, "", ""][:4] for answer in answers]
        return request_json(self.url, "decide", {"decisions": rows})

    def save_answers(self, *texts):
        status, body = self.post_answers(*(text.split(",") for text in texts))
        assert status == 200, body

    def read_lines(self):
        return read_decisions(str(self.directory)).lines

    def undo_last_lines(self, line_count):
        """Undo lines that an earlier server saved: one through the server, more in the file."""
        lines = self.read_lines()
        if line_count > 1:
            write_decision_lines(self.directory, *(",".join(d[:4]) for d in lines[:-line_count]))
            return
        body = {"line": lines[-1].line, "decision": lines[-1][:4]}
        assert request_json(self.url, "undo", body)[0] == 200

    def get_served_names(self):
        """Map each served synset's set of tags to its name."""
        name_by_tags, pending = {}, set(self.tags)
        while pending:
            name, members = self.get_json(f"synset?tag={min(pending)}")
            name_by_tags[tags := frozenset(member[0] for member in members)] = name
            assert tags <= pending
            pending -= tags
        return name_by_tags

    def export_synsets(self):
        path = self.directory.parent / "export.csv"
        main(
            [
                "export",
                "csv",
                "--results",
                str(self.directory),
                "--output",
                str(path),
                "--overwrite",
            ]
        )
        with path.open(encoding="utf-8-sig") as file:
            return group_rows((r["tag"], r["synset"], r["name"]) for r in csv.DictReader(file))


@pytest.fixture
def review(tmp_path):
    with Review(tmp_path / "out") as review:
        yield review


def find_group(groups, tag):
    return next(group for group in groups if tag in group)


def check_answer(answer, before, after):
    """Assert that `answer` turns the names by tag set `before` into `after` by the simple model."""
    action, tag, other = answer
    group = find_group(before, tag)
    changed = {group, find_group(before, other)} if action == "merge" else {group}
    new_groups = after.keys() - (before.keys() - changed)
    assert {g: after.get(g) for g in before.keys() - changed} == {
        g: before[g] for g in before.keys() - changed
    }
    if action == "merge":
        assert new_groups == {merged := frozenset().union(*changed)}
        assert after[merged] in merged | {before[g] for g in changed}
    elif action == "rename":
        assert new_groups == {group} and after[group] == other
    elif action == "detach" and len(group) > 1:
        assert new_groups == {group - {tag}, frozenset([tag])}
        assert before[group] in (tag, after[group - {tag}])
    elif action == "separate" and other in group:
        assert len(new_groups) == 2 and frozenset().union(*new_groups) == group
        assert find_group(after, tag) != find_group(after, other)
    else:
        assert after == before


def evaluate_lines(synsets, lines):
    """Return the pairs that the documented meaning of `lines` joins, and those that it separates.

    A pair is in neither set if that depends on where a separation cuts one of `synsets`.
    """
    tags = [tag for synset in synsets for tag in synset]

    def connect_pairs(pairs):
        group_by_tag = {tag: frozenset([tag]) for tag in tags}
        for a, b in pairs:
            group = group_by_tag[a] | group_by_tag[b]
            group_by_tag |= dict.fromkeys(group, group)
        return {frozenset((a, b)) for a in tags for b in group_by_tag[a] if a != b}

    links = connect_pairs(pair for synset in synsets for pair in itertools.pairwise(synset))
    certain_links, merges, separations = set(links), set(), set()
    for action, tag, other, *_ in lines:
        if action in ("merge", "separate") and tag != other:
            pair = frozenset((tag, other))
            merges, separations = merges - {pair}, separations - {pair}
            (merges if action == "merge" else separations).add(pair)
        reachable = connect_pairs(links | merges)
        cut_tags = set().union(*(separations & reachable))
        cut_tags |= {tag for pair in reachable if pair & cut_tags for tag in pair}
        joined = connect_pairs(merges | {pair for pair in certain_links if not pair & cut_tags})
        if action == "detach":
            certain_links = {pair for pair in certain_links if not pair & cut_tags} | joined
            links, certain_links, merges = (
                {pair for pair in pairs if tag not in pair}
                for pairs in (reachable, certain_links, merges)
            )
            joined = {pair for pair in joined if tag not in pair}
    apart = set(map(frozenset, itertools.combinations(tags, 2))) - connect_pairs(links | merges)
    return joined if lines else links, apart | separations


def create_answer(rng, tags, names):
    action = rng.choice(["merge"] * 4 + ["detach", "separate"] * 2 + ["rename"])
    tag, other = rng.sample(tags, 2)
    if action == "separate" and len(group := find_group(names, tag)) > 1 and rng.random() < 0.7:
        other = rng.choice(sorted(group - {tag}))
    if action == "rename":
        other = rng.choice([other, f"Name{rng.randrange(6)}"])
    return action, tag, "" if action == "detach" else other


@pytest.mark.parametrize("seed", range(3))
def test_random_answers_reruns_and_undos_follow_the_simple_model(review, seed):
    rng, new_tags = random.Random(seed), (f"t{number}" for number in itertools.count())
    synsets = [list(itertools.islice(new_tags, size)) for size in (4, 3, 2, 1, 1)]
    review.run_induction(synsets)
    first_ids = [review.export_synsets()[frozenset(synset)][0] for synset in synsets]
    names, has_grown = review.get_served_names(), False
    batches = []  # (id, or None after a restart; line count; the state before, if still valid)
    for _ in range(40):
        step, before = rng.random(), names
        if step < 0.65:
            answer = create_answer(rng, review.tags, names)
            status, body = review.post_answers(answer)
            names = review.get_served_names()
            if answer[0] == "rename" and answer[2] in (
                name for group, name in before.items() if answer[1] not in group
            ):
                assert status == 400 and "also names" in body["error"] and names == before
                assert "line" not in body["error"]
                continue
            assert status == 200, (answer, body)
            check_answer(answer, before, names)
            batches.append([body["batch"], body["count"], before])
        elif step < 0.85 and batches:
            index = rng.choice([len(batches) - 1, rng.randrange(len(batches))])
            if batches[index][0] is None:
                index = len(batches) - 1
            batch, line_count, expected = batches[index]
            if batch is None:
                review.undo_last_lines(line_count)
            elif (response := request_json(review.url, "undo", {"batch": batch}))[0] != 200:
                assert index < len(batches) - 1 or expected is None, response
                assert "merge them" in str(response) or "also names" in str(response)
                assert review.get_served_names() == before
                continue
            del batches[index]
            names = review.get_served_names()
            assert index < len(batches) or expected in (None, names)
            for later in batches[index:]:
                later[2] = None
        else:
            exported, added_tags = review.export_synsets(), set()
            if rng.random() < 0.5:
                rng.choice(synsets).append(tag := next(new_tags))
                added_tags = {tag}
            review.run_induction(synsets)
            names, published = review.get_served_names(), review.export_synsets()
            assert read_table_synsets(review.directory / "synsets") == published
            remaining = {group - added_tags: synset for group, synset in published.items()}
            remaining.pop(frozenset(), None)
            if not added_tags or remaining.keys() == exported.keys():
                assert remaining == exported
            # A name that outlived the growth of another part is kept for the current group only.
            has_grown |= bool(added_tags)
            for batch in batches:
                batch[0], batch[2] = None, None if has_grown else batch[2]
        joined, separated = evaluate_lines(synsets, review.read_lines())
        actual = {frozenset(pair) for group in names for pair in itertools.combinations(group, 2)}
        assert joined <= actual and not separated & actual
        assert len(set(names.values())) == len(names)
        if step >= 0.5:
            assert {group: name for group, (_, name) in review.export_synsets().items()} == names
    (review.directory / "decisions.csv").unlink(missing_ok=True)
    expected = {frozenset(s): (n, s[0]) for s, n in zip(synsets, first_ids, strict=True)}
    assert review.export_synsets() == expected


@pytest.mark.parametrize(
    "line", ["merge,plane,jet", "separate,sofa,couch", "rename,sofa,couch", "detach,sofa"]
)
def test_undo_after_reruns_restores_the_models_synsets_ids_and_names(review, line):
    review.run_induction(AIRCRAFT)
    original = review.export_synsets()
    review.save_answers(line)
    decided = review.export_synsets()
    for new_tags in ([["yak"]], [["yak"], ["zebra"]]):
        review.run_induction(AIRCRAFT + new_tags)
        assert decided.items() < read_table_synsets(review.directory / "synsets").items()
    assert original.items() < read_table_synsets(review.directory / "model_synsets").items()
    review.undo_last_lines(1)
    assert original.items() < review.export_synsets().items()
    assert review.get_served_names()[frozenset(["sofa", "couch"])] == "sofa"
    review.run_induction([*AIRCRAFT, ["yak"]])
    assert original.items() < read_table_synsets(review.directory / "synsets").items()


def test_output_without_the_model_table_keeps_its_ids_and_names(review):
    review.run_induction(AIRCRAFT)
    review.save_answers("merge,plane,jet", "separate,sofa,couch", "rename,jet,Aircraft")
    review.run_induction(AIRCRAFT)
    expected = review.export_synsets()
    shutil.rmtree(review.directory / "model_synsets")
    assert review.export_synsets() == expected
    review.run_induction([*AIRCRAFT, ["yak"]])
    assert expected.items() < review.export_synsets().items()
    review.undo_last_lines(3)
    assert sorted(review.get_served_names().values()) == sorted(["yak", *(s[0] for s in AIRCRAFT)])


def test_undo_after_a_rerun_restores_the_models_parents(review):
    def list_parents(tag):
        return [name for _, name in review.get_json(f"related?tag={tag}")[0]]

    parents = [("jet", "vehicle"), ("couch", "sofa")]
    review.run_induction(AIRCRAFT, parents=parents)
    review.save_answers("merge,plane,jet", "separate,sofa,couch")
    review.run_induction(AIRCRAFT, parents=parents)
    assert list(map(list_parents, ["plane", "jet", "couch"])) == [
        ["vehicle"],
        ["vehicle"],
        ["sofa"],
    ]
    review.undo_last_lines(2)
    assert list(map(list_parents, ["plane", "jet", "couch"])) == [[], ["vehicle"], []]


def test_existing_reads_the_decisions_in_force(review, tmp_path):
    review.run_induction(AIRCRAFT)
    original = review.export_synsets()
    review.save_answers("merge,plane,jet")
    review.run_induction(AIRCRAFT)
    review.undo_last_lines(1)
    run_stub_induction(tmp_path / "next", [*AIRCRAFT, ["yak"]], existing=str(review.directory))
    assert original.items() < read_table_synsets(tmp_path / "next/synsets").items()


def test_no_within_a_chain_of_merges_cuts_only_the_earliest_merge(review):
    review.run_induction([[tag] for tag in "abcde"])
    review.save_answers("merge,b,c", "merge,a,b", "merge,c,d", "merge,d,e", "rename,a,Letters")
    review.save_answers("separate,b,d")
    assert review.get_served_names() == {frozenset("ab"): "b", frozenset("cde"): "Letters"}
    review.save_answers("merge,a,letters")
    assert review.get_served_names() == {frozenset("abcde"): "Letters"}


def test_take_out_leaves_parent_decisions_with_the_synset(review):
    review.run_induction(AIRCRAFT)
    review.save_answers("parent,aeroplane,vehicle", "parent,jet,aeroplane")
    review.save_answers("detach,aeroplane")
    assert review.get_json("related?tag=airplane") == [[["vehicle"] * 2], [["jet"] * 2]]
    status, body = review.post_answers(["parent", "vehicle", "sofa"], ["parent", "couch", "jet"])
    assert status == 400 and "cycle" in body["error"]
    assert {int(n) for n in re.findall(r"line (\d+)", body["error"])} == {5, 6}


def test_detached_tag_is_not_suggested_for_the_synset_that_it_left(review):
    def list_suggestions():
        return [item[:2] for item in review.get_json("items?kind=merges&start=0&count=9")["items"]]

    suggestions = [("jet", "plane"), ("couch", "plane")]
    review.run_induction(AIRCRAFT, suggestions=suggestions)
    review.save_answers("merge,plane,jet", "detach,jet", "detach,sofa")
    assert list_suggestions() == [["couch", "plane"]]
    for new_tag in ("yak", "zebra"):  # the model now separates sofa too, and suggests it
        synsets = [*AIRCRAFT[:-1], ["sofa"], ["couch"], [new_tag]]
        review.run_induction(synsets, suggestions=[*suggestions, ("sofa", "couch")])
        assert list_suggestions() == [["couch", "plane"]]


def test_training_reads_detach_as_separations_from_the_remaining_members(review):
    tags = [f"t{number}" for number in range(11)]
    review.run_induction([tags[:9], tags[9:10], tags[10:]])
    review.save_answers("merge,t9,t0", "merge,t10,t1", "detach,t0")
    expected = {("t0", tag, False) for tag in tags[1:]} | {("t10", "t1", True)}
    assert set(read_training_decisions(str(review.directory)).labeled_pairs) == expected


def test_take_out_keeps_merged_tags_together_in_a_browser(review, browser):
    def answer_prompt(button, text, expected_selector, expected_text):
        click_button(browser, button, "//*[@id='found']")
        wait_for_text(browser, "#prompt", "Cancel")
        ActionChains(browser).send_keys(text, Keys.ENTER).perform()
        wait_for_text(browser, expected_selector, expected_text)

    def show_tag(tag, name):
        browser.execute_script("navigateToName(arguments[0])", tag)
        wait_until(lambda: get_texts(browser, "#found h3") == [name], 20)

    review.run_induction(AIRCRAFT, suggestions=[("plane", "airplane")])
    open_page(browser, f"{review.url}#show=plane&at=synsets")
    wait_for_text(browser, "#found .doubt", "perhaps the same as airplane (similar meaning · 0.40)")
    answer_prompt("Merge…", "aerop", "#found h3", "aeroplane")
    answer_prompt("Rename…", "Aircraft", "#found h3", "Aircraft")
    show_tag("jet", "jet")
    answer_prompt("Merge…", "Aircraft", "#found h3", "Aircraft")
    take_out = browser.find_element("css selector", "#found [title^='Take out aeroplane']")
    ActionChains(browser).double_click(take_out).perform()
    wait_until(lambda: sorted(get_texts(browser, "#found b")) == ["airplane", "jet", "plane"], 20)
    assert get_texts(browser, "#found h3") == ["Aircraft"]
    assert [line.action for line in review.read_lines()] == ["merge", "rename", "merge", "detach"]

    answer_prompt("Parent…", "vehicel", "#prompt", "Did you mean")
    ActionChains(browser).send_keys(Keys.DOWN, Keys.ENTER).perform()
    wait_for_text(browser, "#found .parent", "vehicle")
    click_button(browser, "Remove", "//*[@id='found']")
    wait_until(lambda: not get_texts(browser, "#found .parent"), 20)
    click_button(browser, "Drop", "//*[@id='found']")
    wait_for_text(browser, "#found", "left out of exports")
    click_button(browser, "Keep", "//*[@id='found']")
    wait_until(lambda: not get_texts(browser, "#found s"), 20)

    browser.execute_script("promptForTag('Tag', {allowNew: true}).then((t) => { window.tag = t; })")
    ActionChains(browser).send_keys("sfoa", Keys.ENTER).perform()
    wait_for_text(browser, "#prompt :focus", "Create the new tag “sfoa”")
    assert browser.execute_script("return window.tag") is None
    ActionChains(browser).send_keys(Keys.ENTER).perform()
    wait_until(lambda: browser.execute_script("return window.tag") == "sfoa", 20)
    assert not get_console_errors(browser)
