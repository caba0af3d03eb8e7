"""Generated datasets in each main input format, for listing.py.

Images are hard links to one-pixel JPEGs, since listing opens only a sample. Per-image metadata
files with the same labels are hard links too.
"""

import functools
import io
import json
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

LABEL_COUNT, TAGS_PER_POST = 8500, 5
_BOX = {"xmin": 48, "ymin": 240, "xmax": 195, "ymax": 371}
_TIMESTAMP = "2024-05-01T10:15:30.123456Z"


@functools.cache
def _encode_image() -> bytes:
    Image.new("L", (1, 1)).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


class Dataset(NamedTuple):
    directory: Path
    row_count: int
    labels_per_image: int

    def iterate_images(self) -> Iterator[tuple[int, str, tuple[str, ...]]]:
        """Yield the id, file stem and labels of each image."""
        for index in range(self.row_count // self.labels_per_image):
            numbers = range(index, index + self.labels_per_image)
            image_id = 50_000_000_000 + index
            yield image_id, f"img_{image_id}", tuple(f"tag{n % LABEL_COUNT}" for n in numbers)

    def link_files(self, pattern: str, encode: Callable[[tuple[str, ...]], str | bytes]) -> None:
        """Create a file per image at the formatted `pattern`, with `encode(labels)` as content."""
        original_by_labels: dict[tuple[str, ...], str] = {}
        create_directory = functools.cache(functools.partial(os.makedirs, exist_ok=True))
        for image_id, stem, labels in self.iterate_images():
            split = "val" if image_id % 10 == 3 else "train"
            path = pattern.format(id=image_id, stem=stem, label=labels[0], split=split)
            create_directory((path := f"{self.directory}/{path}").rpartition("/")[0])
            if labels in original_by_labels:
                os.link(original_by_labels[labels], path)
            else:
                content, original_by_labels[labels] = encode(labels), path
                Path(path).write_bytes(content.encode() if isinstance(content, str) else content)

    def link_images(self, pattern: str) -> None:
        self.link_files(pattern, lambda _: _encode_image())

    def link_shared_images(self, name: str = "images") -> None:
        """Create a symlink `name` to the directory of images that several formats share."""
        shared_directory = self.directory.with_name("shared-images")
        if not shared_directory.exists():
            self._replace(directory=shared_directory).link_images("{stem}.jpg")
        (self.directory / name).symlink_to(shared_directory)

    def write_lines(self, name: str, start: str, lines: Iterable[str], end: str = "") -> None:
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.directory / name).open("w") as file:
            file.write(start)
            file.writelines(f"{line}\n" for line in lines)
            file.write(end)

    def write_json_items(self, name: str, start: str, items: Iterable[Any], end: str) -> None:
        lines = ("," * bool(index) + json.dumps(item) for index, item in enumerate(items))
        self.write_lines(name, start, lines, end)


def _format_caption(labels: Iterable[str]) -> str:
    return "what a day " + " ".join(f"#{label}" for label in labels)


def write_directories(dataset: Dataset) -> None:
    dataset._replace(labels_per_image=1).link_images("{split}/{label}/{stem}.jpg")


def write_manifest(dataset: Dataset) -> None:
    dataset.link_shared_images()
    images = dataset.iterate_images()
    lines = (f"images/{stem}.jpg,{label}" for _, stem, labels in images for label in labels)
    dataset.write_lines("rows.csv", "path,label\n", lines)


def write_zip(dataset: Dataset) -> None:
    with zipfile.ZipFile(dataset.directory / "all.zip", "w") as archive:
        for _, stem, labels in dataset._replace(labels_per_image=1).iterate_images():
            archive.writestr(f"{labels[0]}/{stem}.jpg", _encode_image())


def write_caption_tar(dataset: Dataset) -> None:
    with tarfile.open(dataset.directory / "posts.tar", "w") as tar:
        for _, stem, labels in dataset._replace(labels_per_image=TAGS_PER_POST).iterate_images():
            for suffix, content in (
                ("jpg", _encode_image()),
                ("txt", _format_caption(labels).encode()),
            ):
                (member := tarfile.TarInfo(f"{stem}.{suffix}")).size = len(content)
                tar.addfile(member, io.BytesIO(content))


