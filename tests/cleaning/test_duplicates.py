"""Duplicate detection, on synthetic images with known ground truth."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.neighbors import NearestNeighbors

from synvis.cleaning import duplicates
from synvis.cleaning.duplicate_candidates import (
    find_candidate_sets,
    match_thumbnails,
    summarize_signatures,
)
from synvis.clustering.inverted_index import find_approximate_neighbors
from synvis.errors import ImageError
from synvis.images.decoding import decode_image, decode_views
from synvis.images.signatures import SIGNATURE_VIEW, compute_signatures
from synvis.jobs.extract import duplicates as duplicates_job
from tests.support.helpers import read_dataframe, run_stub_extraction, write_test_file
from tests.support.images import encode_test_image


def draw_scene(seed, size=(320, 240)):
    """Draw overlapping circles, which have edges at every scale like a photo."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", size, "grey")
    for radius in np.linspace(90, 6, 120):
        x, y = rng.random(2) * size
        color = tuple(rng.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), color)
    return image


def encode_jpeg(image, quality=85):
    return encode_test_image(image, "JPEG", quality=quality)


def add_sensor_noise(image, seed):
    noise = np.random.default_rng(seed).normal(0, 2, (image.height, image.width, 3))
    return Image.fromarray((image + noise).clip(0, 255).astype(np.uint8))


def find_kept_indices(files):
    """Return the index of each file's kept file, from both stages. Images are saved as JPEGs."""
    files = [file if isinstance(file, bytes) else encode_jpeg(file) for file in files]
    pixels = np.empty((len(files), *SIGNATURE_VIEW.size, 3), np.uint8)
    sizes = [decode_views(data, [SIGNATURE_VIEW], [pixels[i]]) for i, data in enumerate(files)]
    summaries = summarize_signatures(compute_signatures(range(len(files)), sizes, pixels))
    kept_indices = np.arange(len(files))
    for indices in find_candidate_sets(summaries, lambda pairs: match_thumbnails(pairs, summaries)):
        images = [duplicates.decode_candidate(files[index], summaries[index]) for index in indices]
        kept_indices[indices] = indices[duplicates.assign_kept_images(images)]
    return kept_indices.tolist()


def assert_all_distinct(images):
    assert find_kept_indices(images) == list(range(len(images)))


@pytest.mark.parametrize("seed", range(2))
def test_copies_form_one_group_that_keeps_the_original(seed):
    original = encode_jpeg(draw_scene(seed).point(lambda value: 40 + value * 0.7), 80)
    image = decode_image(original)
    copies = [
        image.reduce(2),
        image.resize((224, 224)),
        image.resize((640, 480)),
        image.resize((400, 300), Image.Resampling.LANCZOS),
        encode_jpeg(image, 30),
        encode_jpeg(image, 97),
        encode_test_image(image),
        *map(image.crop, [(20, 5, 300, 220), (0, 20, 290, 240), (40, 0, 280, 240)]),
        *(encode_jpeg(image.transpose(method), 70) for method in Image.Transpose),
        ImageOps.pad(image, (320, 320), color="black"),
        ImageOps.expand(image.rotate(90, expand=True), (10, 40, 30, 0), "white"),
    ]
    kept_indices = find_kept_indices([*copies, original, draw_scene(seed + 10)])
    assert kept_indices == [len(copies)] * (len(copies) + 1) + [len(copies) + 1]


def test_original_is_kept_among_a_continuous_range_of_sizes():
    original = encode_jpeg(draw_scene(5).point(lambda value: 40 + value * 0.7), 75)
    image, sizes = decode_image(original), [(320 + 2 * n, 240 + 2 * n) for n in range(-8, 9)]
    copies = [encode_jpeg(image.resize(size), 95) for size in [*sizes, (320, 239)]]
    assert set(find_kept_indices([*copies, original])) == {len(copies)}


def test_edited_images_are_distinct():
    image, edited = draw_scene(0), draw_scene(0)
    edited.paste(draw_scene(9).crop((0, 0, 90, 90)), (100, 80))
    recolored = Image.merge("RGB", image.split()[::-1])
    assert_all_distinct(
        [image, edited, recolored, image.convert("L"), image.crop((0, 0, 160, 120))]
    )


@pytest.mark.parametrize("step", [(15, 0), (0, 6), (2, 2)])
def test_frames_of_a_pan_are_distinct(step):
    scene, corners = draw_scene(0, (420, 300)), np.outer(range(6), step).tolist()
    assert_all_distinct([scene.crop((x, y, x + 320, y + 240)) for x, y in corners])


def test_frames_of_a_fixed_camera_differ_by_a_small_object():
    frames = [draw_scene(1, (640, 480)) for _ in range(4)]
    for index, frame in enumerate(frames[1:], 1):
        box = 150 * index, 200, 150 * index + 8, 208
        frame.paste(frame.crop(box).point(lambda value: (value + 60) % 256), box)
    frames = [add_sensor_noise(frame, seed) for seed, frame in enumerate(frames)]
    assert find_kept_indices([*frames, frames[2].resize((400, 300))]) == [0, 1, 2, 3, 2]


def test_pages_on_one_template_differ_by_one_digit():
    template, pages = Image.new("RGB", (850, 1100), "white"), []
    font = ImageFont.load_default(18)
    for top in range(100, 1000, 60):
        ImageDraw.Draw(template).text((60, top), f"Item {top**3}, sent in March", "black", font)
    for total in ("410.00", "470.00", "410.80"):
        pages.append(template.copy())
        ImageDraw.Draw(pages[-1]).text((200, 500), total, "black", font)
    assert find_kept_indices([*pages, pages[1].resize((680, 880))]) == [0, 1, 2, 1]


