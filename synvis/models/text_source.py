"""The source of a model's text embeddings, and distributed encoding of tags with it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from synvis.kernels.cache import compute_code_digest
from synvis.models import sentence_encoder
from synvis.models.weights.identity import resolve_model
from synvis.runtime import cluster
from synvis.store import node_cache, storage, tables
from synvis.store.runs import compute_digest
from synvis.store.vector_cache import get_or_compute_vectors
from synvis.tag_files import word_vectors

_TAGS_PER_TASK = 10_000
_MAX_TAGS_WITHOUT_RAY = 25_000
_VECTORS_DIRECTORY = "vectors"
_CACHE_FILENAME = "tag-vectors.npz"
_COMMON_WORDS = (
    "able,anchor,army,bakery,blue sky,brave,cable,carry,chapter,city hall,clinic,copper,court,"
    "dentist,early,engine,file name,fox,garlic,goal,honest,ice age,jury,ladder,leaf,loan,march,"
    "melody,nephew,north sea,opera,pencil,quickly,radio,river bank,salt,seven,shoe,signal,sleep,"
    "tax law,tennis,theory,thread,valley,wheel,wool,zinc"
)


def _fetch_location(location: str) -> str:
    """Download `location` if it is a URI. Returns a local path, or a hub name unchanged."""
    return str(node_cache.fetch_local_copy(location)) if "://" in location else location


@dataclass(frozen=True)
class TextSource:
    """Sentence encoders (hub names or directories), or one directory of word vectors."""

    locations: tuple[str, ...]
    is_word_vectors: bool = False
    # The commit of each hub model in `locations`, resolved once so that all workers load the same.
    revisions: dict[str, str | None] = field(default_factory=dict, hash=False)
    cache_directory: str | None = None  # where `encode_tags` keeps its results for later runs

    @classmethod
    def from_encoders(cls, names: Sequence[str]) -> TextSource:
        sources = [resolve_model(name) for name in names]
        revisions = {source.location: source.revision for source in sources}
        return cls(tuple(source.location for source in sources), revisions=revisions)

    @classmethod
    def from_settings(
        cls,
        encoders: Sequence[str],
        vectors: str | None,
        corpus: str | None,
        seed: int,
        scratch_directory: str,
    ) -> TextSource:
        """Use `vectors` or `corpus` if given, stored under `scratch_directory`, else `encoders`."""
        if vectors is None and corpus is None:
            return cls.from_encoders(encoders)
        if corpus is None:
            path = node_cache.fetch_local_copy(storage.locate_input(str(vectors)))
            levels = {"words": word_vectors.read_vector_file(path)}
        else:
            levels = word_vectors.train_on_corpus(corpus, seed)
        with storage.stage_directory(
            target := storage.join(scratch_directory, _VECTORS_DIRECTORY)
        ) as directory:
            for level, values in levels.items():
                values.save(directory, level)
        return cls((target,), True)

    @classmethod
    def from_directory(cls, directory: str, names: Sequence[str]) -> TextSource:
        return cls(
            tuple(storage.join(directory, name) for name in names),
            list(names) == [_VECTORS_DIRECTORY],
        )

    def save_files(self, directory: str) -> list[str]:
        """Copy the encoders or vectors to `directory`. Returns the names for `from_directory`."""
        if self.is_word_vectors:
            storage.upload_directory(
                Path(_fetch_location(self.locations[0])),
                storage.join(directory, _VECTORS_DIRECTORY),
            )
            return [_VECTORS_DIRECTORY]
        names = [f"encoder{index}" for index in range(len(self.locations))]
        for name, location in zip(names, self.locations, strict=True):
            copy = sentence_encoder.export_encoder(
                _fetch_location(location), self.revisions.get(location)
            )
            storage.upload_directory(copy, storage.join(directory, name))
        return names

    def _encode_shard(self, tags: Sequence[str], words: Sequence[Sequence[str]]) -> np.ndarray:
        if self.is_word_vectors:
            return word_vectors.encode_tags(Path(_fetch_location(self.locations[0])), tags, words)
        encoded = [
            sentence_encoder.encode_tags(
                _fetch_location(location), words, self.revisions.get(location)
            )
            for location in self.locations
        ]
        return np.concatenate(encoded, axis=2).astype(np.float16)

    def _compute_encoder_digest(self) -> str:
        """Digest the models' content, and the code and libraries that run them."""
        sources = [resolve_model(name, self.revisions.get(name)) for name in self.locations]
        keys = [
            source.digest if self.is_word_vectors else sentence_encoder.compute_output_key(source)
            for source in sources
        ]
        return compute_digest(keys, compute_code_digest(Path(__file__), "numpy", "torch"))

    def encode_tags(
        self, tags: Sequence[str], words: Sequence[Sequence[str]], device: str = "auto"
    ) -> np.ndarray:
        """Return t^mge (VENUE, equation 9) of `tags`: [tags, 2 * dim], tag level then word
        level."""
        if self.cache_directory is None:
            return self._encode_distributed(tags, words, device)
        # A tag's words depend on the other tags, so they are part of its key.
        return get_or_compute_vectors(
            storage.join(self.cache_directory, _CACHE_FILENAME),
            self._compute_encoder_digest(),
            list(map(compute_digest, tags, words)),
            lambda indices: self._encode_distributed(
                [tags[index] for index in indices], [words[index] for index in indices], device
            ),
        )

    def _encode_distributed(
        self, tags: Sequence[str], words: Sequence[Sequence[str]], device: str
    ) -> np.ndarray:
        # A worker takes as long to load an encoder as to encode thousands of tags.
        is_large = len(tags) > _MAX_TAGS_WITHOUT_RAY
        gpu = (
            (is_large or device == "gpu")
            and not self.is_word_vectors
            and cluster.resolve_gpu_count(device) > 0
        )
        shard_size = _TAGS_PER_TASK * (10 if gpu else 1) if is_large else len(tags)
        shards = [
            (tags[start : start + shard_size], words[start : start + shard_size])
            for start in range(0, len(tags), shard_size)
        ]
        shard_vectors = cluster.run_tasks(
            "Encoding", lambda shard: self._encode_shard(*shard), shards, gpu=gpu
        )
        return tables.scatter_rows(shard_vectors, np.arange(len(tags))).reshape(len(tags), -1)

    def compute_mean_embedding(self) -> np.ndarray:
        """Return the mean tag-level embedding of a fixed list of common words."""
        texts = _COMMON_WORDS.split(",")
        return self._encode_shard(texts, [text.split() for text in texts])[:, 0].mean(0, np.float32)
