"""The routes that save, undo, restore and list decisions."""

from typing import Any

import numpy as np
from aiohttp import web

from synvis.errors import SynvisError, require
from synvis.jobs.review.messages import (
    create_json_response,
    get_optional_field,
    parse_json_object,
    parse_page_range,
)
from synvis.review.decisions import Decision
from synvis.review.session import ReviewSession


def _parse_decisions(rows: Any) -> list[Decision]:
    """Parse `rows`, a non-empty JSON list of [action, tag, other, uri]."""
    try:
        cells = [list(map(str.strip, row)) for row in rows]
        decisions = [Decision(action, tag, other, uri) for action, tag, other, uri in cells]
        "".join(map("".join, cells)).encode()
    except (ValueError, TypeError) as error:
        raise SynvisError("expected a list of [action, tag, other, uri]") from error
    require(decisions, "expected at least one decision")
    return decisions


class _DecisionRoutes:
    def __init__(self, session: ReviewSession) -> None:
        self._session = session

    async def get_state(self, _: web.Request) -> web.Response:
        return create_json_response(self._session.get_state())

    async def list_decisions(self, request: web.Request) -> web.Response:
        """Serve a page of the lines that contain every word of `text`, the last line first."""
        (start, count), results = parse_page_range(request), self._session.results
        decisions, batches = results.raw_decisions, self._session.line_batches
        lines = decisions.lines
        indices: range | list[int] = range(len(lines))[::-1]
        for word in request.query.get("text", "").casefold().split():
            indices = [index for index in indices if word in " ".join(lines[index][:4]).casefold()]
        unmatched_lines = {decision.line for decision in results.unmatched_decisions}
        batch_sizes = np.bincount(batches[batches > 0], minlength=1)
        items = [
            {
                "decision": lines[index][:4],
                "line": lines[index].line,
                "isUnmatched": lines[index].line in unmatched_lines,
                "isOverridden": not decisions.is_effective[index],
                "batch": int(batches[index]),
                "batchSize": int(batch_sizes[batches[index]]),
            }
            for index in indices[start : start + count]
        ]
        return create_json_response({"total": len(indices), "items": items})

    async def add_decisions(self, request: web.Request) -> web.Response:
        body = await parse_json_object(request)
        saved = self._session.add_decisions(
            _parse_decisions(body.get("decisions")),
            get_optional_field(body, "version", int),
            get_optional_field(body, "requestId", str),
        )
        return create_json_response(saved)

    async def undo_decisions(self, request: web.Request) -> web.Response:
        """Remove the lines of `batch`, or else the `decision` at the line number `line`."""
        body = await parse_json_object(request)
        if batch := get_optional_field(body, "batch", int):
            return create_json_response(self._session.undo_batch(batch))
        line = get_optional_field(body, "line", int) or 0
        require(line, "expected `batch`, or `line` and `decision`")
        (decision,) = _parse_decisions([body.get("decision")])
        return create_json_response(self._session.undo_line(decision._replace(line=line)))

    async def restore_erased_answers(self, request: web.Request) -> web.Response:
        body = await parse_json_object(request)
        self._session.restore_erased_answers(get_optional_field(body, "version", int))
        return await self.get_state(request)

    async def dismiss_erased_answers(self, request: web.Request) -> web.Response:
        body = await parse_json_object(request)
        self._session.dismiss_erased_answers(get_optional_field(body, "version", int))
        return await self.get_state(request)


def add_routes(app: web.Application, prefix: str, session: ReviewSession) -> None:
    """Register the routes of `session` below the URL path `prefix`, which ends in a slash."""
    routes = _DecisionRoutes(session)
    app.router.add_get(f"{prefix}state", routes.get_state)
    app.router.add_get(f"{prefix}decisions", routes.list_decisions)
    app.router.add_post(f"{prefix}decide", routes.add_decisions)
    app.router.add_post(f"{prefix}undo", routes.undo_decisions)
    app.router.add_post(f"{prefix}restore", routes.restore_erased_answers)
    app.router.add_post(f"{prefix}dismiss", routes.dismiss_erased_answers)
