"""A lazy parallel map, for inputs too many to keep all results in memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from sensord.util.cpu import count_usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

PENDING_ITEMS_PER_CORE = 4


def map_in_order(
    function: Callable[[Item], Result], items: Iterable[Item], on_exit: Callable[[], None]
) -> Generator[Result, None, None]:
    """Yield the results in order. `on_exit` must make the running calls return soon, as after Ctrl-C."""
    core_count = count_usable_cores()
    executor = ThreadPoolExecutor(core_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > PENDING_ITEMS_PER_CORE * core_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        on_exit()
        executor.shutdown(cancel_futures=True)
