"""Exports of photo services, tag files, XMP and IPTC keywords, and exiftool's tables."""

import csv
import io
import json
import struct

import pytest
from PIL import Image

from synvis.datasets.labels.hashtags import find_normalized_hashtags
from synvis.errors import SynvisError
from tests.datasets.test_layouts import dataset_writer  # noqa: F401
from tests.support.layouts import build_zip, read_corpus, read_labels, write_files

# ruff: noqa: F811
POSTS_PATH = "your_instagram_activity/media/posts_1.json"


def escape_bytes(text):
    return text.encode().decode("latin-1")


def build_xmp(*keywords, prolog=""):
    items = "".join(f"<rdf:li>{keyword}</rdf:li>" for keyword in keywords)
    return (
        f'{prolog}<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        '<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/">'
        f"<dc:subject><rdf:Bag>{items}</rdf:Bag></dc:subject>"
        "</rdf:Description></rdf:RDF></x:xmpmeta>"
    ).encode()


def encode_image(image_format="JPEG", iptc=(), **options):
    buffer = io.BytesIO()
    Image.new("RGB", (8, 8)).save(buffer, image_format, **options)
    data = buffer.getvalue()
    if not iptc:
        return data
    block = b"".join(struct.pack(">BBBH", 28, *key, len(value)) + value for key, value in iptc)
    segment = b"Photoshop 3.0\x008BIM\x04\x04\0\0" + struct.pack(">I", len(block)) + block + b"\0"
    return data[:2] + b"\xff\xed" + struct.pack(">H", len(segment) + 2) + segment + data[2:]


def read_labels_by_name(location, **options):
    labels = {}
    for row in read_corpus(location, **options).listing.to_pylist():
        labels.setdefault(row["uri"].rpartition("/")[2].rpartition("#")[2], []).append(row["label"])
    return labels


def get_hints(location, **options):
    return "\n".join(read_corpus(location, **options).sources[0].diagnostics.hints)


def build_instagram_export():
    single, first, second, story = (f"media/posts/20230{n}/{n}.jpg" for n in range(1, 5))
    posts = [
        {"media": [{"uri": single, "title": escape_bytes("Утро #море #voilà")}]},
        {"media": [{"uri": first, "title": ""}, {"uri": second}], "title": escape_bytes("#лето")},
        {"media": [{"uri": "media/posts/202301/9.mp4", "title": "#video"}]},
    ]
    files = dict.fromkeys([single, first, second, story, "media/profile/202201/5.jpg"]) | {
        POSTS_PATH: posts,
        "your_instagram_activity/media/stories.json": {
            "ig_stories": [{"uri": story, "title": "#a"}]
        },
        "connections/followers_1.json": [{"title": ""}],
    }
    return files, {single: "voilà+море", first: "лето", second: "лето"}, story


@pytest.mark.parametrize("hashtags", [True, False])
def test_instagram_export_is_labelled_by_hashtags(dataset_writer, hashtags):
    files, expected, story = build_instagram_export()
    expected |= {story: "a", "media/profile/202201/5.jpg": ""}
    assert read_labels(dataset_writer(files), hashtags=hashtags) == expected


def test_instagram_posts_file_is_an_input_and_missing_images_are_errors(tmp_path):
    files, expected, _ = build_instagram_export()
    assert read_labels(write_files(tmp_path, files) / POSTS_PATH) == expected
    (tmp_path / "media/posts/202302/2.jpg").unlink()
    assert read_labels(tmp_path)["missing"] == "лето"


def test_instagram_html_export_is_rejected_with_working_advice(tmp_path):
    write_files(tmp_path, {POSTS_PATH.replace("json", "html"): "<p>", "media/202301/1.jpg": None})
    with pytest.raises(SynvisError, match=r"HTML export.*--label-depth -1"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, label_depth=-1)["media/202301/1.jpg"] == "202301"


@pytest.mark.parametrize("name", ["posts.json", "posts.csv"])
@pytest.mark.parametrize("tag", ["море", "смех", "voilà", "שלום", "東京", "münchen", "żaba"])
def test_escaped_captions_in_other_tables_are_decoded(tmp_path, name, tag):
    record, buffer = {"uri": "1.jpg", "caption": escape_bytes(f"🌊 #{tag}")}, io.StringIO()
    csv.writer(buffer).writerows([record, record.values()])
    content = json.dumps([record]) if name.endswith("json") else buffer.getvalue()
    write_files(tmp_path, {name: content, "1.jpg": None})
    assert read_labels(tmp_path / name, hashtags=True) == {"1.jpg": tag}


