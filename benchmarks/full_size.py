"""Every job on data shaped like Instagram's, at MMAI's size and at a tenth of it.

usage: full_size.py [run] [rows] [growth] [order] [append] [--posts COUNT] [--compare]

run: 425,000 posts with about five of 85,000 hashtags each, through `synvis run`. All but
    12 GB of the machine's memory is reserved during the run.
rows: `extract` of 4 million such rows.
growth: the drivers of `train` and `induce`, for 8,500 tags with 5 and then 50 images each.
order: 42,500 rows sorted by label, shuffled, and with a long tail.
append: `run` of --posts posts, then `run --append` of 1% more, with 1% more tags. --compare adds
    a fresh run of both, and compares its tables with the appended ones. Not run by default.

Each command starts its own Ray, if it needs one. The tags are WordNet's nouns.
Images and features are generated, and the networks are stubs.
"""

import argparse
import io
import json
import shutil
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import profile_command, time_command
from distance_data import generate_labelled_rows, write_features
from PIL import Image
from synsets_scale import load_noun_synsets, write_synsets

from synvis.models.names import SMALL_ENCODER

ONE_EPOCH_FLAGS = "--epochs", 1, "--encoders", SMALL_ENCODER
AVAILABLE_MEMORY_BYTES = 12_000_000_000


def write_posts(directory: Path, image_count: int, tags: list[str]) -> int:
    """Write Parquet files of 16 px JPEGs, noisy per-tag templates. Returns the row count."""
    rng, (image, label) = (
        np.random.default_rng(0),
        generate_labelled_rows(image_count, len(tags), "posts"),
    )
    starts = np.cumsum([0, *np.bincount(image)])
    label, templates = label[np.argsort(image)], rng.integers(0, 160, (len(tags), 16, 16, 3), "B")
    directory.mkdir()
    for start in range(0, image_count, 20_000):
        offsets, jpegs = starts[start : start + 20_001], []
        for primary_label in label[offsets[:-1]]:
            pixels = templates[primary_label] + rng.integers(0, 96, (16, 16, 3), "B")
            Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
            jpegs.append(buffer.getvalue())
        labels = pa.ListArray.from_arrays(offsets, pa.array(tags).take(label))
        pq.write_table(pa.table({"image": jpegs, "label": labels}), directory / f"{start}.parquet")
    return len(image)


def profile_job(title: str, script: str, *arguments: object, output: Path) -> None:
    peaks = profile_command(title, script, *arguments, "--output", output)
    driver = max(peak for name, peak in peaks.items() if script in name)
    print(f"  driver {driver.resident / 1e9:.2f} GB, {driver.private / 1e9:.2f} GB of it private")
    for run in sorted(output.glob("**/run.json")):
        print("  ", run.parent.name, json.loads(run.read_text())["seconds"], flush=True)


def count_rows(table: Path, expression: str = "*") -> int:
    return duckdb.sql(f"select count({expression}) from '{table}/*.parquet'").fetchall()[0][0]


