"""Liveness, readiness and Prometheus metrics endpoints."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from sensord.store.daemons import DaemonStatus
from sensord.web.access_control import AUTHORIZED_KEY

URL_PATTERN = re.compile(r" (at )?\w+://\S*[^\s:;,]")
PATH_PATTERN = re.compile(r"(?<![\w/+#$])[~.]*/\S*[^\s:;,]")


@dataclass(frozen=True)
class HealthProbes:
    """Callbacks into the daemon, which must not block. The error getters return None when it is healthy."""

    get_liveness_error: Callable[[], str | None]
    get_readiness_error: Callable[[], str | None]
    render_metrics: Callable[[], bytes]
    get_status: Callable[[], DaemonStatus] | None = None


def create_health_router(probes: HealthProbes) -> APIRouter:
    """The handlers run on the event loop, so that slow queries in the thread pool cannot starve them."""
    router = APIRouter(include_in_schema=False)

    @router.api_route("/healthz", methods=["GET", "HEAD"])
    async def check_liveness(request: Request) -> Response:
        return _build_health_response(request, probes.get_liveness_error())

    @router.api_route("/readyz", methods=["GET", "HEAD"])
    async def check_readiness(request: Request) -> Response:
        return _build_health_response(request, probes.get_readiness_error())

    @router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(probes.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    return router


def _build_health_response(request: Request, error: str | None) -> Response:
    """Omit URLs and paths, because probes log their responses. The daemon's log has the full message."""
    if not error:
        return PlainTextResponse("ok\n")
    reason = PATH_PATTERN.sub("[path]", URL_PATTERN.sub("", error))
    return PlainTextResponse(f"{reason if request.scope.get(AUTHORIZED_KEY) else 'unavailable'}\n", 503)