@pytest.mark.parametrize(
    ("caption", "expected"),
    [("#CAFÉ®", "café"), ("#Fuß\xa0!", "fuß"), ("#SÃO", "são"), ("#été", "été")],
)
def test_latin1_captions_are_unchanged(caption, expected):
    assert find_normalized_hashtags(caption) == [expected]


LONG_STEM = "Screenshot_20240101-101010_Some_Application_Name"
TAKEOUT_SIDECARS = {
    "a.jpg.supplemental-metadata.json": ["a.jpg", "a-edited.jpg", "a-bearbeitet.jpg"],
    "a.jpg.supplemental-metadata(1).json": ["a(1).jpg", "a-edited(1).jpg"],
    "b.jpg.json": ["b.jpg", "b-edited.jpg"],
    "b.jpg(1).json": ["b(1).jpg"],
    "c(1).jpg.json": ["c(1).jpg", "c(1)-edited.jpg"],
    "d.supplemental-metadata.json": ["d.jpg"],
    "e.HEIC.supplemental-metadata.json": ["e.HEIC", "e-edited.jpg"],
    **{
        f"{LONG_STEM[:length]}.jpg.supplemental-metadata"[:46] + ".json": [
            f"{LONG_STEM[:length]}.jpg"
        ]
        for length in (25, 36, 40, 41, 42, 44, 47)
    },
    f"{LONG_STEM[:46]}(1).json": [f"{LONG_STEM[:47]}(1).jpg"],
}


def build_takeout():
    album = "Takeout/Google Photos/Trip/"
    sidecars, expected = {f"{album}metadata.json": {"title": "Trip"}}, {f"{album}a-b.jpg": ""}
    for index, (name, images) in enumerate(TAKEOUT_SIDECARS.items()):
        sidecars[album + name] = {"description": f"#t{index}", "people": [{"name": f"t{index}"}]}
        expected |= {album + image: f"t{index}" for image in images}
    return sidecars, expected


def test_takeout_sidecars_match_truncated_numbered_and_edited_names(dataset_writer):
    sidecars, expected = build_takeout()
    other_image = "Takeout/Google Photos/Home/a.jpg"
    location = dataset_writer(sidecars | dict.fromkeys([*expected, other_image]))
    assert read_labels(location) == dict.fromkeys(expected, "Trip") | {other_image: "Home"}
    assert "--label-column people.name" in get_hints(location)
    for options in (
        {"hashtags": True, "format": "google-takeout"},
        {"label_column": "people.name"},
    ):
        assert read_labels(location, **options) == expected | {other_image: ""}


def test_takeout_automatic_directories_are_not_labels(dataset_writer):
    root, directories = "Takeout/Google Fotos", ["Fotos von 2019", "2020 年の写真", "Rom 2019"]
    files = {f"{root}/{name}/a.jpg": None for name in directories}
    files |= {f"{path}.json": {"photoTakenTime": {}} for path in files}
    location = dataset_writer(files | {f"{root}/Rom 2019/Metadaten.json": {"title": "Rom 2019"}})
    assert sorted(read_labels(location).values()) == ["", "", "Rom 2019"]
    assert sorted(read_labels(location, label_depth=-1).values()) == sorted(directories)


def test_takeout_sidecars_match_across_archives(tmp_path):
    sidecars, expected = build_takeout()
    parts = {"t-001.zip": build_zip(sidecars), "t-002.zip": build_zip(dict.fromkeys(expected))}
    write_files(tmp_path, parts)
    assert read_labels(tmp_path, hashtags=True) == expected