def test_nearly_blank_and_degenerate_images_are_distinct():
    images = [Image.new("RGB", (300, 300), "white") for _ in range(3)]
    for image, (offset, size) in zip(images, [(20, 200), (20, 220), (60, 200)], strict=True):
        ImageDraw.Draw(image).text((offset, 20), "1", "black", ImageFont.load_default(size))
    sizes = (1, 1), (2, 2), (7, 7), (8, 8), (300, 1), (301, 2), (3, 300)
    blanks = [Image.new("RGB", (50, 50), (level,) * 3) for level in (255, 252, 0)]
    assert_all_distinct([*images, *blanks, *map(draw_scene(0).resize, sizes)])


def test_every_member_matches_its_kept_image():
    """Each step of a zoom is a small crop of the previous one, but the last is not of the first."""
    scene = draw_scene(2, (480, 360))
    kept_indices = find_kept_indices([ImageOps.crop(scene, (12 * n, 9 * n)) for n in range(12)])
    assert kept_indices[:4] == [0] * 4
    for index, kept_index in enumerate(kept_indices):
        assert ((20 - index) / (20 - kept_index)) ** 2 >= 0.49


def test_many_reposts_form_one_group_with_linearly_many_comparisons(monkeypatch):
    image, comparisons = draw_scene(4).reduce(2), []
    match_images = duplicates.match_images
    monkeypatch.setattr(
        duplicates, "match_images", lambda *pair: comparisons.append(1) or match_images(*pair)
    )
    variants = [ImageOps.crop(image, margin) for margin in range(10)]
    files = [encode_jpeg(variant, quality) for variant in variants for quality in range(80, 92)]
    assert len(set(find_kept_indices(files))) == 1
    assert len(comparisons) < 3 * len(files)


def test_approximate_neighbors_have_high_recall():
    rng = np.random.default_rng(0)
    vectors = (np.tile(rng.normal(size=(60, 64)), (50, 1)) + rng.normal(0, 0.7, (3000, 64))).astype(
        "f"
    )
    expected = NearestNeighbors(n_neighbors=5, metric="cosine").fit(vectors).kneighbors()[1]
    actual = find_approximate_neighbors(vectors, 5, 8).points
    assert (actual[:, :, None] == expected[:, None]).any(axis=2).mean() > 0.95


@pytest.fixture
def extract_groups(local_ray, in_process_inference, tmp_path):
    """A function that extracts `in/` and returns its groups of (name, kept, exact)."""

    def extract(**settings):
        run_stub_extraction(tmp_path / "in", tmp_path / "out", **settings)
        table = read_dataframe(tmp_path / "out/duplicates")
        table["uri"] = table.uri.str.rpartition("/in/")[2]
        return [
            list(zip(rows.uri, rows.kept, rows.exact, strict=True))
            for _, rows in table.groupby("group")
        ]

    files = {f"b/{index}.png": encode_test_image(draw_scene(index)) for index in range(6)}
    files["a/small.jpg"] = encode_jpeg(draw_scene(3).reduce(2))
    files["c/cut.jpg"] = encode_jpeg(draw_scene(3).crop((8, 4, 316, 236)))
    files["c/mirrored.jpg"] = encode_jpeg(ImageOps.mirror(draw_scene(1)).reduce(2))
    files["c/same.png"] = files["b/5.png"]
    for name, data in files.items():
        write_test_file(tmp_path / "in" / name, data)
    return extract


def test_extract_groups_duplicates_in_any_row_order(extract_groups, tmp_path, monkeypatch):
    run_stub_extraction(tmp_path / "in", tmp_path / "out", duplicates=False)
    assert not (tmp_path / "out/duplicates").exists()
    find_duplicates, results = duplicates_job.find_duplicates, []

    def find_in_both_orders(rows, device, work_directory):
        with monkeypatch.context() as patch:
            patch.setattr(duplicates_job, "_FILES_PER_TASK", 2)
            results.append(find_duplicates(rows[::-1], device))
        results.append(find_duplicates(rows, device, work_directory))
        return results[0]

    monkeypatch.setattr(duplicates_job, "find_duplicates", find_in_both_orders)
    assert sorted(extract_groups()) == [
        [("b/1.png", True, True), ("c/mirrored.jpg", False, False)],
        [("b/3.png", True, True), ("a/small.jpg", False, False), ("c/cut.jpg", False, False)],
        [("b/5.png", True, True), ("c/same.png", False, True)],
    ]
    assert results[0] == results[1]
    repeated = results[0].to_pandas().query("content.duplicated()")
    assert repeated.uri.str.rpartition("/in/")[2].tolist() == ["c/same.png"]
    counts = run_stub_extraction(tmp_path / "in", tmp_path / "out")["counts"]
    assert (counts["inferred"], counts["copies"]) == (0, 4)


def test_unreadable_candidates_are_reported_and_not_grouped(extract_groups, monkeypatch, caplog):
    error = ImageError("unreadable: timed out")
    monkeypatch.setattr(duplicates_job, "fetch_rows", lambda rows: [error] * len(rows))
    assert extract_groups() == [[("b/5.png", True, True), ("c/same.png", False, True)]]
    assert "5 possible duplicates could not be read" in caplog.text