def write_voc(dataset: Dataset) -> None:
    def encode(labels: tuple[str, ...]) -> str:
        box = "".join(f"\t\t\t<{name}>{value}</{name}>\n" for name, value in _BOX.items())
        objects = "".join(
            f"\t<object>\n\t\t<name>{label}</name>\n\t\t<pose>Unspecified</pose>\n"
            "\t\t<truncated>0</truncated>\n\t\t<difficult>0</difficult>\n"
            f"\t\t<bndbox>\n{box}\t\t</bndbox>\n\t</object>\n"
            for label in labels
        )
        return (
            "<annotation>\n\t<folder>images</folder>\n\t<filename>000001.jpg</filename>\n"
            "\t<source>\n\t\t<database>Unknown</database>\n\t</source>\n\t<size>\n"
            "\t\t<width>500</width>\n\t\t<height>375</height>\n\t\t<depth>3</depth>\n\t</size>\n"
            f"\t<segmented>0</segmented>\n{objects}</annotation>\n"
        )

    dataset.link_shared_images("JPEGImages")
    dataset.link_files("Annotations/{stem}.xml", encode)


def write_cvat(dataset: Dataset) -> None:
    dataset.link_shared_images()
    box = 'source="manual" occluded="0" xtl="48.10" ytl="240.25" xbr="195.50" ybr="371.75"'
    lines = (
        f'  <image id="{image_id}" name="{stem}.jpg" width="500" height="375">\n'
        + "".join(f'    <box label="{label}" {box} z_order="0">\n    </box>\n' for label in labels)
        + "  </image>"
        for image_id, stem, labels in dataset.iterate_images()
    )
    dataset.write_lines("annotations.xml", "<annotations>\n", lines, "</annotations>")


def write_label_studio(dataset: Dataset) -> None:
    dataset.link_shared_images()
    times = {"created_at": _TIMESTAMP, "updated_at": _TIMESTAMP}
    result = {"id": "aB3dE5gH7j", "from_name": "choice", "to_name": "image", "type": "choices"}
    annotation = times | {"completed_by": 1, "was_cancelled": False, "ground_truth": False}
    annotation |= {"lead_time": 4.321, "prediction": {}, "result_count": 0, "project": 1}
    tasks = (
        {
            "id": image_id,
            "annotations": [annotation | {"result": [result | {"value": {"choices": labels}}]}],
            "file_upload": f"0a1b2c3d-{stem}.jpg", "drafts": [], "predictions": [], "meta": {},
            "data": {"image": f"/data/upload/1/0a1b2c3d-{stem}.jpg"},
            "total_annotations": 1, "project": 1, **times,
        }
        for image_id, stem, labels in dataset.iterate_images()
    )  # fmt: skip
    dataset.write_json_items("project-1.json", "[", tasks, "]")


def write_fiftyone(dataset: Dataset) -> None:
    dataset.link_shared_images("data")
    object_id = {"$oid": "6632157a0c1e2f3a4b5c6d7e"}
    detection = {"_id": object_id, "_cls": "Detection", "attributes": {}, "tags": []}
    detection |= {"bounding_box": [0.096, 0.64, 0.294, 0.349]}
    samples = (
        {
            "_id": object_id, "filepath": f"data/{stem}.jpg", "tags": ["train"], "metadata": None,
            "_media_type": "image", "_rand": 0.9993, "_dataset_id": object_id,
            "ground_truth": {
                "_cls": "Detections",
                "detections": [detection | {"label": label} for label in labels],
            },
        }
        for _, stem, labels in dataset.iterate_images()
    )  # fmt: skip
    dataset.write_json_items("samples.json", '{"samples": [', samples, "]}")


def write_open_images(dataset: Dataset) -> None:
    dataset.link_shared_images()
    names = (f"/m/tag{number},Class {number}" for number in range(LABEL_COUNT))
    dataset.write_lines("class-descriptions.csv", "", names)
    images = dataset.iterate_images()
    lines = (f"{stem},verification,/m/{label},1" for _, stem, labels in images for label in labels)
    dataset.write_lines("imagelabels.csv", "ImageID,Source,LabelName,Confidence\n", lines)


def write_image_list(dataset: Dataset) -> None:
    dataset.link_shared_images()
    images = dataset.iterate_images()
    lines = (f"{stem}.jpg {label}" for _, stem, labels in images for label in labels)
    dataset.write_lines("labels.txt", "", lines)


def write_exiftool(dataset: Dataset) -> None:
    dataset.link_shared_images()
    lines = (
        f'./images/{stem}.jpg,{stem}.jpg,2024:05:01 10:15:30,4000x3000,"{", ".join(labels)}"'
        for _, stem, labels in dataset.iterate_images()
    )
    dataset.write_lines("out.csv", "SourceFile,FileName,CreateDate,ImageSize,Keywords\n", lines)


