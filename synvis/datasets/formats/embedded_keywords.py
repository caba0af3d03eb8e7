"""XMP and IPTC keywords in the images' headers, which are read only for --label-column keywords."""

import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from synvis.datasets import rows
from synvis.datasets.fetch import fetch_rows
from synvis.datasets.labels import image_records, label_cells, xmp
from synvis.datasets.reader import DatasetReader, FileSet, Stage
from synvis.datasets.source import ListingDiagnostics
from synvis.errors import ImageError
from synvis.store import storage

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF")
_JPEG_XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
_IPTC_CHARACTER_SET, _IPTC_KEYWORDS, _IPTC_UTF8 = (1, 90), (2, 25), b"\x1b%G"


def _find_jpeg_packet(file: BinaryIO) -> bytes | None:
    """Return the XMP packet if `file` is a JPEG, which is faster than `Image.open`."""
    if file.read(2) != b"\xff\xd8":
        return None
    while b"\xff\xe0" <= (header := file.read(4)) < b"\xff\xf0":  # an application segment
        segment = file.read(max(int.from_bytes(header[2:]) - 2, 0))
        if segment.startswith(_JPEG_XMP_PREFIX):
            return segment.removeprefix(_JPEG_XMP_PREFIX)
    return None


def _read_keywords(file: BinaryIO) -> list[str]:
    """Return the XMP keywords of the image `file`, or else its IPTC keywords."""
    packet = _find_jpeg_packet(file)
    if packet and (keywords := xmp.parse_packet(packet).get("keywords")):
        return list(keywords)
    from PIL import Image, IptcImagePlugin

    with Image.open(file, formats=_FORMATS) as image:
        packet = image.info.get("xmp")
        if packet and (keywords := xmp.parse_packet(packet).get("keywords")):
            return list(keywords)
        fields = IptcImagePlugin.getiptcinfo(image) or {}
    values = fields.get(_IPTC_KEYWORDS) or []
    encoding = "utf-8" if fields.get(_IPTC_CHARACTER_SET) == _IPTC_UTF8 else "cp1252"
    return [
        value.decode(encoding, "backslashreplace")
        for value in (values if isinstance(values, list) else [values])
        if value
    ]


def _iterate_cells(images: pa.Table, diagnostics: ListingDiagnostics) -> Iterator[str | None]:
    """Yield the label cell of each of `images`. Of a local file, only the header is read."""
    from PIL import UnidentifiedImageError

    # Deferred because it is slow. It registers HEIF and sets Pillow's size limits.
    import synvis.images.decoding  # noqa: F401

    for batch in images.to_batches(4096):
        image_rows = rows.from_table(pa.table(batch))
        is_local = [not (row.container or storage.is_remote(row.uri)) for row in image_rows]
        contents = fetch_rows(list(itertools.compress(image_rows, np.logical_not(is_local))))
        for row, is_local_file in zip(image_rows, is_local, strict=True):
            keywords, data = [], None if is_local_file else next(contents)
            try:
                if not isinstance(data, ImageError):
                    with open(row.uri, "rb", 8192) if data is None else io.BytesIO(data) as file:
                        keywords = _read_keywords(file)
            except UnidentifiedImageError:  # a format without keywords, or a file for errors/
                pass
            except Exception as error:  # Pillow raises many types for corrupt metadata
                image_records.report_unreadable(diagnostics, "image headers", row.uri, error)
            yield label_cells.encode_labels(*keywords) if keywords else None


class EmbeddedKeywordReader(DatasetReader):
    """An XMP sidecar overrides its image's header. A table or JSON field overrides all headers."""

    name = "embedded keywords"
    stage = Stage.HEADERS

    def detect_format(self, files: FileSet) -> bool:
        source = files.context.source
        self._field = (source.label_column or "keywords" * self.is_selected_by(source)).casefold()
        return self._field in xmp.KEYWORD_FIELDS

    def read_rows(self, files: FileSet) -> pa.Table:
        table, diagnostics = files.table, files.context.diagnostics
        if "label_column" in diagnostics.options and xmp.SIDECAR_LAYOUT not in diagnostics.layouts:
            return table
        is_pending = files.is_image & np.asarray(table["error"].is_null())
        is_pending &= ~rows.match_regex(table["field"], f"^#?{self._field}$")
        images = table.filter(is_pending)
        cells = pa.array(_iterate_cells(images, diagnostics), pa.string())
        if cells.null_count == len(cells):
            return table
        diagnostics.options.add("label_column")
        diagnostics.layouts.add("labels in the images' headers")
        others = table.filter(~is_pending)
        is_document = rows.compute_document_mask(others) & np.asarray(pc.is_null(others["error"]))
        diagnostics.excluded_counts["files that are not images"] += int(is_document.sum())
        images = rows.assign_columns(images, label=cells, field=self._field)
        return rows.concat_tables([others.filter(~is_document), images])
