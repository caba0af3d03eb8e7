"""Exports of annotation tools, annotation files that no reader understands, and --format."""

import io
import json

import pytest

from synvis.errors import SynvisError
from synvis.store import json_arrays, xml_files
from tests.datasets.test_layouts import BOX, build_coco, split_files_and_labels
from tests.support.layouts import build_zip, read_corpus, read_labels, read_splits, write_files


def build_voc(*names):
    objects = "".join(
        f"<object><name>{n}</name><part><name>leg</name></part></object>" for n in names
    )
    return f"<annotation><filename>stale.jpg</filename>{objects}</annotation>"


def build_task(path, *results, **fields):
    result = [{"from_name": name, "value": value} for name, value in results]
    cancelled = {"was_cancelled": True, "result": [{"value": {"choices": ["skipped"]}}]}
    return {"data": {"image": path}, "annotations": [{"result": result}, cancelled], **fields}


CVAT = """<?xml version="1.0"?>\n<annotations><meta><labels><label><name>x</name></label></labels>
</meta><image name="x/a.jpg" subset="Train"><box label="cat"/><tag label="R&amp;D"/></image>
<image name="y/b.jpg" subset="default"/></annotations>"""
SITES = {"site_a/1.jpg": ("cat",), "site_a/2.jpg": ("dog",), "site_b/3.jpg": ("cat",)}
# A tuple holds an image's labels; any other value is a file's content.
DATASETS = {
    "VOC": {
        "VOC2007/Annotations/a.1.xml": build_voc("cat", "sofa", "cat"),
        "VOC2007/JPEGImages/a.1.jpg": ("cat+sofa",), "VOC2007/JPEGImages/b.jpg": ("",),
        "VOC2012/Annotations/a.1.xml": build_voc("dog"), "VOC2012/JPEGImages/a.1.jpg": ("dog",),
        "VOC2012/SegmentationClassVisualization/a.1.jpg": "",
        "VOC2012/ImageSets/Main/dog_train.txt": "a.1  1\n",
    },
    "VOC beside the images": {
        "train/1.xml": build_voc("cat"), "train/1.jpg": ("cat",),
        "test/1.xml": build_voc("dog"), "test/1.jpg": ("dog",),
    },
    "VOC dialects": {
        "Annotations/a.xml": '<annotation xmlns="urn:v"><objects><object><pose/><name>café</name>'
        "</object></objects></annotation>",
        "Annotations/b.xml": "<annotation><object><name>cat</name><deleted>1</deleted></object>"
        "<!-- <object><name>old</name></object> --></annotation>",
        "Annotations/c.xml": build_voc(), "ImageSets/Main/hot_dog_train.txt": "b -1\nc  1\n",
        "JPEGImages/a.jpg": ("café",), "JPEGImages/b.jpg": ("",), "JPEGImages/c.jpg": ("hot_dog",),
    },
    "Label Studio tasks with label and path data": {
        "p.json": [build_task(
            "", ("c", {"choices": ["x"]}), data={"image": "a.jpg", "Label": "old", "path": "z.jpg"}
        )],
        "a.jpg": ("x",),
    },
    "FiftyOne samples on separate lines": {
        "samples.json": '{"samples": [{"filepath": "data/a.jpg"}\n,{"filepath": "data/b.jpg", '
        '"pet": {"_cls": "Classification", "label": "cat"}}\n]}',
        "data/a.jpg": ("",), "data/b.jpg": ("cat",),
    },
    "Open Images with reordered descriptions": {
        "l.csv": "ImageID,LabelName\n00a,/m/1\n", "00a.jpg": ("Cat",),
        "class-descriptions.csv": "DisplayName;LabelName\nCat;/m/1\n",
    },
    "VOC in a directory of any name": {"boxes/1.xml": build_voc("cat"), "photos/1.jpg": ("cat",)},
    "class directories with boxes": {
        "cat/1.jpg": ("cat",), "cat/1.xml": build_voc("head"), "dog/1.jpg": ("dog",),
    },
    "CVAT": {"job.xml": CVAT, "images/x/a.jpg": ("R&D+cat",), "images/y/b.jpg": ("",)},
    "Label Studio JSON": {
        "project-1.json": [
            build_task("/data/upload/1/0a1b2c3d-a%20b.jpg", ("c", {"choices": ["x", "y"]})),
            build_task("/data/upload/1/1a1b2c3d-c.jpg", ("c", {"taxonomy": [["pet", "cat"]]})),
            build_task("/data/upload/1/2a1b2c3d-d.jpg", predictions=[{"result": []}]),
        ],
        "images/a b.jpg": ("x+y",), "images/c.jpg": ("cat",), "images/d.jpg": ("",),
    },
    "Label Studio JSON-MIN": {
        "export.json": [
            {"image": "/data/local-files/?d=srv/x/1.jpg", "box": [{"rectanglelabels": ["cat"]}]},
            {"image": "/data/local-files/?d=srv/y/1.jpg", "box": [{"rectanglelabels": ["dog"]}]},
        ],
        "x/1.jpg": ("cat",), "y/1.jpg": ("dog",),
    },
    "Label Studio CSV": {
        "export.csv": 'annotation_id,annotator,kind,image\n1,1,"a, b",1.jpg\n'
        '2,1,"{""choices"": [""a"", ""c""]}",2.jpg\n',
        "1.jpg": ("a, b",), "2.jpg": ("a+c",),
    },
    "FiftyOne classification": {
        "labels.json": {"classes": ["cat", "dog"], "labels": {"a": 0, "b": None, "c": ["0", 1.0]}},
        "data/a.jpg": ("cat",), "data/b.jpg": ("",), "data/c.png": ("cat+dog",),
    },
    "FiftyOne detection": {
        "labels.json": {"classes": None, "labels": {"a": [{"label": "cat"}, {"label": "dog"}]}},
        "data/a.jpg": ("cat+dog",),
    },
    "FiftyOne samples": {
        "metadata.json": {"name": "pets", "sample_fields": []},
        "samples.json": {"samples": [{
            "filepath": "/home/user/pets/data/a.jpg", "tags": ["validation"],
            "ground_truth": {"_cls": "Detections", "detections": [{"label": "cat"}]},
            "predictions": {"_cls": "Classification", "label": "dog"},
        }]},
        "data/a.jpg": ("cat",),
    },
    "Open Images": {
        "labels/classifications.csv": "ImageID,Source,LabelName,Confidence\n"
        "00a,v,/m/1,1\n00a,v,/m/2,0\n00b,v,/m/1,0.0\n00c,v,/m/2,1\n",
        "metadata/classes.csv": '/m/1,"Cat, domestic"\n/m/2,Dog\n',
        "data/00a.jpg": ("Cat, domestic",), "data/00b.jpg": ("",), "data/00c.jpg": ("Dog",),
    },
    "Tiny ImageNet": {
        "train/n01/images/n01_0.JPEG": ("n01",), "train/n02/images/n02_0.JPEG": ("n02",),
        "train/n01/n01_boxes.txt": "n01_0.JPEG\t0\t1\t9\t9\n", "words.txt": "n01\tcat\n",
        "val/val_annotations.txt": "val_0.JPEG\tn02\t0\t1\t9\t9\n",
        "val/images/val_0.JPEG": ("n02",), "test/images/test_0.JPEG": ("",),
    },
    "MVTec": {
        "train/good/0.png": ("good",), "test/crack/0.png": ("crack",), "test/cut/0.png": ("cut",),
        "ground_truth/crack/0_mask.png": "", "ground_truth/cut/0/000.png": "",
    },
    "labels.csv beside sites": SITES | {
        "labels.csv": "path,label\nsite_a/1.jpg,cat\nsite_a/2.jpg,dog\nsite_b/3.jpg,cat\n",
        "site_b/4.jpg": ("",),
    },
    "a list beside sites": SITES | {"labels.txt": "1.jpg cat\n2.jpg dog\n3.jpg cat\n"},
    "class numbers beside classes": {
        "labels.csv": "path,label\ncat/1.jpg,0\ndog/1.jpg,1\n",
        "cat/1.jpg": ("cat",), "dog/1.jpg": ("dog",),
    },
    "classes named like annotation directories": {
        "image/1.png": ("image",), "label/1.png": ("label",), "bottle/1.png": ("bottle",),
    },
    "a table that omits a directory named mask": {
        "metadata.csv": "file_name,label\n1.jpg,x\n2.jpg,y\n",
        "with_mask/1.jpg": ("x",), "bare/2.jpg": ("y",),
    },
    "YOLO with a neighbour": {
        "data.yaml": "path: /content/pets\ntrain: images/train\nnames: [cat]\n",
        "pets/images/train/1.jpg": ("cat",), "pets/labels/train/1.txt": f"0{BOX}",
        "pets/images/test/1.jpg": ("cat",), "pets/labels/test/1.txt": f"0{BOX}",
        "cars/images/train/1.jpg": ("0",), "cars/labels/train/1.txt": f"0{BOX}",
    },
    "two YOLO files": {
        "pets.yaml": "train: pets.txt\nnames: [cat]\n", "pets.txt": "./pets/images/1.jpg\n",
        "cars.yaml": "train: [../cars/images]\nnames: [bus]\n",
        "pets/images/1.jpg": ("cat",), "pets/labels/1.txt": f"0{BOX}",
        "cars/images/1.jpg": ("bus",), "cars/labels/1.txt": f"0{BOX}",
    },
}  # fmt: skip


