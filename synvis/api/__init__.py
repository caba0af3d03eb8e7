"""The Python API, for notebooks. Each call imports only what it needs."""

from synvis.api.features import fne_features, representative, resnet_features, visual_distance
from synvis.api.results import Results, open_results
from synvis.api.running import run
from synvis.api.synonyms import SynonymModel, load_model

__all__ = [
    "Results",
    "SynonymModel",
    "fne_features",
    "load_model",
    "open_results",
    "representative",
    "resnet_features",
    "run",
    "visual_distance",
]
