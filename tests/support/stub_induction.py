"""Runs `induce`, with its real finalisation and publication, on a given grouping."""

import itertools
import sys
import types
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from synvis.jobs.induce import pipeline
from synvis.jobs.induce.settings import InduceSettings
from synvis.synsets import members
from synvis.synsets.hierarchy import ScoredParents


def _build_result(synsets, suggestions, parents):
    tags = sorted(tag for synset in synsets for tag in synset)
    index_by_tag = {tag: index for index, tag in enumerate(tags)}
    synset_by_tag = {tag: number for number, synset in enumerate(synsets) for tag in synset}
    synset_ids = np.array([synset_by_tag[tag] for tag in tags])

    def encode_pairs(pairs):
        return np.array([[index_by_tag[t] for t in pair] for pair in pairs], int).reshape(-1, 2).T

    a, b = encode_pairs([*(p for s in synsets for p in itertools.combinations(s, 2)), *suggestions])
    probabilities = np.where(synset_ids[a] == synset_ids[b], 0.7 + (a * 7 + b) % 13 / 50, 0.4)
    pairs = members.ScoredPairs(a, b, probabilities, np.full(len(a), "similar meaning", object))
    names = {synset[0] for synset in synsets}
    columns = members.describe_members(tags, [tag in names for tag in tags], synset_ids, pairs)
    child, parent = encode_pairs(parents)
    return types.SimpleNamespace(
        synsets=pa.table({"tag": tags, "synset": synset_ids, **columns}),
        suggestions=members.suggest_synonyms(tags, synset_ids, pairs),
        tags=tags,
        vectors=np.ones((len(tags), 2), np.float32),
        parents=ScoredParents(child, parent, np.full(len(child), 0.95), np.zeros(len(child), bool)),
    )


def run_stub_induction(output_directory, synsets, suggestions=(), parents=(), **settings):
    """Publish the tag lists `synsets`, each named after its first tag, in `output_directory`.

    `suggestions` and `parents` are pairs of tags. Neither torch nor a model is loaded.
    """
    result = _build_result(synsets, suggestions, parents)
    tag_file = output_directory.parent / f"{output_directory.name}-tags.txt"
    tag_file.write_text("\n".join(result.tags))
    model = types.SimpleNamespace(text=types.SimpleNamespace(locations=[]))
    modules = {
        "synvis.jobs.induce.image_scoring": mock.Mock(),
        "synvis.jobs.induce.induction": mock.Mock(induce_synsets=lambda *_, **__: result),
        "synvis.models.serialization": mock.Mock(create_untrained_model=lambda *_: model),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, module in modules.items():
            monkeypatch.setitem(sys.modules, name, module)
        monkeypatch.setattr(pipeline.cluster, "require_shared_paths", lambda *_: None)
        # The digest stands for the model, so that another grouping is not skipped as up to date.
        monkeypatch.setattr(pipeline, "compute_model_digest", lambda _: repr(synsets))
        return pipeline.run_job(
            InduceSettings(tags=str(tag_file), output=str(output_directory), **settings)
        )
