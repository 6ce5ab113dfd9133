"""Builds the ASGI application and serves it with uvicorn."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from sensord.capture.files import ClipNotFoundError
from sensord.capture.status import CaptureStatus
from sensord.settings import Settings, is_loopback
from sensord.store.connection import StoreUnavailable
from sensord.store.reader import Reader
from sensord.util.cancellation import OperationCancelledError
from sensord.util.errors import SensordError
from sensord.web.access_control import AccessControlMiddleware
from sensord.web.api import create_data_router
from sensord.web.health import HealthProbes, create_health_router
from sensord.web.limits import BoundedHttpProtocol, QueryTimeoutMiddleware
from sensord.web.review import create_review_router

log = logging.getLogger(__name__)

STATIC_DIRECTORY = Path(__file__).with_name("static")
LEAFLET_PACKAGES: list[str | tuple[str, str]] = [
    ("xstatic.pkg.leaflet", "data"),
    ("xstatic.pkg.leaflet_markercluster", "data"),
]
STATUS_BY_ERROR_TYPE = {
    ClipNotFoundError: 404,
    StoreUnavailable: 503,
    OperationCancelledError: 503,
    OSError: 503,
}
HEARTBEAT_INTERVAL_S = 10
# asyncio accepts as many connections at once as its backlog, before the connection limit can close any.
ACCEPT_BATCH_SIZE, LISTEN_BACKLOG = 32, 2048


@dataclass(frozen=True)
class HttpServer:
    url: str
    app: ASGIApp
    listener: socket.socket

    def run(self, stop_event: Event, record_heartbeat: Callable[[], None]) -> None:
        """Serve until `stop_event` is set. Heartbeats come from the event loop, to detect a blocked loop."""
        listener = self.listener

        class Server(uvicorn.Server):
            async def main_loop(self) -> None:  # The default implementation polls a flag at 10 Hz.
                listener.listen(LISTEN_BACKLOG)
                while not await asyncio.to_thread(stop_event.wait, HEARTBEAT_INTERVAL_S):
                    record_heartbeat()

        config = uvicorn.Config(
            self.app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",  # It warns about each invalid request, so a client could fill the log.
            http=BoundedHttpProtocol,
            backlog=ACCEPT_BATCH_SIZE,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        Server(config).run([self.listener])


@contextmanager
def open_http_server(
    settings: Settings,
    probes: HealthProbes,
    get_settings: Callable[[], Settings] | None = None,
    get_capture_status: Callable[[], CaptureStatus] | None = None,
) -> Iterator[HttpServer]:
    """Bind the socket and yield a server that is ready to `run`. `get_settings` supports hot reload."""
    with _bind_socket(settings) as listener, Reader(settings) as reader:
        host, port = listener.getsockname()[:2]
        if not is_loopback(host) and not settings.http_token:
            log.warning("%s serves only health checks until http_token is set", settings.http)
        inner_app = _create_app(get_settings or (lambda: settings), probes, reader, get_capture_status)
        app = AccessControlMiddleware(
            QueryTimeoutMiddleware(inner_app), settings.http_token, is_loopback(host), settings.map_tiles
        )
        yield HttpServer(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", app, listener)


def _create_app(
    get_settings: Callable[[], Settings],
    probes: HealthProbes,
    reader: Reader,
    get_capture_status: Callable[[], CaptureStatus] | None,
) -> FastAPI:
    # FastAPI's documentation pages load scripts from a CDN, so only the schema is served.
    app = FastAPI(title="sensord", openapi_url="/api/v1/openapi.json", docs_url=None, redoc_url=None)
    app.include_router(create_health_router(probes))
    app.include_router(create_data_router(get_settings, reader, probes.get_status), prefix="/api/v1")
    app.include_router(create_review_router(get_settings, get_capture_status), prefix="/api/v1/review")
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY, packages=LEAFLET_PACKAGES))
    for error_type in (RequestValidationError, SensordError, OSError):
        app.add_exception_handler(error_type, _handle_error)

    @app.get("/", include_in_schema=False)
    async def get_dashboard() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    return app


async def _handle_error(_: Request, error: Exception) -> Response:
    detail = str(error)
    if isinstance(error, RequestValidationError):
        detail = "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
    status = next((code for cls, code in STATUS_BY_ERROR_TYPE.items() if isinstance(error, cls)), 400)
    return JSONResponse({"detail": detail}, status)


def _bind_socket(settings: Settings) -> socket.socket:
    host, port = settings.http_address
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if "http" not in settings.model_fields_set:  # A conflict on the default port must not stop tagging.
            log.warning("%s is in use, so HTTP uses an ephemeral port: set one with --http", settings.http)
            return socket.create_server((host, 0))
        message = f"cannot serve HTTP on {settings.http}: {error.strerror}. Use another --http HOST:PORT."
        raise SensordError(message) from error
