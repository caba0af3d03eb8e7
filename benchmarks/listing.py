"""Time and peak memory of `extract --dry-run` on each main input format, in a fresh process."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import ROOT
from listing_inputs import FORMATS, Dataset


def prepare_dataset(name: str, dataset: Dataset) -> None:
    """Generate `dataset` in the format `name`, unless an earlier run completed it."""
    marker = dataset.directory.with_name(f"{name}.complete")
    if not marker.exists():
        shutil.rmtree(dataset.directory, ignore_errors=True)
        dataset.directory.mkdir(parents=True)
        FORMATS[name][0](dataset)
        marker.touch()


def measure_listing(name: str, dataset: Dataset) -> None:
    """Print the wall time, CPU time and peak RSS of listing `dataset`, and check its counts."""
    _, path, options = FORMATS[name]
    command = [sys.executable, "-m", "synvis", "extract", "--dry-run", *options]
    command += ["--input", str(dataset.directory / path), "--output", f"{dataset.directory}-out"]
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, cwd=ROOT
    ) as process:
        output = "".join(process.stdout or ())
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status or f" labels, {dataset.row_count:,} rows\n" not in output:
        sys.exit(f"{name}: expected {dataset.row_count:,} labelled rows, but got\n{output}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{name:18} {seconds:5.1f} s wall {usage.ru_utime + usage.ru_stime:5.1f} s CPU "
        f"{peak_bytes / 1e9:5.2f} GB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", choices=list(FORMATS), help="default: all")
    parser.add_argument("--rows", type=int, default=425_000)
    parser.add_argument("--labels-per-image", type=int, default=1, help="1 is the slowest case")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the inputs here")
    parser.add_argument("--generate-only", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = (arguments.keep or Path(temporary_directory)).resolve()
        root /= f"{arguments.rows}-rows-{arguments.labels_per_image}-per-image"
        for name in arguments.formats or FORMATS:
            dataset = Dataset(root / name, arguments.rows, arguments.labels_per_image)
            prepare_dataset(name, dataset)
            if not arguments.generate_only:
                measure_listing(name, dataset)


if __name__ == "__main__":
    main()
