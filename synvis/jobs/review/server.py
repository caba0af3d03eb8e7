"""The review web application. Images are requested by index, so no request contains a path."""

import asyncio
import functools
import secrets
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from synvis.datasets.thumbnails import create_thumbnail
from synvis.errors import SynvisError, require
from synvis.jobs.review import decision_routes, grid_routes, overview_routes
from synvis.jobs.review.messages import (
    MAX_ITEMS,
    create_json_response,
    parse_integer,
    parse_page_range,
)
from synvis.jobs.review.originals import ImageReader
from synvis.report import page
from synvis.report.catalog import LIST_KINDS, Catalog
from synvis.report.sections import build_sections
from synvis.review.conflicts import ConflictError
from synvis.review.session import ReviewSession

_ALLOWED_HOSTS = ("127.0.0.1", "localhost")
_THUMBNAIL_SIZE, _PREVIEW_SIZE, _MAX_REQUEST_BYTES = 200, 1200, 256 << 20
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_PLACEHOLDER_SVG = (
    b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 80 80"><text x="40" y="44" '
    b'font-family="sans-serif" font-size="12" text-anchor="middle">no image</text></svg>'
)


def _create_auth_middleware(token: str) -> Any:
    """Check Host, Origin and `token`. It is in the path, since cookies are shared across ports."""

    @web.middleware
    async def authorize_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if host.partition(":")[0] not in _ALLOWED_HOSTS:
            return create_json_response(
                {"error": "the review accepts only the hosts 127.0.0.1 and localhost"}, 403
            )
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            return create_json_response(
                {"error": "the review accepts only same-origin requests"}, 403
            )
        request_token = request.path.removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(request_token.encode(errors="replace"), token.encode()):
            return create_json_response(
                {"error": "open the full URL that `synvis review` printed"}, 403
            )
        try:
            response = await handler(request)
        except (SynvisError, OSError) as error:
            status = 409 if isinstance(error, ConflictError) else 400
            response = create_json_response({"error": str(error)}, status)
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    return authorize_request


class _Routes:
    def __init__(self, session: ReviewSession) -> None:
        self._session, self._uris = session, session.stored.images.uris
        self._image_reader = ImageReader(self._uris, session.stored.image_column)
        self._get_cached_thumbnail = functools.lru_cache(4096)(self._render_thumbnail)
        self._get_cached_catalog = functools.lru_cache(1)(Catalog)
        # Load all tables now, so that a rerun cannot mix versions.
        _ = (
            self.get_catalog().get_counts(),
            session.results.hierarchy,
            session.stored.visualness_by_tag,
        )
        self._sections = build_sections(session.results)

    def get_catalog(self) -> Catalog:
        return self._get_cached_catalog(self._session.results)

    async def get_page(self, _: web.Request) -> web.Response:
        results = self._session.results
        server_data: dict[str, Any] = {
            "tags": results.tags,
            "renames": list(results.renames.items()),
        }
        server_data |= {"decisionsFile": self._session.location, "version": self._session.version}
        return web.Response(
            body=page.render_document(self._sections | server_data, ""), content_type="text/html"
        )

    async def get_counts(self, _: web.Request) -> web.Response:
        return create_json_response(self.get_catalog().get_counts())

    def _parse_tag(self, request: web.Request) -> str:
        tag = request.query.get("tag", "")
        require(tag in self._session.stored.index_by_tag, f"unknown tag {tag!r}")
        return tag

    async def get_related_synsets(self, request: web.Request) -> web.Response:
        return create_json_response(
            self.get_catalog().get_related_synsets(self._parse_tag(request))
        )

    async def get_synset(self, request: web.Request) -> web.Response:
        catalog, tag = self.get_catalog(), self._parse_tag(request)
        return create_json_response(
            catalog.serialize_synset(catalog.results.get_synset_members(tag))
        )

    async def get_gallery(self, request: web.Request) -> web.Response:
        max_count = parse_integer(request.query.get("most", ""), MAX_ITEMS)
        return create_json_response(
            self.get_catalog().get_gallery(request.query.get("name", ""), max_count)
        )

    async def get_items(self, request: web.Request) -> web.Response:
        query = request.query
        require(query.get("kind") in LIST_KINDS, f"`kind` must be one of {', '.join(LIST_KINDS)}")
        return create_json_response(
            self.get_catalog().get_items(
                query["kind"], *parse_page_range(request), query.get("tag")
            )
        )

    def _parse_image_index(self, request: web.Request) -> int:
        return parse_integer(request.query.get("image", ""), len(self._uris))

    async def get_image_details(self, request: web.Request) -> web.Response:
        return create_json_response(
            self.get_catalog().get_image_records([self._parse_image_index(request)])[0]
        )

    def _render_thumbnail(self, image: int, size: int = _THUMBNAIL_SIZE) -> bytes | None:
        data, value_ranges = self._image_reader.read_image(image), self._session.stored.value_ranges
        return create_thumbnail(data, size, False, value_ranges, quality=80)

    async def get_thumbnail(self, request: web.Request) -> web.Response:
        """Serve a thumbnail by `image` index, or the first image of the label `name`."""
        content, headers = None, {}
        if "name" in request.query:
            for image, *_ in self.get_catalog().get_gallery(request.query["name"], 1)[2]:
                content = await asyncio.to_thread(self._get_cached_thumbnail, image)
        elif "large" in request.query:
            content = await asyncio.to_thread(
                self._render_thumbnail, self._parse_image_index(request), _PREVIEW_SIZE
            )
        else:
            content = await asyncio.to_thread(
                self._get_cached_thumbnail, self._parse_image_index(request)
            )
            headers["Cache-Control"] = "private, max-age=3600"
        if content is None:
            return web.Response(body=_PLACEHOLDER_SVG, content_type="image/svg+xml")
        return web.Response(body=content, content_type="image/webp", headers=headers)


def create_application(session: ReviewSession, token: str) -> web.Application:
    """Return the application that serves `session` under the URL prefix `token`."""
    routes, middlewares = _Routes(session), [_create_auth_middleware(token)]
    app = web.Application(middlewares=middlewares, client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_get(f"/{token}/", routes.get_page)
    read_handlers = {
        "counts": routes.get_counts, "synset": routes.get_synset, "gallery": routes.get_gallery,
        "items": routes.get_items, "image": routes.get_image_details,
        "picture": routes.get_thumbnail, "related": routes.get_related_synsets,
    }  # fmt: skip
    for name, handler in read_handlers.items():
        app.router.add_get(f"/{token}/{name}", handler)
    decision_routes.add_routes(app, f"/{token}/", session)
    overview_routes.add_routes(app, f"/{token}/", session)
    grid_routes.add_routes(app, f"/{token}/", session, routes.get_catalog)
    return app
