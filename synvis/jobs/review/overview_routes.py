"""The routes of the overview, the table of tags and the hierarchy's tree."""

import asyncio

from aiohttp import web

from synvis.errors import require
from synvis.jobs.review.messages import create_json_response, parse_page_range
from synvis.report import overview
from synvis.review.session import ReviewSession

_PART_BUILDERS = {"problems": overview.summarize_problems, "outcomes": overview.summarize_outcomes}


class _OverviewRoutes:
    def __init__(self, session: ReviewSession) -> None:
        self._session, self._locks = session, {part: asyncio.Lock() for part in _PART_BUILDERS}

    async def get_overview(self, request: web.Request) -> web.Response:
        """Build each `part` once at a time, in a thread, so that answers do not wait for it."""
        part = request.query.get("part", "")
        require(part in _PART_BUILDERS, f"`part` must be one of {', '.join(_PART_BUILDERS)}")
        async with self._locks[part]:
            value = await asyncio.to_thread(_PART_BUILDERS[part], self._session.results)
        return create_json_response(value)

    async def get_tag_page(self, request: web.Request) -> web.Response:
        order = request.query.get("sort", ""), "descending" in request.query
        return create_json_response(
            await asyncio.to_thread(
                overview.get_tag_page, self._session.results, *order, *parse_page_range(request)
            )
        )

    async def get_tree_page(self, request: web.Request) -> web.Response:
        results, parent = self._session.results, request.query.get("parent")
        return create_json_response(
            await asyncio.to_thread(
                overview.get_tree_page, results, parent, *parse_page_range(request)
            )
        )


def add_routes(app: web.Application, prefix: str, session: ReviewSession) -> None:
    """Register the routes of `session` below the URL path `prefix`, which ends in a slash."""
    routes = _OverviewRoutes(session)
    app.router.add_get(f"{prefix}overview", routes.get_overview)
    app.router.add_get(f"{prefix}tags", routes.get_tag_page)
    app.router.add_get(f"{prefix}tree", routes.get_tree_page)
