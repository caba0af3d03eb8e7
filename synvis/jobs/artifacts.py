"""What each job writes and reads."""

from collections.abc import Iterable
from typing import NamedTuple

from synvis.errors import require
from synvis.models.feature_sets import FEATURE_SETS
from synvis.store import storage
from synvis.store.runs import WORK_PATH, read_run


class ArtifactSpec(NamedTuple):
    job: str
    # Increment it with any change that alters the results for the same inputs and settings.
    # Finished outputs are then recomputed.
    algorithm_version: int
    entries: tuple[str, ...]  # the top-level files and directories, apart from run.json
    input_settings: tuple[str, ...] = ()  # the settings that name files or directories to read


# fmt: off
EXTRACT = ArtifactSpec(
    "extract", 2,
    ("images", *FEATURE_SETS, "activations", "fne_statistics", "errors", "duplicates", "quality"),
    ("weights", "fne_weights", "clip_model", "solution", "embeddings"),
)
DISTANCE = ArtifactSpec(
    "distance", 1,
    ("representatives", "distances", "neighbors", "merges", "clusters", "centre", "hypernyms"),
    ("features",),
)
COMPARE = ArtifactSpec(
    "compare", 1,
    (
        "correlations", "lexical_distances", "synsets", "unmatched", "clusters", "layouts",
        "agreement", "disagreements", "pair_sample", "shares_by_layer", "shares_by_synset",
        "discrimination", "cooccurrence", "sharing", "stability", "hypotheses",
    ),
    ("distances", "features", "taxonomy", "against"),
)
TRAIN = ArtifactSpec(
    "train", 1,
    ("model.json", "model.safetensors", "text", "history"),
    ("synsets", "features", "vectors", "corpus", "encoders", "decisions"),
)
INDUCE = ArtifactSpec(
    "induce", 4,
    (
        "synsets", "suggestions", "relations", "embeddings", "image_scores", "tag_statistics",
        "label_suggestions", "metrics", "changes", "model_synsets", "model_relations",
    ),
    ("model", "tags", "features", "gold", "existing", "encoder"),
)
EVALUATE = ArtifactSpec("evaluate", 1, ("overall", "by_class", "held_out"), ("trusted_labels",))
EXPERIMENTS = ArtifactSpec(
    "experiments", 1,
    ("runs", "comparison", "ablations", "sweeps", "scorer", "figures"),
    ("train", "test", "features", "vectors", "corpus", "clip", "encoders"),
)
# fmt: on
SPECS = {
    spec.job: spec for spec in (EXTRACT, DISTANCE, COMPARE, TRAIN, INDUCE, EVALUATE, EXPERIMENTS)
}


def require_inputs_outside(inputs: Iterable[str], directory: str, spec: ArtifactSpec) -> None:
    """Reject any of `inputs` under a path that the job `spec` writes in the output `directory`."""
    reserved_names = {
        storage.join(storage.resolve_links(storage.join(directory, name)), ""): name
        for name in (*spec.entries, WORK_PATH)
    }
    for location in inputs:
        resolved = storage.join(storage.resolve_links(location), "")
        for prefix, name in reserved_names.items():
            require(
                not resolved.startswith(prefix),
                f"the input {location} lies in {directory}/{name}, where `{spec.job}` writes its "
                "results. Choose another --output",
            )


def require_outside_results(target: str) -> None:
    """Reject an output `target` inside the tables or working files of any job."""
    for location in {target, storage.resolve_links(target)}:
        while (directory := storage.get_parent(location)) != location and not directory.endswith(
            ":/"
        ):
            name = storage.get_basename(location)
            jobs = [job for job, spec in SPECS.items() if name in (*spec.entries, WORK_PATH)]
            if jobs and (run := read_run(directory)):
                require(
                    run["job"] not in jobs,
                    f"the output {target} lies in {location}, where `{run['job']}` writes its "
                    "results. Choose another --output",
                )
            location = directory
