"""Renders results as a static HTML fragment of bounded size, for a notebook's cell output."""

import contextlib
import html
import itertools
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from synvis.datasets.containers.members import get_file_location
from synvis.datasets.thumbnails import create_thumbnail_urls
from synvis.errors import SynvisError
from synvis.report.catalog import Catalog
from synvis.report.problems import find_problems
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.results.tagged_images import find_indices
from synvis.review.corrected import CorrectedResults
from synvis.review.queues import find_noise_rows

_MAX_SYNSETS, _MAX_MEMBERS, _MAX_FLAGGED_IMAGES, _MAX_TEXT_LENGTH = 5, 6, 8, 60
_THUMBNAIL_SIDE = 72
_THUMBNAIL_TIMEOUT_SECONDS = 3


class _Figure(NamedTuple):
    uri: str
    caption_lines: list[str]


def _escape_text(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    """Truncate and escape `text`. The element's class keeps MathJax from typesetting it."""
    text = text if len(text) <= max_length else f"{text[:max_length]}…"
    return f'<span class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</span>'


def _load_thumbnails(uris: Iterable[str], stored: StoredResults) -> dict[str, str]:
    """Return the data URLs that load before the timeout; a large archive may take minutes."""
    url_by_uri: dict[str, str] = {}
    deadline = time.monotonic() + _THUMBNAIL_TIMEOUT_SECONDS

    def load_by_file() -> None:
        for _, members in itertools.groupby(sorted(uris), get_file_location):
            if time.monotonic() > deadline:
                return
            with contextlib.suppress(SynvisError, OSError):
                url_by_uri.update(
                    create_thumbnail_urls(
                        list(members),
                        _THUMBNAIL_SIDE,
                        stored.image_column,
                        value_ranges=stored.value_ranges,
                    )
                )

    thread = threading.Thread(target=load_by_file, daemon=True)
    thread.start()
    thread.join(_THUMBNAIL_TIMEOUT_SECONDS)
    return url_by_uri.copy()


def _select_synsets(results: CorrectedResults) -> list[tuple[str, list[str]]]:
    """Return the name and tags of the synsets with the most images, merged synsets first."""
    images = results.images
    if not results.tags:  # without `induce`, each label is a synset
        indices = np.argsort(-images.row_counts, kind="stable")[:_MAX_SYNSETS]
        return [(images.tags[index], [images.tags[index]]) for index in indices]
    _, first_rows, synset, sizes = np.unique(results.synset_ids, True, True, True)
    tag_indices = find_indices(results.synsets["tag"], pa.array(images.tags, pa.string()))
    row_counts = np.bincount(synset, np.append(images.row_counts, 0)[tag_indices])
    tags = [
        results.tags[n] for n in first_rows[np.lexsort((-row_counts, sizes == 1))[:_MAX_SYNSETS]]
    ]
    return [
        (results.get_synset_name(tag), [row["tag"] for row in results.get_synset_members(tag)])
        for tag in tags
    ]


def _select_member_figures(results: CorrectedResults, tags: list[str]) -> list[_Figure]:
    """Return the best images of `tags`, one tag after another."""
    images = results.images
    row_lists = [images.get_tag_rows(tag)[:_MAX_MEMBERS].tolist() for tag in tags[:_MAX_MEMBERS]]
    rows = itertools.chain.from_iterable(itertools.zip_longest(*row_lists))
    return [
        _Figure(images.uris[images.image[row]].as_py(), [images.tags[images.tag[row]]])
        for row in rows
        if row is not None and not images.is_rejected[row]
    ][:_MAX_MEMBERS]


def _select_flagged_figures(results: CorrectedResults) -> list[_Figure]:
    images, figures = results.images, []
    for row in find_noise_rows(results)[:_MAX_FLAGGED_IMAGES].tolist():
        lines = [images.tags[images.tag[row]], f"score {images.score[row]:.2f}"]
        if (suggested_tag := images.suggested_tag[row]) >= 0:
            lines.append(f"→ {images.tags[suggested_tag]}")
        figures.append(_Figure(images.uris[images.image[row]].as_py(), lines))
    return figures


def _collect_counts(results: CorrectedResults) -> tuple[dict[str, int], dict[str, int]]:
    """Return the sizes of `results`, and the number of problems of each kind, by description."""
    catalog, stored = Catalog(results), results.stored
    counts = catalog.get_counts()
    distance_output = stored.outputs.find_output("distance")
    sizes = {
        "Images": len(results.images.uris),
        "Labels": counts["tags"] or len(results.images.tags),
        "Synsets of several labels": counts["synsets"],
        "Labels with distances": (
            distance_output.run.get("counts", {}).get("labels", 0) if distance_output else 0
        ),
        "Review decisions": counts["decisions"],
    }
    problems = {}
    for problem in find_problems(catalog):
        problems[problem.title] = problem.count or 0
        problems |= {f"{problem.title}: {name}": n for name, n in problem.breakdown.items()}
    return sizes, problems


def _render_heading(text: str) -> str:
    return f'<p style="margin:12px 0 4px"><b>{text}</b></p>'


def _render_counts(heading: str, counts: dict[str, int]) -> str:
    rows = [
        f'<tr><td style="text-align:left">{_escape_text(name)}</td>'
        f'<td style="text-align:right">{count:,}</td></tr>'
        for name, count in counts.items()
        if count
    ]
    table = f"<table>{''.join(rows)}</table>" if rows else "None"
    return f"<div>{_render_heading(heading)}{table}</div>"


def _render_row(elements: Iterable[str], gap: int) -> str:
    return f'<div style="display:flex;flex-wrap:wrap;gap:{gap}px">{"".join(elements)}</div>'


def _render_figure(figure: _Figure, url: str | None) -> str:
    size = f"width:{_THUMBNAIL_SIDE}px;height:{_THUMBNAIL_SIDE}px"
    image = f'<img src="{url}" alt="" style="{size};display:block">' if url else ""
    caption = "<br>".join(map(_escape_text, figure.caption_lines))
    return f'<div style="width:88px;font-size:11px;overflow-wrap:anywhere">{image}{caption}</div>'


def render_summary(outputs: Outputs) -> str:
    """Return the counts, problems, largest synsets and lowest-scoring images of `outputs`."""
    results = CorrectedResults(StoredResults(outputs, use_tag_extraction=True))
    sizes, problems = _collect_counts(results)
    synsets = [
        (name, tags, _select_member_figures(results, tags))
        for name, tags in _select_synsets(results)
    ]
    flagged_figures = _select_flagged_figures(results)
    member_figures = [figure for _, _, figures in synsets for figure in figures]
    uris = {figure.uri for figure in member_figures + flagged_figures}
    url_by_uri = _load_thumbnails(uris, results.stored)

    def render_figures(figures: list[_Figure]) -> str:
        return _render_row((_render_figure(f, url_by_uri.get(f.uri)) for f in figures), 4)

    parts = [
        f"<p><b>synvis results</b> in {_escape_text(', '.join(outputs.directories), 300)}</p>",
        _render_row([_render_counts("Contents", sizes), _render_counts("Problems", problems)], 32),
    ]
    if synsets:
        parts.append(_render_heading("Largest synsets" if results.tags else "Largest labels"))
    for name, tags, figures in synsets:
        members = ", ".join(map(_escape_text, tags[:_MAX_MEMBERS]))
        members += f" and {len(tags) - _MAX_MEMBERS:,} more" * (len(tags) > _MAX_MEMBERS)
        title = f"<b>{_escape_text(name)}</b>" + f": {members}" * (tags != [name])
        parts += [f'<p style="margin:8px 0 2px">{title}</p>', render_figures(figures)]
    if flagged_figures:
        parts += [_render_heading("Lowest-scoring flagged labels"), render_figures(flagged_figures)]
    if missing_count := len(uris) - len(url_by_uri):
        parts.append(f"<p>{missing_count} images are unreadable, or too slow to load.</p>")
    return f"<div>{''.join(parts)}</div>"
