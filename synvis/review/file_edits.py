"""Edits decisions.csv, preserving manual lines and layout, and writing only what changes."""

import codecs
import csv
import io
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from synvis.errors import SynvisError
from synvis.review.decisions import COLUMNS, Decision, DecisionsFile, require_size_limit
from synvis.store import storage
from synvis.store.spreadsheet import escape_formulas

# A signal can interrupt a long write, so longer additions replace the file atomically.
_MAX_APPEND_BYTES = 64 << 10


class FileEdit(NamedTuple):
    """Replaces the text lines from the index `start` with `lines`."""

    start: int
    lines: list[str]
    decisions: list[Decision]  # those that the edit appends or moves, with their new line numbers


def _format_csv_lines(rows: Sequence[Sequence[str]], separator: str) -> list[str]:
    """Return the text lines of `rows`. A row has several if a cell contains a newline."""
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator).writerows(rows)
    text.seek(0)
    return list(text)


def append_decisions(file: DecisionsFile, decisions: Sequence[Decision]) -> FileEdit:
    """Append `decisions` to `file`, and any of COLUMNS that it lacks to its header."""
    start, columns = len(file.lines), file.columns
    if missing_columns := [column for column in COLUMNS if column not in columns]:
        lines, start = file.lines.copy(), file.header_index
        lines[start] = file.separator.join([lines[start].rstrip("\r\n"), *missing_columns]) + "\r\n"
        file, columns = file._replace(lines=lines), columns + missing_columns
    if not file.lines[-1].endswith(("\r", "\n")):
        start = min(start, len(file.lines) - 1)
    old_lines = [line if line[-1] in "\r\n" else f"{line}\r\n" for line in file.lines[start:]]
    rows = [
        [
            escape_formulas(cell) if name in COLUMNS and (cell := getattr(decision, name)) else ""
            for name in columns
        ]
        for decision in decisions
    ]
    new_lines = _format_csv_lines(rows, file.separator)
    appended = [decision for decision, _ in file.iter_rows(new_lines, len(file.lines))]
    return FileEdit(start, old_lines + new_lines, appended)


def remove_decisions(file: DecisionsFile, line_numbers: Collection[int]) -> FileEdit:
    """Remove from `file` the decisions that start at `line_numbers`."""
    start = min(line_numbers) - 1
    lines, moved, position, removed_count = list[str](), [], start, 0
    for decision, end in file.iter_rows(file.lines[start:], start):
        if decision.line in line_numbers:
            lines += file.lines[position : decision.line - 1]
            position, removed_count = end, removed_count + end - decision.line + 1
        else:
            moved.append(Decision(*decision[:4], decision.line - removed_count))
    return FileEdit(start, lines + file.lines[position:], moved)


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(lines).encode()


def _append_bytes(path: str, content: bytes) -> None:
    """Append `content` to the file at `path`. After an error, the file is as it was."""
    with open(path, "ab", buffering=0) as stream:
        size = stream.tell()
        try:
            while content:
                content = content[stream.write(content) :]
        except OSError:
            stream.truncate(size)
            raise


class DecisionsWriter:
    """Writes edits of `file`, which was read from `stored_file`, as UTF-8 with a byte order mark.

    Without the mark, Excel misreads UTF-8.
    """

    def __init__(self, file: DecisionsFile, stored_file: storage.File | None) -> None:
        self.file, self._size = file, len(codecs.BOM_UTF8) + len(_encode_lines(file.lines))
        # Whether the stored bytes are those that this class would write, so that offsets hold.
        self._is_canonical = False
        if stored_file and stored_file.size == self._size:
            with storage.open_file(file.location) as stream:
                self._is_canonical = stream.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8

    def write_edit(self, edit: FileEdit) -> int:
        """Write `edit`, in place if it only appends or truncates. Return the size of the file."""
        removed, added = _encode_lines(self.file.lines[edit.start :]), _encode_lines(edit.lines)
        location, size = self.file.location, self._size - len(removed) + len(added)
        require_size_limit(location, size)
        is_editable_in_place = self._is_canonical and not storage.is_remote(location)
        try:
            if is_editable_in_place and not added:
                os.truncate(location, size)
            elif is_editable_in_place and not removed and len(added) <= _MAX_APPEND_BYTES:
                _append_bytes(location, added)
            else:
                content = codecs.BOM_UTF8 + _encode_lines(self.file.lines[: edit.start]) + added
                storage.write_bytes(storage.resolve_links(location), content)
        except OSError as error:
            raise SynvisError(f"cannot write {location}: {error.strerror or error}") from error
        self.file.lines[edit.start :] = edit.lines
        self._size, self._is_canonical = size, True
        return size
