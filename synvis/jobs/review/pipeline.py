"""The `review` command: serves the report's page on this machine until it is interrupted."""

import gc
import os
import secrets
import socket
import sys
import threading
import webbrowser

from aiohttp import web

from synvis.errors import SynvisError, require
from synvis.jobs.review.server import create_application
from synvis.jobs.review.settings import ReviewSettings
from synvis.results.outputs import Outputs
from synvis.results.stored import StoredResults
from synvis.review.session import ReviewSession


def _has_display() -> bool:
    """Return whether there is a GUI. Without one, `webbrowser` would start a text browser."""
    return sys.platform == "darwin" or bool(os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY"))


def run_job(settings: ReviewSettings) -> None:
    outputs = Outputs(settings.results)
    outputs.require_all_finished()
    session, token = ReviewSession(StoredResults(outputs)), secrets.token_hex(16)
    app = create_application(session, token)
    try:
        listener = socket.create_server(("127.0.0.1", settings.port))
    except OSError as error:
        raise SynvisError(f"cannot use port {settings.port}: {error.strerror}") from error
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
    if session.results.decisions:
        print(session.results.format_summary())
    print(f"Open {url}\nEach answer is saved in {session.location} at once. Ctrl+C stops.")
    if settings.browser and _has_display():
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
    gc.freeze()  # a full collection would scan every decision, and delay an answer
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=1)
    if (results := session.results).decisions:
        print(results.format_summary())
    require(not (problem := session.get_state()["problem"]), problem)
