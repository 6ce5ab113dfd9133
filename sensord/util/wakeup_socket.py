"""Interrupts a thread that is blocked on a socket (the self-pipe technique)."""

import select
import socket
from contextlib import suppress


class WakeupSocket:
    """One thread calls `wait`, and any thread may call `notify`."""

    def __init__(self) -> None:
        self._read_socket, self._write_socket = socket.socketpair()
        self._write_socket.setblocking(False)

    def notify(self) -> None:
        """Wake the waiting thread. Safe to call in a signal handler."""
        with suppress(OSError):
            self._write_socket.send(b"\0")

    def wait(self, timeout_s: float, sock: socket.socket | None = None, events: int = 0) -> bool:
        """Block until `notify`, the timeout, or poll `events` on `sock`. Return whether `sock` had any."""
        poll = select.poll()
        poll.register(self._read_socket, select.POLLIN)
        if sock and events:
            poll.register(sock, events)
        ready_events = dict(poll.poll(1000 * timeout_s))
        if ready_events.pop(self._read_socket.fileno(), None):
            self._read_socket.recv(4096)
        return bool(ready_events)

    def close(self) -> None:
        self._read_socket.close()
        self._write_socket.close()
