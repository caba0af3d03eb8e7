"""Tag-level and word-level vectors from a sentence-transformers model."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from synvis.clustering.metric import normalize_rows
from synvis.kernels.cache import compute_code_digest
from synvis.models.engines import sentence_torch
from synvis.models.engines.loader import Backend, ModelSpec, compute_cache_key, load_engine
from synvis.models.engines.sentence_torch import TorchSentenceEngine
from synvis.models.weights.identity import ModelSource, resolve_model
from synvis.runtime.devices import get_torch_device
from synvis.store.node_cache import get_or_create_directory
from synvis.store.runs import compute_digest
from synvis.text.unknown import detect_unsupported_scripts, hash_to_vector
from synvis.venue.modules import pool_log_sum_exp

_TOKENS_PER_BATCH = {"cpu": 512, "cuda": 16_384}
_KERNEL_BACKEND = Backend(
    "transformer_export:export_sentence_encoder",
    "transformer_engine:SentenceEngine",
    prefers_x86=True,
)
_PROBE_TEXTS = ["cat", "Café au lait, 2nd try", "a much longer tag than any that people write " * 3]


def _compute_cache_key(source: ModelSource) -> str:
    """Digest `source` by content, so that all trained models' copies share one export."""
    libraries = "torch", "transformers", "sentence-transformers"
    stamp = compute_code_digest(Path(sentence_torch.__file__), *libraries)
    return compute_digest(source.digest, sentence_torch.is_e5(source), stamp)


def _describe_model(source: ModelSource) -> ModelSpec:
    return ModelSpec(
        name=source.location,
        cache_key=_compute_cache_key(source),
        backends=[_KERNEL_BACKEND],
        load_module=lambda: TorchSentenceEngine(source, "cpu"),
        load_torch_engine=functools.partial(TorchSentenceEngine, source),
        embed_probe=lambda engine: normalize_rows(np.asarray(engine(_PROBE_TEXTS)[0])),
        tolerance=0.014,  # a cosine similarity of 0.9999
    )


@functools.lru_cache(4)
def load_sentence_engine(source: ModelSource, device: str) -> Any:
    return load_engine(_describe_model(source), device)


def compute_output_key(source: ModelSource) -> str:
    """Digest the content of `source`, and the code and libraries of the engines that run it."""
    return compute_cache_key(_describe_model(source), _KERNEL_BACKEND)


def export_encoder(name: str, revision: str | None = None) -> Path:
    """Return a self-contained copy of the encoder `name`, cached because imports take seconds."""
    source = resolve_model(name, revision)
    key = _compute_cache_key(source)
    return get_or_create_directory(
        f"encoder-{key}", functools.partial(sentence_torch.save_encoder, source)
    )


def batch_by_length(lengths: np.ndarray, tokens_per_batch: int) -> list[np.ndarray]:
    """Batch indices with equal `lengths` to avoid padding, about `tokens_per_batch` each."""
    batches = []
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        batches += np.array_split(indices, -(-len(indices) * length // tokens_per_batch))
    return [batch for batch in batches if len(batch)]


def _pool_outputs(outputs: Sequence[Any]) -> np.ndarray:
    sentence, tokens, mask = map(torch.as_tensor, outputs)
    pooled = pool_log_sum_exp(tokens, mask)
    # Log-sum-exp adds log(token count) / r to every value, which only encodes the tag's length.
    pooled -= pooled.mean(1, keepdim=True)
    # A final projection may have changed the sentence embedding's dimension.
    pooled = torch.nn.functional.pad(pooled, (0, sentence.shape[1] - pooled.shape[1]))
    return normalize_rows(torch.stack([sentence, pooled], 1).float().cpu().numpy())


def encode_tags(
    name: str, words: Sequence[Sequence[str]], revision: str | None = None
) -> np.ndarray:
    """Encode each tag's `words` with the encoder `name`.

    Returns [tags, 2, dim]: the sentence embedding, and the log-sum-exp of the token embeddings.
    """
    engine = load_sentence_engine(resolve_model(name, revision), device := get_torch_device())
    texts, tokenizer = [" ".join(tag) for tag in words], engine.tokenizer
    encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
    tokens = [encoding.tokens[: sum(encoding.attention_mask)] for encoding in encodings]
    batches = batch_by_length(np.array(list(map(len, tokens))) + 2, _TOKENS_PER_BATCH[device])
    out: np.ndarray = np.empty(0)
    with ThreadPoolExecutor(engine.threads) as pool:
        results = pool.map(lambda batch: _pool_outputs(engine([texts[n] for n in batch])), batches)
        for batch, embeddings in zip(batches, results, strict=True):
            out = out if len(out) else np.empty((len(texts), *embeddings.shape[1:]), np.float32)
            out[batch] = embeddings
    has_unknown_script = detect_unsupported_scripts(
        texts, lambda: tokenizer.decode_batch([[n] for n in tokenizer.get_vocab().values()])
    )
    for index, tag_tokens in enumerate(tokens):
        if has_unknown_script[index]:
            out[index] = hash_to_vector(texts[index], out.shape[2])
        elif engine.unknown in tag_tokens:
            weight = 3 * tag_tokens.count(engine.unknown) / len(tag_tokens)
            out[index] = normalize_rows(
                out[index] + weight * hash_to_vector(texts[index], out.shape[2])
            )
    return out
