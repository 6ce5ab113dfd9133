"""Bounds on HTTP connections and on query time, so that no client can starve health checks or tagging."""

import asyncio
from dataclasses import dataclass
from typing import cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from sensord.util.cancellation import open_cancellation_scope

MAX_CONNECTION_COUNT = 256  # Well below the usual limit of 1,024 file descriptors.
IDLE_TIMEOUT_S = 10.0
QUERY_TIMEOUT_S = 30.0


class BoundedHttpProtocol(H11Protocol):
    """Closes connections that send no complete request, and at the limit evicts the longest idle one.

    Refusing the new connection instead would let idle clients lock out the health checks.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_S, self._close_if_idle)
        if len(self.connections) > MAX_CONNECTION_COUNT:
            others = cast(set[BoundedHttpProtocol], self.connections - {self})
            oldest = min(others, key=lambda other: (not other._is_idle(), other._idle_timer.when()))
            self.connections.discard(oldest)
            oldest.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_S, self._close_if_idle)
        super().on_response_complete()

    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _close_if_idle(self) -> None:
        if self._is_idle():
            self.transport.close()


@dataclass(frozen=True)
class QueryTimeoutMiddleware:
    """Cancels a GET request's Redis reads once its client disconnects, or after QUERY_TIMEOUT_S."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "GET":
            return await self.app(scope, receive, send)
        messages: asyncio.Queue[Message] = asyncio.Queue(1)

        async def cancel_when_abandoned() -> None:
            try:
                async with asyncio.timeout(QUERY_TIMEOUT_S):
                    while (message := await receive())["type"] != "http.disconnect":
                        await messages.put(message)
            except TimeoutError:
                cancellation.reason = f"The query took over {QUERY_TIMEOUT_S:g} s: shorten its range."
            else:
                cancellation.reason = "The client disconnected."
                await messages.put(message)

        with open_cancellation_scope() as cancellation:
            watcher = asyncio.create_task(cancel_when_abandoned())
            try:
                return await self.app(scope, messages.get, send)
            finally:
                watcher.cancel()