def write_dataset(directory, name):
    files, labels = split_files_and_labels(DATASETS[name])
    return write_files(directory, files), labels


@pytest.mark.parametrize("name", DATASETS)
def test_exports_yield_expected_labels(tmp_path, name):
    directory, labels = write_dataset(tmp_path / "in", name)
    assert read_labels(directory) == labels
    write_files(tmp_path, {"in.zip": build_zip(split_files_and_labels(DATASETS[name])[0])})
    assert read_labels(tmp_path / "in.zip") == labels


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("CVAT", "job.xml"),
        ("Label Studio JSON", "project-1.json"),
        ("FiftyOne samples", "samples.json"),
        ("Open Images", "labels/classifications.csv"),
    ],
)
def test_annotation_file_is_accepted_as_input(tmp_path, name, entry):
    _, labels = write_dataset(tmp_path, name)
    assert read_labels(tmp_path / entry) == labels


@pytest.mark.parametrize(
    "text",
    [
        "a b.jpg hot dog\r\n\r\nc.jpg cat\r\n",
        "\ufeffa b.jpg;hot dog\nc.jpg;cat",
        "hot dog\ta b.jpg\ncat\tc.jpg\n",
        '"a b.jpg",1,2,3,4,hot dog\nc.jpg,1,2,3,4,cat\n',
    ],
)
def test_headerless_lists_are_read(tmp_path, text):
    write_files(tmp_path, {"list.txt": text, "a b.jpg": None, "c.jpg": None})
    assert read_labels(tmp_path / "list.txt") == {"a b.jpg": "hot dog", "c.jpg": "cat"}


