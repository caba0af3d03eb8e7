"""Joins the page's files, Plotly and the data into one HTML document."""

import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

REPORT_PREFIX = '<!doctype html>\n<meta name="generator" content="synvis '
# These come first, because others use their constants and rules while the page loads.
_BASE_FILES = ("source.js", "address.js", "elements.js", "style.css")
_CHART_SECTIONS = ("heatmap", "lexical", "training")


def encode_json(value: Any) -> str:
    """Encode `value` as JSON with `<` escaped, so no text can end a script or open a comment."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str).replace(
        "<", "\\u003c"
    )


def _concatenate_files(directory: Path, suffix: str) -> str:
    """Join the files that have `suffix`: _BASE_FILES, the others by name, and main.js."""
    other_names = sorted({path.name for path in directory.iterdir()} - {*_BASE_FILES, "main.js"})
    names = (name for name in (*_BASE_FILES, *other_names, "main.js") if name.endswith(suffix))
    return "\n".join((directory / name).read_text("utf-8") for name in names)


def render_document(data: dict[str, Any], fingerprint: str) -> bytes:
    """Return the HTML page with `data` embedded and `fingerprint` in its generator tag."""
    directory = Path(__file__).parent
    plotly = metadata.distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    parts = {
        "style": _concatenate_files(directory, ".css"),
        "server": "'self'" if "decisionsFile" in data else "",
        "plotly": Path(str(plotly)).read_text("utf-8") if data.keys() & _CHART_SECTIONS else "",
        "script": _concatenate_files(directory, ".js"),
        "data": encode_json(_replace_non_finite(data)),
    }
    body = re.sub(
        r"\{\{(\w+)\}\}",
        lambda placeholder: parts[placeholder[1]],
        (directory / "page.html").read_text("utf-8"),
    )
    return f'{REPORT_PREFIX}{fingerprint}">\n{body}'.encode()


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity in `value` with None, since they are not valid JSON."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
