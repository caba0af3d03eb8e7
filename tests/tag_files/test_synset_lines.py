"""Titles, extra columns and invisible characters in tag files without a header."""

import pytest

from synvis.errors import SynvisError
from synvis.tag_files.synset_files import read_synsets, read_tag_counts

LINES = ["sofa,couch", "car,automobile", "sea,ocean", "dog,hound"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["Synonym report,", ",", *LINES], "may be a title"),
        (["Exported,2024-05-01", "", *LINES], "may be a title"),
        ([f"{line},checked" for line in LINES], "last cell.*checked"),
        ([f"{index},{line}" for index, line in enumerate(LINES)], "first cell"),
    ],
)
def test_title_or_extra_column_raises_with_working_advice(tmp_path, lines, message):
    (path := tmp_path / "synsets.csv").write_text("\n".join(lines))
    with pytest.raises(SynvisError, match=f"{message}.*# Format: synsets"):
        read_synsets(str(path))
    path.write_text("\n".join(["# Format: synsets", *lines]))
    assert any({"sofa", "couch"} <= set(synset) for synset in read_synsets(str(path)))


def test_empty_line_between_synsets_is_ignored(tmp_path):
    (path := tmp_path / "synsets.csv").write_text("\n".join([LINES[0], "", *LINES[1:]]))
    assert read_synsets(str(path)) == [line.split(",") for line in LINES]


def test_no_break_space_does_not_create_a_second_tag(tmp_path):
    (path := tmp_path / "tags.csv").write_text("tag,count\nblue sky,2\nblue\xa0sky,3\n")
    assert read_tag_counts(str(path)) == {"blue sky": 5}
