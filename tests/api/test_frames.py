"""In-memory tables, saved as `run` saves them and listed as `extract` lists them."""

import io
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

from synvis import SynvisError
from synvis.api.frame_files import save_frame
from synvis.api.frames import read_frame
from synvis.api.input_store import open_input_store
from synvis.datasets.listing import list_corpus
from synvis.datasets.source import ListingContext, Source
from synvis.jobs.run.settings import RunSettings
from tests.support.helpers import write_test_file

PIXELS = [np.full((8, 8, 3), value, np.uint8) for value in range(4)]
PATHS = [f"photos/{value}.png" for value in range(4)]
LABELS = ["cat", "dog", "cat", None]


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


CONTENTS = list(map(encode_png, PIXELS))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, content in zip(PATHS, CONTENTS, strict=True):
        write_test_file(tmp_path / path, content)


def list_frame(data, **options):
    """Return the listed rows of `data`, with the pixel value of each image as `value`."""
    with open_input_store(str(Path("out").absolute())) as store:
        settings = save_frame(read_frame(data), store, RunSettings(**options))
    names = "uri_column", "label_column", "image_folder", "keep_columns"
    source = Source(settings.input, **{name: getattr(settings, name) for name in names})
    corpus = list_corpus([source], ListingContext())
    rows = corpus.listing.select(["key", "label"]).to_pandas().merge(corpus.images.to_pandas())
    rows["value"] = [Image.open(uri).getpixel((0, 0))[0] if uri else -1 for uri in rows.uri]
    return rows.fillna("").sort_values(["value", "label"])


def get_rows(rows, *columns):
    return list(rows[["value", *columns]].itertuples(index=False, name=None))


def create_dataset(images, names=("cat", "dog, hound"), labels=(0, 1, 0, -1), **options):
    features = {"image": datasets.Image(), "fine_label": datasets.ClassLabel(names=list(names))}
    columns = {"image": images, "fine_label": list(labels)}
    return datasets.Dataset.from_dict(columns, datasets.Features(features), **options)


@pytest.mark.parametrize(
    "create_frame",
    [
        lambda: pd.DataFrame({"path": PATHS, "label": ["cat", "dog", "cat", np.nan]}),
        lambda: pd.DataFrame({"path": map(Path, PATHS), "label": pd.Categorical(LABELS)}),
        lambda: pd.DataFrame({"label": LABELS}, index=PATHS),
        lambda: pd.DataFrame({"path": PATHS, "md5": [b"\x00"] * 4, "label": LABELS}),
        lambda: pd.DataFrame({"photo": CONTENTS, "label": [["cat"], "dog", {"cat"}, pd.NA]}),
        lambda: pd.DataFrame({"image": PIXELS, "label": LABELS, 7: [1, "a", object(), {}]}),
        lambda: pd.DataFrame(
            {"image": [PATHS[0], CONTENTS[1], Image.open(PATHS[2]), Path(PATHS[3])], "tag": LABELS}
        ),
        lambda: pl.DataFrame({"path": PATHS, "label": pl.Series(LABELS, dtype=pl.Categorical)}),
        lambda: pl.DataFrame({"image": CONTENTS, "label": [["cat"], ["dog"], ["cat"], []]}).lazy(),
        lambda: pl.DataFrame({"path": pl.Series(map(Path, PATHS), dtype=pl.Object), "tag": LABELS}),
        lambda: pa.table({"image": CONTENTS, "label": LABELS}),
    ],
)
def test_each_image_keeps_its_label(create_frame):
    expected = [(0, "cat"), (1, "dog"), (2, "cat"), (3, "")]
    assert get_rows(list_frame(create_frame()), "label") == expected


def test_index_identifies_each_row():
    frame = pd.DataFrame({"image": CONTENTS, "label": LABELS, "post": list("abcd")})
    assert get_rows(list_frame(frame), "index") == [(0, 0), (1, 1), (2, 2), (3, 3)]
    assert get_rows(list_frame(frame.iloc[[3, 1]]), "index") == [(1, 1), (3, 3)]
    assert list(list_frame(frame.set_index("post")).post) == list("abcd")


def test_identical_and_missing_images_stay_separate_rows():
    frame = pd.DataFrame({"image": [CONTENTS[1], None, CONTENTS[1]], "label": "cat"})
    assert get_rows(list_frame(frame), "index") == [(-1, 1), (1, 0), (1, 2)]


@pytest.mark.parametrize("images", [PATHS, CONTENTS])
def test_dataset_keeps_its_selection_split_and_class_names(images):
    dataset = create_dataset(images, split="test").shuffle(seed=1)
    dataset = dataset.filter(lambda row: row["image"].getpixel((0, 0))[0] != 2)
    expected = [(0, "cat", "test"), (1, "dog, hound", "test"), (3, "", "test")]
    assert get_rows(list_frame(dataset), "label", "split") == expected


def test_dataset_splits_have_their_own_class_names():
    splits = {
        "train": create_dataset(CONTENTS).select([1, 0]),
        "validation": create_dataset(CONTENTS[2:3], ["bird"], [0]),
    }
    assert get_rows(list_frame(datasets.DatasetDict(splits)), "label", "split") == [
        (0, "cat", "train"),
        (1, "dog, hound", "train"),
        (2, "bird", "validation"),
    ]


def test_split_column_overrides_the_only_split():
    columns = {"path": PATHS[:2], "label": LABELS[:2], "subset": ["train", "test"]}
    dataset = datasets.DatasetDict(train=datasets.Dataset.from_dict(columns))
    assert get_rows(list_frame(dataset), "split") == [(0, "train"), (1, "test")]


@pytest.mark.parametrize(
    ("create_frame", "message"),
    [
        (lambda: pd.DataFrame({"path": []}), "has no rows"),
        (lambda: pd.DataFrame({"label": LABELS}), "no uri or path column"),
        (lambda: pd.DataFrame([["a", "b"]], columns=["path", "path"]), "columns named path"),
        (lambda: pd.DataFrame({"a": CONTENTS, "b": CONTENTS}), "choose with `uri_column`"),
        (lambda: pd.DataFrame({"image": [PIXELS[0], PIXELS[1] / 2]}), "row 1 must be uint8"),
        (lambda: create_dataset(PATHS).to_iterable_dataset(), "cannot be a streaming dataset"),
    ],
)
def test_invalid_frame_raises_synvis_error(create_frame, message):
    with pytest.raises(SynvisError, match=message):
        list_frame(create_frame())


def test_foreign_table_is_not_replaced(tmp_path):
    path = write_test_file(tmp_path / "out/_inputs/dataframe.parquet", "mine")
    with pytest.raises(SynvisError, match="synvis did not write"):
        list_frame(pd.DataFrame({"path": PATHS}))
    assert path.read_text() == "mine"
