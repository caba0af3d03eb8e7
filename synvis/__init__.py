"""synvis finds which labels mean, or look, the same."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from synvis.errors import SynvisError
from synvis.kernels import cache

if TYPE_CHECKING:
    from synvis.api import (
        Results,
        SynonymModel,
        fne_features,
        load_model,
        open_results,
        representative,
        resnet_features,
        run,
        visual_distance,
    )

__version__ = "0.2.0"
__all__ = [
    "Results",
    "SynonymModel",
    "SynvisError",
    "fne_features",
    "load_model",
    "open_results",
    "representative",
    "resnet_features",
    "run",
    "visual_distance",
]

cache.register_locators()
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# huggingface_hub cannot connect with a timeout over 24 days, which users set to disable it.
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), 86_400))
# Under `uv run`, Ray would copy the working directory and reinstall dependencies for its workers.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")


def __getattr__(name: str) -> Any:
    """Import the API lazily, to keep the command line's start-up time low."""
    if name not in __all__:
        raise AttributeError(f"module 'synvis' has no attribute {name!r}")
    return getattr(importlib.import_module("synvis.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