def test_server_paths_resolve_in_image_folder(tmp_path):
    write_files(tmp_path, {"e.csv": "kind,image\nCat,/data/upload/1/a.jpg\n", "m/a.jpg": None})
    options = {"label_column": "kind", "image_folder": str(tmp_path / "m")}
    assert read_labels(tmp_path / "e.csv", **options) == {"m/a.jpg": "Cat"}


def test_voc_splits_come_from_image_sets(tmp_path):
    files = {f"ImageSets/Main/{n}.txt": text for n, text in [("trainval", "a\nb"), ("val", "b")]}
    files |= {"Annotations/a.xml": build_voc("x"), "JPEGImages/a.jpg": "", "JPEGImages/b.jpg": ""}
    expected = {"JPEGImages/a.jpg": "trainval", "JPEGImages/b.jpg": "val"}
    assert read_splits(write_files(tmp_path, files)) == expected


def test_yolo_file_as_input_selects_only_its_images(tmp_path):
    write_dataset(tmp_path, "two YOLO files")
    assert read_labels(tmp_path / "cars.yaml") == {"cars/images/1.jpg": "bus"}
    write_files(tmp_path, {"cfg/c.yaml": "path: ../cars\nval: images\nnames: [van]\n"})
    assert read_labels(tmp_path / "cfg/c.yaml") == {"cars/images/1.jpg": "van"}


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("a.jpg,cat,indoor\n", "column_2"),
        ([build_task("a.jpg", ("pet", {"choices": ["cat"]}), ("v", {"choices": ["z"]}))], "pet"),
        ("annotation_id,annotator,image,pet,view\n1,1,a.jpg,cat,top\n", "pet"),
    ],
)
def test_label_column_advice_works(tmp_path, content, column):
    write_files(tmp_path, {"export": content, "a.jpg": None})
    with pytest.raises(SynvisError, match=column) as error:
        read_labels(tmp_path / "export")
    assert "--label-column" in str(error.value)
    assert read_labels(tmp_path / "export", label_column=column) == {"a.jpg": "cat"}


@pytest.mark.parametrize(
    "files",
    [
        {"via.json": {"regions": {"first.jpg1": {"filename": "first.jpg"}}}},
        {"export.xml": '<dataset><image file="first.jpg"><label>cat</label></image></dataset>'},
        {"labels.txt": "first cat\n"},
        {"imagelabels.mat": "\0"},
        {"label_2/first.txt": "Car 0 0 1.5\n"},
        {"images/first.json": {"shapes": [{"label": "cat"}]}},
    ],
)
def test_unread_annotations_raise_with_working_advice(tmp_path, files):
    write_files(tmp_path, files | {"images/first.jpg": None})
    with pytest.raises(SynvisError, match=f"{min(files)} in .*path,label.*directory-labels"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, format="directory-labels")["images/first.jpg"] == ""
    write_files(tmp_path, {"converted.csv": "path,label\nimages/first.jpg,cat\n"})
    assert read_labels(tmp_path / "converted.csv") == {"images/first.jpg": "cat"}