@pytest.mark.parametrize("is_zipped", [True, False])
def test_flickr_tags_match_images_by_id(tmp_path, is_zipped):
    metadata = {
        f"photo_{photo_id}.json": {
            "id": photo_id, "tags": [{"tag": tag} for tag in tags], "albums": [{"title": "Trip"}]
        }
        for photo_id, tags in {"501": ["blue sky", "a, b"], "502": ["sea"], "503": []}.items()
    } | {"albums.json": {"albums": []}}  # fmt: skip
    expected = {"img_502_501_o.jpg": "a, b+blue sky", "502_0a1b2c_o.jpg": "sea", "x_503.png": ""}
    for name, files in {"account": metadata, "photos": dict.fromkeys(expected)}.items():
        if is_zipped:
            write_files(tmp_path, {f"{name}.zip": build_zip(files)})
        else:
            write_files(tmp_path / name, files)
    assert read_labels(tmp_path) == expected
    assert read_labels(tmp_path, label_column="albums") == dict.fromkeys(expected, "Trip")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["sky\nParis, France\n", "sea\r\nfog", "a"], ["Paris, France+sky", "fog+sea", "a"]),
        (["sky\rsun", "sea\nfog", "a"], ["sky+sun", "fog+sea", "a"]),
        (["sky, sea,", "sea,blue sky\n", "a\nb"], ["sea+sky", "blue sky+sea", "a+b"]),
        (["A cat sits on a mat, asleep.", "A dog, running in a large park", "a"], None),
    ],
)  # fmt: skip
def test_tag_files_are_split_and_captions_are_not(dataset_writer, texts, expected):
    images = ["1.jpg", "2.jpg", "3.jpg"]
    files = dict(zip(["1.txt", "2.jpg.txt", "3.txt"], texts, strict=True))
    location = dataset_writer(files | dict.fromkeys(images))
    assert "--label-column txt" in get_hints(location)
    labels = read_labels(location, label_column="txt")
    assert labels == dict(zip(images, expected or texts, strict=True))


def test_ambiguous_tag_file_is_rejected_with_working_advice(tmp_path):
    write_files(tmp_path, {"1.jpg": None, "1.txt": "a, b"})
    with pytest.raises(SynvisError, match="--label-separator comma, or --label-separator none"):
        read_labels(tmp_path, label_column="txt")
    for separator, expected in {"comma": "a+b", "none": "a, b"}.items():
        labels = read_labels(tmp_path, label_column="txt", label_separator=separator)
        assert labels == {"1.jpg": expected}


def test_xmp_sidecars_label_images_and_entities_are_rejected(dataset_writer):
    files = {
        "1.xmp": build_xmp("Paris, France", "R&amp;B"),
        "2.jpg.xmp": build_xmp("море"),
        "3.xmp": build_xmp("&a;", prolog='<!DOCTYPE x [<!ENTITY a "expanded">]>'),
    }
    location = dataset_writer(files | dict.fromkeys(["1.jpg", "2.jpg", "3.jpg"]))
    assert read_labels(location) == {"1.jpg": "Paris, France+R&B", "2.jpg": "море", "3.jpg": ""}
    assert "3.xmp (the XMP packet cannot be read as XML: it declares" in get_hints(location)


def test_embedded_keywords_are_read_only_on_request(dataset_writer):
    utf8_fields = [((1, 90), b"\x1b%G"), ((2, 25), "море".encode()), ((2, 25), b"sea")]
    files = {
        "1.jpg": encode_image(xmp=build_xmp("a", "b c"), iptc=[((2, 25), b"old")]),
        "2.jpg": encode_image(iptc=utf8_fields),
        "3.jpg": encode_image(iptc=[((2, 25), b"caf\xe9")]),
        "4.webp": encode_image("WEBP", xmp=build_xmp("d")),
        "5.jpg": encode_image(xmp=build_xmp("old")),
        "5.xmp": build_xmp("new"),
        "6.gif": encode_image("GIF"),
    }
    location = dataset_writer(files)
    assert read_labels_by_name(location)["1.jpg"] == [None]
    assert read_labels_by_name(location, format="embedded-keywords")["1.jpg"] == ["a", "b c"]
    assert read_labels_by_name(location, label_column="keywords") == {
        "1.jpg": ["a", "b c"], "2.jpg": ["sea", "море"], "3.jpg": ["café"], "4.webp": ["d"],
        "5.jpg": ["new"], "6.gif": [None],
    }  # fmt: skip


@pytest.mark.parametrize("path_column", ["SourceFile", "Source File"])
@pytest.mark.parametrize("header", ["Keywords,Subject", "IPTC:Keywords,XMP-dc:Subject"])
def test_exiftool_csv_uses_source_file_and_keywords(tmp_path, header, path_column):
    table = (
        f'{path_column},FileName,Label,{header}\n./a/1.jpg,1.jpg,Red,"sea, blue sky",\n'
        './b/1.jpg,1.jpg,,,"fog, tree"\n./b/2.jpg,2.jpg,Red,,\n'
    )
    expected = {"a/1.jpg": "blue sky+sea", "b/1.jpg": "fog+tree", "b/2.jpg": ""}
    write_files(tmp_path, dict.fromkeys(expected) | {"out.csv": table})
    assert read_labels(tmp_path / "out.csv") == expected
