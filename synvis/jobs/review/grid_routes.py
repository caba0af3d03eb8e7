"""The review server's routes for the grid. Each takes `kind`, and optionally `tag` and `issue`."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from aiohttp import web

from synvis.errors import SynvisError
from synvis.jobs.review.messages import (
    create_json_response,
    get_optional_field,
    parse_json_object,
    parse_page_range,
)
from synvis.report import grids
from synvis.report.catalog import Catalog
from synvis.report.grid_base import Grid, Selection, find_common_runs
from synvis.review.session import ReviewSession

_QUERY_KEYS, _MAX_CACHED_LISTS = ("kind", "tag", "issue"), 8


def _parse_selection(body: dict[str, Any]) -> Selection:
    digest, answer, rest, new_tag = (
        get_optional_field(body, name, str) for name in ("digest", "answer", "rest", "newTag")
    )
    try:
        ranges = [(operator.index(start), operator.index(stop)) for start, stop in body["ranges"]]
        (new_tag := (new_tag or "").strip()).encode()
    except (ValueError, TypeError, KeyError) as error:
        raise SynvisError("expected `ranges` of [start, stop], and `newTag` in UTF-8") from error
    return Selection(digest or "", ranges, answer or "", rest, new_tag)


class _GridRoutes:
    def __init__(self, session: ReviewSession, get_catalog: Callable[[], Catalog]) -> None:
        self._session, self._get_catalog = session, get_catalog
        self._build_cached_grid = functools.lru_cache(1)(grids.build_grid)
        self._keys_by_digest = OrderedDict[str, np.ndarray]()

    def _get_grid(self, query: Mapping[str, Any]) -> Grid:
        return self._build_cached_grid(self._get_catalog(), *map(query.get, _QUERY_KEYS))

    async def get_header(self, request: web.Request) -> web.Response:
        """Describe the grid. `runs` locates the items of the list with the digest `previous`."""
        grid, cache = self._get_grid(request.query), self._keys_by_digest
        old_keys = cache.get(request.query.get("previous", ""))
        runs = [] if old_keys is None else find_common_runs(old_keys, grid.keys)
        cache[grid.digest] = grid.keys
        cache.move_to_end(grid.digest)
        if len(cache) > _MAX_CACHED_LISTS:
            cache.popitem(last=False)
        header = grid.serialize_header() | {"digest": grid.digest, "runs": runs}
        return create_json_response(header)

    async def get_items(self, request: web.Request) -> web.Response:
        start, count = parse_page_range(request)
        grid = self._get_grid(request.query)
        return create_json_response(grid.serialize_page(start, count) | {"digest": grid.digest})

    async def get_counts(self, request: web.Request) -> web.Response:
        tag = request.query.get("tag")
        return create_json_response(grids.count_grid_items(self._get_catalog(), tag))

    async def get_ranked_tags(self, request: web.Request) -> web.Response:
        kind, issue = request.query.get("kind", ""), request.query.get("issue")
        return create_json_response(grids.rank_tags(self._get_catalog(), kind, issue))

    async def decide_selection(self, request: web.Request) -> web.Response:
        """Save one batch: `answer` for the items in `ranges`, and `rest` for the others."""
        body = await parse_json_object(request)
        grid = self._get_grid({name: get_optional_field(body, name, str) for name in _QUERY_KEYS})
        saved = self._session.add_decisions(
            grid.resolve_selection(_parse_selection(body)),
            get_optional_field(body, "version", int),
            get_optional_field(body, "requestId", str),
        )
        return create_json_response(saved)


def add_routes(
    app: web.Application, prefix: str, session: ReviewSession, get_catalog: Callable[[], Catalog]
) -> None:
    """Add the routes under `prefix`. `get_catalog()` returns the catalog of the current results."""
    routes, prefix = _GridRoutes(session, get_catalog), f"{prefix}grid"
    app.router.add_get(prefix, routes.get_header)
    app.router.add_get(f"{prefix}/items", routes.get_items)
    app.router.add_get(f"{prefix}/counts", routes.get_counts)
    app.router.add_get(f"{prefix}/tags", routes.get_ranked_tags)
    app.router.add_post(f"{prefix}/decide", routes.decide_selection)