def test_documents_and_split_lists_do_not_raise(tmp_path):
    files = dict.fromkeys(["README.txt", "LICENSE.txt", "credits.txt"], "first.jpg, CC BY\n")
    write_files(tmp_path, files | {"train.txt": "first.jpg\n", "first.jpg": None})
    assert read_labels(tmp_path)["first.jpg"] == ""


def test_unused_table_beside_directories_is_reported(tmp_path):
    write_files(tmp_path, dict.fromkeys(SITES) | {"guess.csv": "path,label\nsite_a/1.jpg,cat\n"})
    assert "guess.csv are not used" in str(read_corpus(tmp_path).sources[0].diagnostics.hints)
    assert read_labels(tmp_path / "guess.csv") == {"site_a/1.jpg": "cat"}


def test_format_selects_the_reader(tmp_path):
    write_dataset(tmp_path, "class directories with boxes")
    write_files(tmp_path, {"c.json": build_coco({"dog/1.jpg": ["cat"]})})
    assert read_labels(tmp_path, format="pascal-voc") == {"cat/1.jpg": "head", "dog/1.jpg": ""}
    assert read_labels(tmp_path, format="COCO")["dog/1.jpg"] == "cat"
    with pytest.raises(SynvisError, match="no files in that format"):
        read_labels(tmp_path, format="cvat")
    with pytest.raises(SynvisError, match=r"unknown; choose from .*label-studio"):
        read_labels(tmp_path, format="studio")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', "declares the entity e"),
        (f"<annotation>{'<a>' * 100}{'</a>' * 100}</annotation>", "nesting limit of 100"),
        ("<annotation><object>", "cannot be read as XML"),
        ('<!DOCTYPE a [<!ENTITY e "x">]><annotation/>'.encode("utf-16"), "declares the entity e"),
        ("<annotation><object><class>cat</class></object></annotation>", "without a <name>"),
    ],
)
def test_invalid_xml_raises(tmp_path, text, message):
    with pytest.raises(SynvisError, match=f"a.xml.*{message}"):
        read_labels(write_files(tmp_path, {"a.xml": text, "a.jpg": None}))


def test_xml_children_are_complete_across_chunks(monkeypatch):
    monkeypatch.setattr(xml_files, "_CHUNK_BYTES", 7)
    content = f"<r>{''.join(f'<a><b>{n}</b></a>' for n in range(20))}</r>".encode()
    texts = [child.findtext("b") for child in xml_files.iterate_children(content, "r.xml")]
    assert texts == list(map(json.dumps, range(20)))


def test_label_file_with_unknown_column_raises_beside_directories(tmp_path):
    text = "path,animal\nsite_a/1.jpg,cat\nsite_a/2.jpg,dog\nsite_b/3.jpg,cat\n"
    write_files(tmp_path, dict.fromkeys(SITES) | {"labels.csv": text})
    with pytest.raises(SynvisError, match=r"--label-column takes labels from labels\.csv"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, label_column="animal") == split_files_and_labels(SITES)[1]


@pytest.mark.parametrize("suffix", ["", ",", ",]", "] x", ' {"path": "a.jpg"}]'])
def test_malformed_json_array_raises(tmp_path, suffix):
    write_files(tmp_path, {"m.json": '[{"path": "a.jpg"}' + suffix})
    with pytest.raises(SynvisError, match="not JSON"):
        read_labels(tmp_path / "m.json")


@pytest.mark.parametrize("chunk_size", [1, 7, 64])
def test_json_items_are_complete_across_chunks(monkeypatch, chunk_size):
    monkeypatch.setattr(json_arrays, "_CHUNK_BYTES", chunk_size)
    monkeypatch.setattr(json_arrays, "HEAD_BYTES", 10)
    items = [{"a": "é東]," * n, "b": [n, {}]} for n in range(30)] + [12345]
    content = json.dumps(items, indent=1, ensure_ascii=False).encode("utf-8-sig")
    assert list(json_arrays.iterate_items(io.BytesIO(content).read, "a.json")) == items
    invalid = content.replace(b"12345", b"?")
    line_number = invalid.count(b"\n", 0, invalid.index(b"?")) + 1
    with pytest.raises(SynvisError, match=f"not JSON.*line {line_number}"):
        list(json_arrays.iterate_items(io.BytesIO(invalid).read, "a.json"))


def test_uploads_that_match_one_file_raise(tmp_path):
    tasks = [build_task(f"/data/upload/1/{n}a1b2c3d-a.jpg") for n in range(2)]
    with pytest.raises(SynvisError, match=r"both match a\.jpg"):
        read_labels(write_files(tmp_path, {"p.json": tasks, "a.jpg": None}))