def write_instagram(dataset: Dataset) -> None:
    dataset.link_shared_images("media")
    item = {"creation_timestamp": 1714558530, "cross_post_source": {"source_app": "FB"}}
    item |= {"media_metadata": {"photo_metadata": {"exif_data": [{"source_type": "library"}]}}}
    posts = (
        {"media": [item | {"uri": f"media/{stem}.jpg", "title": _format_caption(labels)}]}
        for _, stem, labels in dataset.iterate_images()
    )
    dataset.write_json_items("your_instagram_activity/media/posts_1.json", "[", posts, "]")


def write_takeout(dataset: Dataset) -> None:
    time = {"timestamp": "1714558530", "formatted": "May 1, 2024, 10:15:30 AM UTC"}
    position = dict.fromkeys(("latitude", "longitude", "altitude", "latitudeSpan"), 0.0)
    record = {"title": "1.jpg", "imageViews": "3", "creationTime": time, "photoTakenTime": time}
    record |= {"geoData": position, "googlePhotosOrigin": {"mobileUpload": {"deviceType": "PHONE"}}}
    dataset.link_images("Takeout/Google Photos/Trip/{stem}.jpg")
    dataset.link_files(
        "Takeout/Google Photos/Trip/{stem}.jpg.supplemental-metadata.json",
        lambda labels: json.dumps(record | {"description": _format_caption(labels)}, indent=2),
    )


def write_flickr(dataset: Dataset) -> None:
    record = {"id": "1", "name": "img", "description": "", "count_views": "3", "geo": []}
    record |= {"date_taken": "2024-05-01 10:15:30", "license": "All Rights Reserved"}
    record |= {"albums": [], "groups": [], "people": [], "comments": [], "privacy": "public"}
    dataset.link_shared_images()
    dataset.link_files(
        "account/photo_{id}.json",
        lambda labels: json.dumps(record | {"tags": [{"tag": tag} for tag in labels]}, indent=4),
    )


def write_tag_files(dataset: Dataset) -> None:
    dataset.link_images("{stem}.jpg")
    dataset.link_files("{stem}.txt", ", ".join)


def _encode_xmp(labels: tuple[str, ...]) -> bytes:
    items = "".join(f"     <rdf:li>{label}</rdf:li>\n" for label in labels)
    return (
        '<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>\n<x:xmpmeta xmlns:x="adobe:ns:meta/">\n'
        ' <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">\n'
        '  <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"\n'
        '   xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="3">\n'
        f"   <dc:subject>\n    <rdf:Bag>\n{items}    </rdf:Bag>\n   </dc:subject>\n"
        '  </rdf:Description>\n </rdf:RDF>\n</x:xmpmeta>\n<?xpacket end="w"?>'
    ).encode()


def write_xmp_sidecars(dataset: Dataset) -> None:
    dataset.link_images("{stem}.jpg")
    dataset.link_files("{stem}.xmp", _encode_xmp)


def write_embedded_keywords(dataset: Dataset) -> None:
    from PIL import Image

    def encode(labels: tuple[str, ...]) -> bytes:
        Image.new("RGB", (8, 8)).save(buffer := io.BytesIO(), "JPEG", xmp=_encode_xmp(labels))
        return buffer.getvalue()

    dataset.link_files("{stem}.jpg", encode)


# The writer, the input's path within its directory, and the options.
FORMATS: dict[str, tuple[Callable[[Dataset], None], str, list[str]]] = {
    "directories": (write_directories, "", []),
    "manifest": (write_manifest, "rows.csv", []),
    "zip": (write_zip, "all.zip", []),
    "caption-tar": (write_caption_tar, "posts.tar", ["--hashtags"]),
    "voc": (write_voc, "", []),
    "cvat": (write_cvat, "", []),
    "label-studio": (write_label_studio, "", []),
    "fiftyone": (write_fiftyone, "", []),
    "open-images": (write_open_images, "", []),
    "image-list": (write_image_list, "", []),
    "exiftool": (write_exiftool, "", []),
    "instagram": (write_instagram, "", []),
    "takeout": (write_takeout, "", ["--hashtags"]),
    "flickr": (write_flickr, "", []),
    "tag-files": (write_tag_files, "", ["--label-column", "txt"]),
    "xmp": (write_xmp_sidecars, "", []),
    "embedded-keywords": (write_embedded_keywords, "", ["--label-column", "keywords"]),
}
