import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from synvis.images.value_ranges import infer_value_ranges, measure_extent
from tests.support.helpers import (
    read_embedding_matrix,
    run_command,
    run_stub_extraction,
    write_test_file,
)
from tests.support.images import encode_test_image


def encode_ramp(maximum, dtype=np.uint16, image_format="PNG", white=None):
    """With `white`, the 8-bit image that the ramp should be decoded as."""
    values = np.linspace(0, maximum, 32 * 32).round().reshape(32, 32)
    if white:
        values, dtype, image_format = (values * 255 / white).round(), np.uint8, "PNG"
    return encode_test_image(Image.fromarray(values.astype(dtype)), image_format)


def write_ramps(directory, maxima, *arguments, **options):
    for maximum in maxima:
        suffix = "tif" if "TIFF" in arguments and not options else "png"
        write_test_file(
            Path(directory, f"class{maximum}/ramp.{suffix}"),
            encode_ramp(maximum, *arguments, **options),
        )


@pytest.mark.usefixtures("stand_in_networks")
@pytest.mark.parametrize(
    ("maxima", "dtype", "image_format", "white"),
    [((250, 260), np.uint16, "PNG", 1023), ((1000, 3000), np.float32, "TIFF", 3000)],
)
def test_a_dataset_has_one_scale(tmp_path, maxima, dtype, image_format, white):
    write_ramps(tmp_path / "deep", maxima, dtype, image_format)
    write_ramps(tmp_path / "plain", maxima, white=white)
    for name in ("deep", "plain"):
        run_stub_extraction(tmp_path / name, tmp_path / f"{name}_out", features=("resnet",))
    actual, expected = (
        read_embedding_matrix(tmp_path / f"{n}_out/resnet") for n in ("deep", "plain")
    )
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.usefixtures("stand_in_networks")
def test_embedded_images_share_a_scale(tmp_path):
    images = [encode_ramp(250), encode_ramp(260)]
    pq.write_table(pa.table({"image": images, "label": ["a", "b"]}), tmp_path / "in.parquet")
    run = run_stub_extraction(tmp_path / "in.parquet", tmp_path / "out", features=("resnet",))
    assert run["value_ranges"] == {"uint16": [0, 1023]}


@pytest.mark.usefixtures("stand_in_networks")
def test_only_a_new_scale_recomputes_images(tmp_path):
    project = tmp_path / "project"
    write_ramps(project / "in", [200, 250])
    write_ramps(project / "in", [100], white=255)

    def count_inferred(directory, name="out"):
        return run_stub_extraction(directory / "in", directory / name)["counts"]["inferred"]

    assert count_inferred(project) == 3
    write_ramps(project / "in", [260])
    assert count_inferred(project) == 3
    write_ramps(project / "in", [900])
    assert count_inferred(project) == 1
    count_inferred(project, "fresh")
    for table in ("resnet", "fne", "quality"):
        assert pq.read_table(project / "out" / table) == pq.read_table(project / "fresh" / table)
    assert count_inferred(shutil.copytree(project, tmp_path / "copy")) == 0


def test_a_stray_image_does_not_set_the_scale():
    maxima = [4000] * 200 + [65535]
    extents = np.array([measure_extent(np.uint16([0, maximum])) for maximum in maxima])
    assert infer_value_ranges(extents) == {"uint16": (0, 4095)}


@pytest.mark.usefixtures("stand_in_networks")
def test_exports_use_the_dataset_scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ramps("in", [250, 1020], np.uint16, "TIFF")
    run_command("extract --input in --output out/features --features resnet --device cpu")
    run_command("induce --features out/features --output out/synsets")
    run_command("export imagefolder --results out/synsets --output clean --min-score 0")
    maxima = sorted(np.asarray(Image.open(path)).max() for path in Path("clean").rglob("*.png"))
    assert maxima == [round(250 * 255 / 1023), round(1020 * 255 / 1023)]
