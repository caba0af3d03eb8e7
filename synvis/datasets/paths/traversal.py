"""Lists the files below a directory, excluding ignored files and synvis's outputs."""

from collections.abc import Callable, Iterable, Iterator

from synvis.datasets import rows
from synvis.store import storage
from synvis.store.manifest import EXPORT_RECORD, SIDECAR_SUFFIX, ArtifactManifest
from synvis.store.runs import CLAIM_PATH

_RUN_FILES = ("/report.html", "/run.json", "/decisions.csv")  # next to a run's job directories
_NEVER_GENERATED_SUFFIXES = (".jpg", ".png", ".JPEG", ".xml", ".xmp")


def _is_export(directory: str, is_file: Callable[[str], bool]) -> bool:
    """Return whether `directory` is an export. It is not if all exported files were deleted."""
    if not is_file(storage.join(directory, EXPORT_RECORD)):
        return False
    paths = ArtifactManifest.read_export_directory(directory).get_recorded_paths()
    return not paths or any(is_file(storage.join(directory, path)) for path in paths)


def is_skipped(directory: str, is_file: Callable[[str], bool], output_directory: str) -> bool:
    """Return whether `directory` is ignored, an export, `output_directory` or a job's output."""
    return (
        directory == output_directory
        or rows.is_ignored_directory(storage.get_basename(directory))
        or is_file(storage.join(directory, CLAIM_PATH))
        or _is_export(directory, is_file)
    )


def exclude_generated_files(files: Iterable[storage.File]) -> Iterator[storage.File]:
    """Yield `files` without ignored files and without single-file exports."""
    documents, exported_locations = [], set()
    for file in files:
        name = file.location.rpartition("/")[2]
        if name[:1] != "." and name.endswith(_NEVER_GENERATED_SUFFIXES):
            yield file
        elif name.startswith(".") and name.endswith(SIDECAR_SUFFIX):
            export_name = name[1:].removesuffix(SIDECAR_SUFFIX)
            exported_locations.add(storage.join(storage.get_parent(file.location), export_name))
        elif rows.is_ignored_file(name):
            continue
        elif name.lower().endswith(rows.IMAGE_SUFFIXES):
            yield file
        else:  # deferred, because its export manifest may be listed later
            documents.append(file)
    for file in documents:
        is_exported = file.location in exported_locations
        if not (
            is_exported and ArtifactManifest.read_export_file(file.location).list_owned_files()
        ):
            yield file


def iterate_files(root: str, output_directory: str) -> Iterator[storage.File]:
    """Yield the files below `root`, without ignored files and outputs."""
    files = storage.walk(
        root, lambda subdirectory, is_file: is_skipped(subdirectory, is_file, output_directory)
    )
    for file in exclude_generated_files(files):
        if not file.location.endswith(_RUN_FILES) or not storage.exists(
            f"{storage.get_parent(file.location)}/features/{CLAIM_PATH}"
        ):
            yield file
