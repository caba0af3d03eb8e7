"""Parses the review server's requests and encodes its responses."""

from typing import Any

from aiohttp import web

from synvis.errors import SynvisError, require
from synvis.report import page

MAX_ITEMS = 10_000


def create_json_response(value: Any, status: int = 200) -> web.Response:
    return web.json_response(value, status=status, dumps=page.encode_json)


def parse_integer(text: str, limit: int) -> int:
    is_number = text.isascii() and text.isdigit() and len(text) < 12
    require(is_number and int(text) < limit, f"expected a non-negative integer less than {limit}")
    return int(text)


def parse_page_range(request: web.Request) -> tuple[int, int]:
    """Return the `start` and `count` query parameters of `request`."""
    start, count = (request.query.get(name, "") for name in ("start", "count"))
    return parse_integer(start, 1 << 31), parse_integer(count, MAX_ITEMS)


async def parse_json_object(request: web.Request) -> dict[str, Any]:
    require(request.content_type == "application/json", "expected JSON")
    try:
        body = await request.json()
    except (ValueError, RecursionError) as error:
        raise SynvisError("expected JSON") from error
    require(isinstance(body, dict), "expected a JSON object")
    return dict(body)


def get_optional_field[T](body: dict[str, Any], name: str, value_type: type[T]) -> T | None:
    """Return `body[name]`, which must be a `value_type`, or None if it is absent or null."""
    value: T | None = body.get(name)
    require(
        value is None or type(value) is value_type,
        f"`{name}` must be of type {value_type.__name__}",
    )
    return value
