"""Latency of `synvis review`, by HTTP and in Chromium, with 85,000 tags and 425,000 images.

usage: review.py [DIRECTORY]

100,000 rows are flagged and undecided, and decisions.csv starts with 200,000 other lines. The
tables are random, and the images are links to real photos. DIRECTORY, if given, keeps them.
"""

import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from common import get_data_path, time_command

from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.results.tagged_images import TagStatus
from synvis.store import tables
from tests.support.browser import open_page, start_chromium
from tests.support.review_server import request_json

TAG_COUNT, IMAGE_COUNT, DUPLICATE_COUNT = 85_000, 425_000, 20_000
FLAG_COUNT, DECISION_COUNT, MERGE_COUNT, CONFIRMED_DUPLICATE_COUNT = 100_000, 200_000, 1000, 4000
ANSWER_COUNT, BATCH_SIZE = 15, 200
QUEUES = {"merges": "y", "doubts": "n", "noise": "n", "unconfirmed": "y"}
# Presses a key, and reports when the next question shows, and when its images have loaded too.
ANSWER_SCRIPT = """
const [key, done] = arguments, sleep = () => new Promise((resolve) => setTimeout(resolve, 3));
const getQuestion = () => document.querySelector(".question"), before = getQuestion();
const started = performance.now();
document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
while (getQuestion() === before) await sleep();
const shown = performance.now() - started;
await Promise.all([...document.querySelectorAll(".subject img")].map((image) => image.decode()));
done([shown, performance.now() - started]);
"""
# Saves a batch as a grid does, and reports when the next question shows.
BATCH_SCRIPT = """
const [decisions, done] = arguments, started = performance.now();
await saveDecisions(decisions);
done(performance.now() - started);
"""


