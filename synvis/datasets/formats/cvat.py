"""CVAT's "XML for images". An image's labels are those of its tags and shapes."""

import re
from collections.abc import Iterator

from synvis.datasets.paths import splits
from synvis.datasets.reader import DatasetReader, RawFile, Stage
from synvis.errors import SynvisError
from synvis.store import xml_files
from synvis.store.records import Record

_START_PATTERN = re.compile(
    rb"[^<]{0,20}(<!--.*?-->\s*|<[?!](?!--)[^<]*)*+<annotations[\s>]", re.DOTALL
)


class CvatReader(DatasetReader[RawFile, Iterator[Record]]):
    name = "CVAT"
    stage = Stage.CONTENT
    overrides_directories = True

    def detect_format(self, files: RawFile) -> bool:
        return bool(_START_PATTERN.match(files.content[:4096]))

    def read_rows(self, files: RawFile) -> Iterator[Record]:
        for element in xml_files.iterate_children(files.content, files.location):
            tag = element.tag.rpartition("}")[2]
            if tag == "track":
                message = f'{files.location} has video tracks; export it as "CVAT for images"'
                raise SynvisError(message)
            if tag == "image":
                subset = element.get("subset", "")
                yield {
                    "uri": element.get("name"),
                    "label": [
                        label
                        for shape in element
                        if (label := shape.get("label")) and shape.get("outside") != "1"
                    ],
                    "split": subset if splits.find_split(subset) else None,
                }
