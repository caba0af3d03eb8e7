"""`--dry-run`: the checks and estimates that need no network and no writes."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors

from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows
from synvis.datasets.listing import Corpus
from synvis.errors import ImageError, SynvisError, TooManyFailuresError, require
from synvis.images.decoding import decode_image
from synvis.jobs.extract import overview, publish
from synvis.jobs.extract.bit_depth import remove_scale_suffixes
from synvis.jobs.extract.content_matching import apply_key_aliases
from synvis.jobs.extract.inputs import locate_model, locate_optional_input
from synvis.jobs.extract.journal import Journal
from synvis.jobs.extract.settings import ExtractSettings
from synvis.jobs.lifecycle import Output
from synvis.store import storage, tables

_SAMPLE_SIZE, _SAMPLE_SIDE = 64, 64


def _select_readable_rows(corpus: Corpus) -> pa.Table:
    return tables.filter_rows(corpus.listing, corpus.listing["error"].is_null())


def _find_decoding_error(data: bytes | ImageError) -> str | None:
    try:
        if isinstance(data, ImageError):
            raise data
        decode_image(data, _SAMPLE_SIDE)
    except ImageError as error:
        return str(error).partition(":")[0]
    return None


def check_image_sample(corpus: Corpus, max_failed: float) -> None:
    """Decode evenly spaced images, and raise if the run would exceed `max_failed` at that rate."""
    readable_rows = _select_readable_rows(corpus).select(rows.LOCATOR_COLUMNS)
    indices = np.linspace(0, len(readable_rows) - 1, min(_SAMPLE_SIZE, len(readable_rows)))
    sample = rows.from_table(readable_rows.take(indices.round().astype(int)))
    causes = Counter(filter(None, map(_find_decoding_error, fetch_rows(sample))))
    if not causes:
        return
    message = f"{causes.total()} of {len(sample)} sampled images cannot be decoded: " + ", ".join(
        f"{count} {cause}" for cause, count in causes.most_common()
    )
    decodable_count = len(readable_rows) * (1 - causes.total() / len(sample))
    if 1 - decodable_count / len(corpus.listing) > max_failed:
        raise TooManyFailuresError(f"{message}. That rate is above --max-failed {max_failed}")
    print(message)


def require_weights_files(settings: ExtractSettings) -> None:
    """Raise unless each weights file exists and, on a disk, has a safetensors header."""
    for location in filter(
        None, map(locate_optional_input, (settings.weights, settings.fne_weights))
    ):
        require(storage.find_file(location), f"the weights file {location} does not exist")
        if not storage.is_remote(location):
            try:
                safetensors.safe_open(location, "numpy")
            except safetensors.SafetensorError as error:
                raise SynvisError(f"{location} is not a safetensors file: {error}") from error


def predict_identities(settings: ExtractSettings, output: Output) -> dict[str, Any]:
    """Return each network's entry for the recipe, assuming that its name fixes its weights."""
    manifest, identities = output.read_manifest(), {}
    for entry in settings.get_feature_sets():
        model = recorded_model = entry.model
        if entry.model_setting:
            model = locate_model(getattr(settings, entry.model_setting))
            recorded_model = manifest.run.get("settings", {}).get(entry.model_setting, model)
        is_same_model = model == locate_model(manifest.locate_input(recorded_model))
        recorded = manifest.get_recipe().get(entry.name)
        identities[entry.name] = recorded if recorded and is_same_model else {"model": model}
    return identities


def estimate_cost(corpus: Corpus, output: Output, settings: ExtractSettings) -> str:
    """Return a sentence with the images to compute, and the time and disk space that they need."""
    readable_rows = _select_readable_rows(corpus)
    keys = publish.select_unique_images(readable_rows.select(["key"]))["key"]
    pending_count = len(keys)
    if set(settings.features) <= output.read_manifest().get_recipe().keys():
        stored_keys = Journal(output.work_directory, "").read_keys()  # for any weights
        aliased_keys = apply_key_aliases(keys, output.work_directory)
        pending_count = pc.index_in(aliased_keys, remove_scale_suffixes(stored_keys)).null_count
    return overview.format_estimate(settings, len(readable_rows), len(keys), pending_count)
