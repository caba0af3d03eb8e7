"""Embeds synset names with an image-text model's text encoder."""

import contextlib
import itertools

import numpy as np

from synvis.errors import SynvisError
from synvis.lexical.names import extract_lemma
from synvis.models.clip_text import PROMPT_TEMPLATE, embed_texts, resolve_clip_network
from synvis.models.weights.identity import compute_model_digest
from synvis.results.labels import read_imagenet_words
from synvis.runtime import cluster
from synvis.store import storage
from synvis.store.runs import compute_digest
from synvis.store.vector_cache import get_or_compute_vectors
from synvis.text.words import split_tags

_TEXTS_PER_TASK = 64


def embed_names(names: list[str], model: dict[str, str], cache_directory: str) -> np.ndarray:
    """Return the [names, dim] embeddings of `names` under `model`. They are cached in
    `cache_directory`, since a name costs a quarter of an image and reruns are frequent."""
    words = read_imagenet_words(names)
    tokenised = split_tags([words.get(name) or extract_lemma(name) for name in names])
    texts = [PROMPT_TEMPLATE.format(" ".join(tokens)) for tokens in tokenised]
    location = storage.join(cache_directory, f"prompts-{compute_digest(model)}.npz")
    # Where the model is unavailable it cannot have a newer version, and the cache may suffice.
    model_digest = None
    with contextlib.suppress(SynvisError):
        model_digest = compute_model_digest(model["model"])

    def compute_vectors(indices: list[int]) -> np.ndarray:
        shards = list(itertools.batched((texts[index] for index in indices), _TEXTS_PER_TASK))
        parts = cluster.run_tasks("Reading names", embed_texts, shards, resolve_clip_network(model))
        return np.concatenate(list(parts), dtype=np.float16)

    keys = list(map(compute_digest, texts))
    return get_or_compute_vectors(location, model_digest, keys, compute_vectors).astype(np.float32)
