"""An in-process review server, and an HTTP client for it."""

import asyncio
import contextlib
import http.client
import json
import threading
from urllib.parse import urlsplit

from aiohttp import web

from synvis.jobs.review.server import create_application
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.session import ReviewSession


@contextlib.contextmanager
def serve_in_thread(output_directory):
    """Serve the results in `output_directory` on a free loopback port, and yield the page's URL."""
    session = ReviewSession(StoredResults(Outputs(str(output_directory))))
    runner = web.AppRunner(create_application(session, "token"), shutdown_timeout=0.1)
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as event_loop_runner:
        event_loop_runner.run(runner.setup())
        event_loop_runner.run(web.TCPSite(runner, "127.0.0.1", 0).start())
        loop = event_loop_runner.get_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/token/"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            event_loop_runner.run(runner.cleanup())


def request_json(url, route, body=None):
    """GET `route` below `url`, or POST `body` to it. Return the status and the parsed response."""
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        headers = {"Content-Type": "application/json"}
        connection.request(method, parts.path + route, content, headers)
        response = connection.getresponse()
        return response.status, json.load(response)