def benchmark_run(tags: list[str], work_directory: Path) -> None:
    reserved_memory = np.ones(
        max(psutil.virtual_memory().total - AVAILABLE_MEMORY_BYTES, 0), np.uint8
    )
    print(f"Holding {reserved_memory.nbytes / 1e9:.1f} GB of the machine's memory")
    for image_count in (42_500, 425_000):
        row_count = write_posts(
            posts := work_directory / f"posts{image_count}", image_count, tags[: image_count // 5]
        )
        flags, output_directory = (
            ["--input", posts, "--features", "resnet", "fne"],
            work_directory / "out",
        )
        title = f"run, {image_count:,} posts in {row_count:,} rows"
        profile_job(title, "benchmarks/stand_in.py", "wide", "run", *flags, output=output_directory)
        assert (
            count_rows(output_directory / "features/fne")
            == count_rows(output_directory / "synsets/image_scores")
            == row_count
        )
        assert (output_directory / "report.html").exists()
        shutil.rmtree(output_directory)


def write_two_days(directory: Path, post_count: int, tags: list[str]) -> None:
    """Write `post_count` posts to `day1/`, and 1% more to `day2/`, which has tags of its own."""
    added_count = post_count // 100
    total_count = post_count + added_count
    write_posts(directory / "all", total_count, tags[: total_count // 5])
    posts = pq.read_table(directory / "all").combine_chunks()
    shutil.rmtree(directory / "all")
    labels, post_indices = pc.list_flatten(posts["label"]), pc.list_parent_indices(posts["label"])
    codes = labels.combine_chunks().dictionary_encode().indices.to_numpy()
    rarest_codes = np.argsort(np.bincount(codes), kind="stable")[: added_count // 5]
    priorities = np.random.default_rng(0).random(total_count)
    priorities[post_indices.to_numpy()[np.isin(codes, rarest_codes)]] = 1
    days = np.split(np.argsort(priorities, kind="stable"), [post_count])
    for name, indices in zip(("day1", "day2"), map(np.sort, days), strict=True):
        (directory / name).mkdir()
        for start in range(0, len(indices), 20_000):
            part = posts.take(indices[start : start + 20_000])
            pq.write_table(part, directory / name / f"{start}.parquet")


def time_run(output_directory: Path, *flags: object) -> dict[str, float]:
    """Run `synvis run` with `flags`, and return the seconds of each stage, each job, and in all."""
    command = "wide", "run", *flags, "--features", "resnet", "fne", "--output", output_directory
    total_seconds, seconds = time_command("benchmarks/stand_in.py", *command), {}
    for path in sorted(output_directory.glob("*/run.json"), key=lambda path: path.stat().st_mtime):
        run = json.loads(path.read_text())
        seconds |= {f"  {run['job']}, {stage}": value for stage, value in run["seconds"].items()}
        seconds[run["job"]] = sum(run["seconds"].values())
        if run["job"] == "distance":
            print(f"{run['counts']['labels']:,} tags; pairs written: {run['pairs_written']}")
    return seconds | {"In all, with start-up and the report": total_seconds}


def compute_table_checksums(output_directory: Path) -> dict[str, object]:
    """Return each table's row count and sum of row hashes, which outlast the table's deletion."""
    directories = sorted({path.parent for path in output_directory.glob("*/[!_]*/*.parquet")})
    return {
        str(directory.relative_to(output_directory)): duckdb.sql(
            f"select count(*), sum(hash(*columns(*))) from '{directory}/*.parquet'"
        ).fetchall()
        for directory in directories
    }


def benchmark_append(
    tags: list[str], work_directory: Path, post_count: int, should_compare: bool
) -> None:
    write_two_days(work_directory, post_count, tags)
    day1, day2, output_directory = (work_directory / name for name in ("day1", "day2", "out"))
    first = time_run(output_directory, "--input", day1)
    second = time_run(output_directory, "--append", "--input", day2)
    print(f"{f'{post_count:,} posts, in seconds':40}{'first':>9}{'append':>9}{'ratio':>8}")
    for name, seconds in second.items():
        ratio = f"{seconds / first[name]:8.2f}" if first.get(name) else ""
        print(f"{name:40}{first.get(name, 0):9.1f}{seconds:9.1f}{ratio}", flush=True)
    if should_compare:
        appended = compute_table_checksums(output_directory)
        shutil.rmtree(output_directory)
        time_run(output_directory, "--input", day1, day2)
        fresh = compute_table_checksums(output_directory)
        equal_names = [name for name in fresh if fresh[name] == appended.get(name)]
        print("Equal to a fresh run's:", *equal_names)
        print("Different:", *sorted({*appended, *fresh} - {*equal_names}) or ["none"])
    shutil.rmtree(output_directory)


def benchmark_extract(tags: list[str], work_directory: Path) -> None:
    for image_count in (85_000, 850_000):
        row_count = write_posts(
            posts := work_directory / f"posts{image_count}", image_count, tags[: image_count // 10]
        )
        flags, output_directory = (
            ["--input", posts, "--features", "resnet", "--no-duplicates"],
            work_directory / "out",
        )
        profile_job(
            f"extract, {row_count:,} rows",
            "benchmarks/stand_in.py",
            "narrow",
            "extract",
            *flags,
            output=output_directory,
        )
        assert (
            count_rows(output_directory / "resnet") == row_count
            and count_rows(output_directory / "resnet", "distinct uri") == image_count
        )
        shutil.rmtree(output_directory)


def benchmark_tag_jobs(
    pairs: list[list[str]], image_count: int, layout: str, jobs: str, work_directory: Path
) -> None:
    tags = [tag for pair in pairs for tag in pair]
    features = write_features(
        work_directory / "features", image_count, tags, "resnet", layout, synonyms=2
    )
    flags = {
        "train": [
            "--features",
            features,
            "--synsets",
            write_synsets(work_directory / "known", pairs),
            *ONE_EPOCH_FLAGS,
        ],
        "induce": ["--features", features],
        "report": [work_directory / "out/induce"],
    }
    for job in jobs.split():
        title = f"{job}, {len(tags):,} tags, {image_count:,} images, {layout}"
        output = work_directory / "out" / job.replace("report", "report.html")
        profile_job(title, f"jobs/{job}.py", *flags[job], output=output)
    for directory in (features, work_directory / "out"):
        shutil.rmtree(directory)


if __name__ == "__main__":
    default_parts = ["run", "rows", "growth", "order"]
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", choices=[*default_parts, "append"])
    parser.add_argument("--posts", type=int, default=42_500)
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    synsets, parts = load_noun_synsets(), arguments.parts or default_parts
    nouns = [tag for synset in synsets for tag in synset if tag.replace("_", "").isalpha()]
    synonym_pairs = [synset for synset in synsets if len(synset) == 2]
    cases = {
        "growth": [
            (synonym_pairs[:4250], n, "shuffled", "train induce") for n in (42_500, 425_000)
        ],
        "order": [
            (synonym_pairs[:425], 42_500, s, "train induce report")
            for s in ("sorted", "shuffled", "zipf")
        ],
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        for part in parts:
            if part in cases:
                for case in cases[part]:
                    benchmark_tag_jobs(*case, Path(temporary_directory))
            elif part == "append":
                benchmark_append(
                    nouns, Path(temporary_directory), arguments.posts, arguments.compare
                )
            else:
                {"run": benchmark_run, "rows": benchmark_extract}[part](
                    nouns, Path(temporary_directory)
                )
