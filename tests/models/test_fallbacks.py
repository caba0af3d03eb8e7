"""Engine fallbacks are logged, and caches written by other code versions are never loaded."""

import dataclasses
import logging
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from synvis.errors import SynvisError
from synvis.jobs.extract import pipeline
from synvis.jobs.extract.settings import ExtractSettings
from synvis.kernels import cache, direct, fallbacks, resize
from synvis.kernels.view import View
from synvis.models import networks
from synvis.models.engines import loader
from synvis.models.engines.loader import build_first_engine
from synvis.runtime.logs import log_to_stderr
from tests.models.test_engines import compute_min_cosine, create_random_network, render_test_images
from tests.support.helpers import (
    ROOT,
    build_python_command,
    read_embedding_matrix,
    write_photo_directory,
)


@pytest.fixture(autouse=True)
def reset_fallbacks(monkeypatch):
    monkeypatch.setattr(fallbacks, "_fallback_messages", [])


def raise_compile_error(*_, **__):
    raise RuntimeError("LLVM cannot select")


def test_compile_failure_falls_back_with_a_warning(tmp_path, monkeypatch, caplog):
    network = create_random_network(tmp_path, "resnet", "resnet18")[1]
    pixels = render_test_images(network)[:2]
    expected = torch.tensor(network.create_engine("cpu")(pixels))
    monkeypatch.setattr(direct, "convolve_maps", raise_compile_error)
    monkeypatch.setattr(torch.export, "export", raise_compile_error)
    assert compute_min_cosine(network.create_engine("cpu")(pixels), expected) > 0.9999
    assert [message.split()[1] for message in caplog.messages] == ["kernels", "openvino"]
    assert all("LLVM cannot select" in message for message in caplog.messages)
    caplog.clear()
    fallbacks._fallback_messages.clear()
    network.create_engine("cpu")  # a cached failure is logged too
    assert [message.split()[1] for message in caplog.messages] == ["kernels", "openvino"]
    with pytest.raises(SynvisError, match="the kernels engine cannot run resnet18: LLVM"):
        dataclasses.replace(network, engine_name="kernels").create_engine("cpu")


@pytest.mark.parametrize("crop_mode", ["squash", "center", "border"])
def test_resize_falls_back_to_pillow_with_identical_output(crop_mode, monkeypatch, caplog):
    view = View((20, 20), (23, 23), crop_mode, "bicubic", (1, 2, 3))
    image = np.random.default_rng(0).integers(0, 256, (50, 81, 4), np.uint8)
    kernel_output, pillow_output = np.empty((2, 20, 20, 3), np.uint8)
    resize.render_view(image, view, kernel_output)
    monkeypatch.setattr(resize, "_resample_x", raise_compile_error)
    monkeypatch.setattr(resize, "_select_renderer", resize._select_renderer.__wrapped__)
    resize.render_view(image, view, pillow_output)
    assert "falling back to Pillow" in caplog.text
    np.testing.assert_array_equal(pillow_output, kernel_output)


def test_driver_logs_a_worker_fallback_once(local_ray, tmp_path, capsys):
    class FailingNetwork(networks.Network):  # local, so workers need not import this module
        def create_engine(self, device):
            builders = {"kernels": lambda: 1 / 0, "torch": lambda: lambda x: x.reshape(-1, 12)}
            return build_first_engine(self.model, builders)

    network = FailingNetwork("clip", "x", None, "", View((2, 2), (2, 2), "squash", "bilinear"), 12)
    source, output = write_photo_directory(tmp_path / "in", 30), tmp_path / "out"
    settings = ExtractSettings(str(source), str(output), features=("clip",), device="cpu")
    with log_to_stderr(logging.DEBUG):
        pipeline.run_job(settings, [network])
    stderr = capsys.readouterr().err
    assert stderr.count("division by zero); falling back to torch") == 1
    assert stderr.count("debug: x runs on the torch engine") == 1
    assert read_embedding_matrix(output / "clip").shape == (30, 12)
    with pytest.raises(SynvisError, match="made without --engine torch"):
        pipeline.run_job(dataclasses.replace(settings, engine="torch"), [network])


def test_kernel_is_recompiled_when_an_import_changes(tmp_path):
    package = tmp_path / "synvis"
    (package / "kernels").mkdir(parents=True)
    for name in ("__init__.py", "errors.py", "kernels/__init__.py", "kernels/cache.py"):
        shutil.copy(ROOT / "synvis" / name, package / name)
    (package / "between.py").write_text("from synvis.helper import VALUE")
    (package / "kernel.py").write_text(
        "from numba import njit\nfrom synvis import between\n"
        "@njit(cache=True)\ndef value(): return between.VALUE"
    )
    code = "from synvis.kernel import value; print(value(), len(value.stats.cache_hits))"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    outputs = []
    for value, preamble in [(1, ""), (1, "import numba; "), (2, "")]:
        (package / "helper.py").write_text(f"VALUE = {value}")
        outputs.append(
            subprocess.check_output(
                build_python_command(preamble + code), cwd=tmp_path, env=environment
            )
        )
    assert outputs == [b"1 0\n", b"1 1\n", b"2 0\n"]


@pytest.mark.parametrize("library", ["torch", "timm", "numpy", "numba", "llvmlite"])
def test_export_cache_key_depends_on_library_versions(library, monkeypatch):
    def compute_key():
        view = View((2, 2), (2, 2), "squash", "bilinear")
        model = networks.Network("resnet", "x", None, "", view, 12).get_model_spec()
        return loader.compute_cache_key(model, model.backends[0])

    for module in (networks, loader):
        monkeypatch.setattr(module, "compute_code_digest", cache.compute_code_digest.__wrapped__)
    original_key = compute_key()
    version = cache._get_version
    monkeypatch.setattr(
        cache, "_get_version", lambda name: "0" if name == library else version(name)
    )
    assert compute_key() != original_key


@pytest.mark.parametrize("scale", [1.1, np.nan])
def test_an_export_that_differs_from_torch_is_rejected(tmp_path, monkeypatch, scale):
    monkeypatch.setenv("SYNVIS_CACHE", str(tmp_path / "cache"))
    network = create_random_network(tmp_path, "resnet", "resnet18")[1]
    model = dataclasses.replace(
        network.get_model_spec(),
        engine_name="kernels",
        get_reference=lambda module: lambda pixels: scale * module.embed_in_float32(pixels),
    )
    with pytest.raises(SynvisError, match="differs from torch's"):
        loader.load_engine(model, "cpu")
