"""Open Images' tables of labels or boxes. A row with Confidence 0 states that a label is absent."""

import csv
import re
from collections import Counter
from collections.abc import Iterator

from synvis.datasets.reader import DatasetReader, RecordFile, Stage
from synvis.errors import SynvisError
from synvis.store import records
from synvis.store.records import Record

_DESCRIPTIONS_PATTERN = r"(class[-_]descriptions[^/]*|(^|/)classes)\.csv$"
_ID_PREFIXES, _PROBE_LINES = ("/m/", "/g/"), 100


def _read_display_names(file: RecordFile) -> dict[str, str]:
    """Map class ids to display names. A name that several classes share gets the id appended."""
    names = {}
    for location, content in file.read_related_files(_DESCRIPTIONS_PATTERN):
        lines = records.decode_utf8(content, location).splitlines()
        separator = max(",;\t", key="".join(lines[:_PROBE_LINES]).count)
        for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
            if len(cells) > 1:
                class_id, name = cells[1::-1] if cells[1].startswith(_ID_PREFIXES) else cells[:2]
                names[class_id.strip()] = name.strip()
    counts = Counter(names.values())
    return {
        class_id: name if counts[name] == 1 else f"{name} ({class_id})"
        for class_id, name in names.items()
    }


class OpenImagesReader(DatasetReader[RecordFile, Iterator[Record]]):
    name = "Open Images"
    stage = Stage.RECORDS
    overrides_directories = True

    def detect_format(self, files: RecordFile) -> bool:
        names = files.sample[0] if files.sample else ()
        self._columns = {re.sub(r"[ _]", "", name.lower()): name for name in names}
        return {"imageid", "labelname"} <= self._columns.keys()

    def read_rows(self, files: RecordFile) -> Iterator[Record]:
        names, diagnostics = _read_display_names(files), files.context.diagnostics
        id_column, label_column = self._columns["imageid"], self._columns["labelname"]
        confidence_column = self._columns.get("confidence", "confidence")
        has_paths = any(name in self._columns for name in ("uri", "path", "filename", "filepath"))
        for record in files.records:
            confidence, label = record.get(confidence_column), record.get(label_column)
            try:
                is_absent = confidence is not None and float(confidence) == 0
            except ValueError, TypeError:
                message = f"{files.location}: {confidence_column} {confidence!r} is not a number"
                raise SynvisError(message) from None
            if is_absent:
                diagnostics.excluded_counts["labels with confidence 0, which are absent"] += 1
            record[label_column] = [] if is_absent else [names.get(str(label), label)]
            record.setdefault("label", record[label_column])
            if not has_paths:
                record["uri"] = record.get(id_column)
            yield record
