"""Cooperative cancellation of blocking work, such as a query whose HTTP client has disconnected."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from sensord.util.errors import SensordError


class OperationCancelledError(SensordError):
    """The result is no longer needed, or took too long."""


@dataclass
class CancellationScope:
    """Any thread may set `reason`, which cancels the work in the scope."""

    reason: str | None = None


_current_scope: ContextVar[CancellationScope | None] = ContextVar("cancellation_scope", default=None)


@contextmanager
def open_cancellation_scope() -> Iterator[CancellationScope]:
    """Yield a scope that covers the current context, and the threads and tasks that inherit it."""
    token = _current_scope.set(scope := CancellationScope())
    try:
        yield scope
    finally:
        _current_scope.reset(token)


def raise_if_cancelled() -> None:
    """Raise OperationCancelledError if the current scope is cancelled."""
    if (scope := _current_scope.get()) and scope.reason:
        raise OperationCancelledError(scope.reason)
