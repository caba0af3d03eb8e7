"""The input settings that `extract` and `run` share."""

import dataclasses
import os
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from tyro.conf import UseAppendAction, arg

from synvis.errors import reject_unused_settings, require

if TYPE_CHECKING:
    Inputs = str | tuple[str, ...] | None
else:  # the parser's representation: one tuple of values per --input
    Inputs = Annotated[tuple[tuple[str, ...], ...], UseAppendAction, arg(metavar="[NAME=]SRC")]


def _flatten_inputs(value: Any) -> list[str]:
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    return [text for item in value or () for text in _flatten_inputs(item or "")]


@dataclass(frozen=True)
class InputSettings:
    REPEATABLE: ClassVar = ("input",)

    input: Inputs = ()
    """A directory, table, archive or pattern; local, s3:// or gs://. Default: a small sample."""
    _: KW_ONLY
    append: bool = False
    """Add --input to the inputs of --output. Options that are not given keep their last values."""
    format: str | None = None
    """The input's format, such as coco, pascal-voc or directory-labels. Default: detected."""
    uri_column: str | None = None
    """The input's column of paths or image bytes, if not detected."""
    label_column: str | None = None
    """The column of labels, or the field in each image's sidecar file, if not detected."""
    hashtags: bool = False
    """The labels are the hashtags in the label column, or in the captions."""
    label_separator: str | None = None
    """The separator of the labels in a cell: space, none, or any text. Default: detected."""
    literal_labels: tuple[str, ...] = ()
    """Class names such as None or NA, which in a text table otherwise mean no label."""
    label_depth: int | None = None
    """Which directory is the label: 1 is the first below the input, -1 the image's parent."""
    image_folder: str | None = None
    """The base directory of a table's relative paths. Default: the table's directory."""
    keep_columns: tuple[str, ...] = ()
    """Columns of the input to copy into images/."""
    dry_run: bool = False
    """Print a summary of the input and estimates of time and disk space, and write nothing."""

    def __post_init__(self) -> None:
        inputs = _flatten_inputs(self.input)
        require(all(inputs), "--input cannot be empty")
        object.__setattr__(self, "input", tuple(inputs) if inputs[1:] else next(iter(inputs), None))
        require(
            self.label_depth != 0, "--label-depth cannot be 0: it counts from 1, or back from -1"
        )
        require(self.label_separator != "", "--label-separator cannot be empty")
        reject_unused_settings(
            self, self.label_depth, "with --label-depth", "label_column", "hashtags"
        )
        column_names = {name.casefold() for name in self.keep_columns}
        require(len(column_names) == len(self.keep_columns), "--keep-columns names a column twice")

    def list_inputs(self) -> list[str]:
        """Return the `input` arguments as a flat list."""
        return _flatten_inputs(self.input)

    def get_input_settings(self) -> dict[str, Any]:
        """Return the fields that `InputSettings` defines, by name."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(InputSettings)}
