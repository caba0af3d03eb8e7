"""The gain from cleaning by synvis and by cleanlab, and the cost of `evaluate` at full size.

usage: evaluate.py [gain] [speed]

`gain` cleans CIFAR-10N's crowd labels, and scores `evaluate`'s probe on the true labels of 30% of
the images. Both cleaners see the same features and the crowd labels of all images.
Features are extracted first, unless FEATURES is a directory with cifar10n's.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from common import profile_command
from distance_data import generate_labels, write_features
from job_runner import extract_features, run_job
from noise import relabel_cifar, run_cleanlab, write_variant
from real_vocabularies import read_source_rows

from synvis.evaluation.metrics import compare_scores
from synvis.jobs.evaluate.dataset import CLEANED, RAW, build_dataset, select_images
from synvis.jobs.evaluate.probes import run_probes
from synvis.jobs.evaluate.summary import format_difference
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.corrected import CorrectedResults
from synvis.review.training_set import TrainingRows
from synvis.store import tables

TRUSTED_FRACTION = 0.3
SIZES = ((425_000, 8_500, "shuffled"), (425_000, 8_500, "posts"))


def compare_cleaners(column: str, features: Path, work_directory: Path) -> None:
    synsets = run_job("induce", work_directory / f"{column}-synsets", "--features", features)
    results = CorrectedResults(StoredResults(Outputs(str(synsets)), use_tag_extraction=True))
    uris = results.images.uris.to_pandas()
    source_rows = read_source_rows("cifar10n", uris).assign(uri=uris.to_numpy())
    trusted = source_rows.sort_index().sample(frac=TRUSTED_FRACTION, random_state=0)
    trusted_cells = list(zip(trusted.uri, trusted.truth, strict=True))
    dataset = build_dataset(results, TrainingRows(results), (trusted_cells, "/truth"))

    raw = dataset.labels_by_arm[RAW]
    labels_by_arm = {RAW: raw, "synvis": dataset.labels_by_arm[CLEANED]}
    for c in (1, 10, 100):
        flags = run_cleanlab(features, c)
        is_kept = uris.isin(flags.uri[~flags.noise]).to_numpy()
        labels_by_arm[f"cleanlab, C={c}"] = select_images(raw, is_kept)
    is_correct = (source_rows[column] == source_rows.truth).to_numpy()
    labels_by_arm["every wrong row dropped"] = select_images(raw, is_correct)
    probes = run_probes(dataset._replace(labels_by_arm=labels_by_arm), results.stored.extraction)

    def format_gain(baseline: str, arm: str) -> str:
        scores = (probes.scores_by_arm[name].overall[None] for name in (baseline, arm))
        comparison = compare_scores(*scores, np.ones(1, bool))
        return format_difference(pd.DataFrame(comparison._asdict()).iloc[0])

    print(f"cifar10n, {column}: scored on the truth of {len(probes.images):,} images")
    for arm, labels in labels_by_arm.items():
        line = f"  {arm:<24} {labels.nnz:>6,} rows, {probes.scores_by_arm[arm].overall[0]:.1%}"
        if arm != RAW:
            line += f", gain {format_gain(RAW, arm)}"
        if arm.startswith("cleanlab"):
            line += f"; synvis leads by {format_gain(arm, 'synvis')}"
        print(line, flush=True)


def benchmark_gain(work_directory: Path) -> None:
    features = extract_features("cifar10n", work_directory, "clip")
    for column in ("worst", "label"):
        directory = write_variant(features, work_directory / column, partial(relabel_cifar, column))
        compare_cleaners(column, directory, work_directory)


def write_synthetic_results(
    directory: Path, image_count: int, label_count: int, layout: str
) -> None:
    """Write generated features, and tables of `induce` that flag a random tenth of the rows."""
    labels = generate_labels(label_count)
    features = write_features(directory / "features", image_count, labels, "resnet", layout)
    rows = tables.read_table(str(features / "resnet"), ["uri", "label"])
    score = pa.array(np.random.default_rng(0).random(len(rows)))
    scores = {
        "uri": rows["uri"],
        "tag": rows["label"],
        "score": score,
        "noise": pc.less(score, 0.1),
    }
    tables.write_table(str(directory / "synsets/image_scores"), pa.table(scores))
    synsets = pa.table({"tag": labels, "synset": np.arange(label_count)})
    tables.write_table(str(directory / "synsets/synsets"), synsets)


def benchmark_speed(work_directory: Path) -> None:
    for image_count, label_count, layout in SIZES:
        with tempfile.TemporaryDirectory(dir=work_directory) as name:
            write_synthetic_results(directory := Path(name), image_count, label_count, layout)
            title = f"{image_count:,} images, {label_count:,} classes, {layout}"
            profile_command(title, "synvis", "evaluate", "--results", directory)
            run = json.loads((directory / "evaluation/run.json").read_text())
            print(f"  {run['seconds']}", *run["verdict"], sep="\n  ", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for part in sys.argv[1:] or ["gain", "speed"]:
            {"gain": benchmark_gain, "speed": benchmark_speed}[part](Path(temporary_directory))