def write_results(output_directory: Path) -> None:
    rng, photos = np.random.default_rng(0), sorted(get_data_path("photos").iterdir())
    (output_directory / "_images").mkdir(parents=True)
    for index in range(-(-IMAGE_COUNT // len(photos))):
        (output_directory / f"_images/{index}").symlink_to(photos[0].parent)
    uris = [
        f"{output_directory}/_images/{n // len(photos)}/{photos[n % len(photos)].name}"
        for n in range(IMAGE_COUNT)
    ]
    uris, tags = pa.array(uris), pa.array(f"tag {n}" for n in range(TAG_COUNT))

    def write_table(table: str, **columns: object) -> None:
        tables.write_table(str(output_directory / table), pa.table(columns))

    tag, pairs = tags.take(rng.integers(0, TAG_COUNT, IMAGE_COUNT)), np.arange(TAG_COUNT) // 2
    write_table("features/resnet", uri=uris, label=tag, embedding=[[1.0]] * IMAGE_COUNT)
    write_table(
        "features/images", uri=uris, split=rng.choice(["train", "test"], IMAGE_COUNT), path=uris
    )
    duplicate_indices = np.arange(2 * DUPLICATE_COUNT)
    groups = {
        "group": duplicate_indices // 2,
        "kept": duplicate_indices % 2 == 0,
        "exact": duplicate_indices < DUPLICATE_COUNT,
    }
    write_table("features/duplicates", uri=uris.take(duplicate_indices), **groups)
    names = {"name": tags.take(2 * pairs), "nearest": tags.take(np.arange(TAG_COUNT) ^ 1)}
    write_table(
        "synsets/synsets", tag=tags, synset=pairs, confidence=rng.random(TAG_COUNT), **names
    )
    a, b = rng.integers(0, TAG_COUNT, (2, 5 * TAG_COUNT // 2))
    pair_columns = {"tag": tags.take(np.append(a, b)), "other": tags.take(np.append(b, a))}
    probability = np.tile(rng.random(len(a)), 2)
    write_table(
        "synsets/suggestions",
        **pair_columns,
        probability=probability,
        reason=["plural"] * 5 * TAG_COUNT,
    )
    score = rng.random(IMAGE_COUNT)
    noise = {
        "noise": score < np.sort(score)[FLAG_COUNT],
        "suggested_tag": tags.take(rng.integers(0, TAG_COUNT, IMAGE_COUNT)),
    }
    write_table("synsets/image_scores", uri=uris, tag=tag, score=score, **noise)


def write_decisions(output_directory: Path) -> list[list[str]]:
    """Write DECISION_COUNT lines about no flagged row. Return a `drop` line for each flag."""
    stored = StoredResults(Outputs(str(output_directory)))
    images, uris = stored.images, stored.images.uris.to_pylist()
    rows = [[images.tags[t], "", uris[n]] for t, n in zip(images.tag, images.image, strict=True)]
    lines = [["merge", f"tag {4 * n}", f"tag {4 * n + 2}", ""] for n in range(MERGE_COUNT)]
    copies = stored.duplicates.image[1::2][:CONFIRMED_DUPLICATE_COUNT]
    lines += [["duplicate", "", "", uris[image]] for image in copies]
    is_flagged = images.status == TagStatus.NOISE
    unflagged_rows = np.random.default_rng(0).permutation(np.flatnonzero(~is_flagged))
    for index, row in enumerate(unflagged_rows[: DECISION_COUNT - len(lines)].tolist()):
        action, (tag, _, uri) = ("keep", "drop", "retag")[index % 3], rows[row]
        lines.append([action, tag, f"tag {index % TAG_COUNT}" * (action == "retag"), uri])
    text = "".join(",".join(line) + "\r\n" for line in [["action", "tag", "other", "uri"], *lines])
    (output_directory / "synsets/decisions.csv").write_bytes(text.encode("utf-8-sig"))
    return [["drop", *rows[row]] for row in np.flatnonzero(is_flagged).tolist()]


def time_request(address: str, route: str, body: dict[str, Any]) -> tuple[float, Any]:
    """Return the milliseconds for a POST and the next noise question, and the POST's response."""
    start_time = time.perf_counter()
    status, response = request_json(address, route, body)
    if status != 200:
        sys.exit(f"{route} failed: {response}")
    for image, _, _, _, tag, _ in request_json(address, "items?kind=noise&start=0&count=1")[1][
        "items"
    ]:
        request_json(address, f"image?image={image}")
        request_json(address, f"gallery?most=12&name={tag.replace(' ', '+')}")
    return 1000 * (time.perf_counter() - start_time), response


def format_times(milliseconds: list[float]) -> str:
    return f"median {statistics.median(milliseconds):.0f} ms, worst {max(milliseconds):.0f} ms"


def measure_http(address: str, flag_lines: list[list[str]]) -> None:
    for size, repeat_count in ((1, ANSWER_COUNT), (BATCH_SIZE, ANSWER_COUNT), (FLAG_COUNT, 1)):
        saves = [
            time_request(address, "decide", {"decisions": flag_lines[n * size : (n + 1) * size]})
            for n in range(repeat_count)
        ]
        undos = [time_request(address, "undo", {"batch": r["batch"]}) for _, r in saves[::-1]]
        save_times, undo_times = (format_times([ms for ms, _ in runs]) for runs in (saves, undos))
        print(f"HTTP, batches of {size:,}: save {save_times}; undo {undo_times}", flush=True)


def measure_browser(address: str, flag_lines: list[list[str]]) -> None:
    with start_chromium() as browser:

        def time_key_presses(key: str) -> tuple[str, ...]:
            times = [browser.execute_async_script(ANSWER_SCRIPT, key) for _ in range(ANSWER_COUNT)]
            return tuple(format_times(list(column)) for column in zip(*times, strict=True))

        for queue, key in QUEUES.items():
            start_time = time.perf_counter()
            open_page(browser, f"{address}#queue={queue}&at=review")
            print(f"Chromium, {queue}: page in {time.perf_counter() - start_time:.1f} s")
            question_times, image_times = time_key_presses(key)
            print(
                f"  from a key to the next question {question_times}; to its images {image_times}"
            )
            print(f"  undo {time_key_presses('u')[0]}", flush=True)
            if queue == "noise":
                batches = itertools.batched(
                    flag_lines[: ANSWER_COUNT * BATCH_SIZE], BATCH_SIZE, strict=True
                )
                times = [browser.execute_async_script(BATCH_SCRIPT, batch) for batch in batches]
                print(f"  a batch of {BATCH_SIZE} {format_times(times)}", flush=True)


def main(output_directory: Path) -> None:
    if not (output_directory / "synsets").exists():
        write_results(output_directory)
    flag_lines = write_decisions(output_directory)
    with tempfile.TemporaryDirectory() as export_directory:
        arguments = "--results", output_directory, "--output", f"{export_directory}/clean.parquet"
        print(
            f"`export manifest` in {time_command('synvis', 'export', 'manifest', *arguments):.1f} s"
        )
    command = [
        sys.executable,
        "-m",
        "synvis",
        "review",
        "--results",
        output_directory,
        "--no-browser",
    ]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(filter(None, (re.search(r"http\S+", line) for line in server.stdout)))[0]
            print(f"Serving after {time.perf_counter() - start_time:.1f} s", flush=True)
            measure_http(address, flag_lines)
            measure_browser(address, flag_lines)
            print(f"The server holds {psutil.Process(server.pid).memory_info().rss / 1e9:.2f} GB")
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(*sys.argv[1:2] or [temporary_directory]).resolve())
