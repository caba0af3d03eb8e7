"""An Airflow 3 DAG that adds each day's posts to a synvis output, then exports the training set."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

from airflow.sdk import dag, task

PROJECT_DIRECTORY = Path(os.environ.get("SYNVIS_PROJECT", "/data/posts"))
MAX_MERGED_FRACTION = 0.05


@dag(schedule="@daily", start_date=datetime(2027, 1, 1, tzinfo=UTC), max_active_runs=1)
def update_training_set():
    # A non-zero exit status fails the task. A retry resumes, and never adds a day twice.
    @task.bash(cwd=str(PROJECT_DIRECTORY), retries=2)
    def append_posts() -> str:
        return "synvis run --append --input incoming/{{ ds }}.csv --output out --max-failed 0.05"

    @task
    def check_changes() -> None:
        """Hold back the export if many tags moved to another synset, so that someone reviews it."""
        run = json.loads((PROJECT_DIRECTORY / "out/synsets/run.json").read_text())
        if (count := run["changes"]["merged"]) > MAX_MERGED_FRACTION * run["counts"]["tags"]:
            raise ValueError(f"{count} tags were merged; see out/synsets/changes")

    @task.bash(cwd=str(PROJECT_DIRECTORY))
    def export_training_set() -> str:
        return "synvis export manifest --results out --output exports/{{ ds }}.parquet --overwrite"

    append_posts() >> check_changes() >> export_training_set()


update_training_set()
