"""A child process that runs the pipeline for the daemon's workers. `process_pool` starts it.

Each of its threads serves one socket, on which pickled requests and replies alternate.
"""

import logging
import os
import pickle
import socket
import sys
import threading
from typing import BinaryIO, cast

from sensord.daemon.pipeline import process_batch
from sensord.daemon.systemd import configure_logging
from sensord.model.archive import ModelFile
from sensord.model.tagger import Tagger
from sensord.settings import Settings
from sensord.util.cpu import configure_worker_process

log = logging.getLogger("sensord.daemon.worker_process")


def open_stream(sock: socket.socket) -> BinaryIO:
    """Return a buffered stream that owns `sock`."""
    with sock:
        return cast(BinaryIO, sock.makefile("rwb"))


def send_object(stream: BinaryIO, value: object) -> None:
    pickle.dump(value, stream, pickle.HIGHEST_PROTOCOL)  # Writes large payloads without copying them.
    stream.flush()


def serve_batches(stream: BinaryIO) -> None:
    """Apply each model or settings object. Answer each batch with its captured audio, then its outcomes."""
    try:
        send_object(stream, None)  # The imports are complete.
        while True:
            request = pickle.load(stream)
            if isinstance(request, ModelFile):
                tagger = Tagger(request, "cpu")
            elif isinstance(request, Settings):
                settings = request
            else:
                send_object(
                    stream, process_batch(request, tagger, settings, lambda *a: send_object(stream, a))
                )
            del request
    except BaseException as error:
        if not isinstance(error, EOFError | ConnectionError):
            log.exception("a worker process crashed")
        os._exit(1)


def main() -> None:
    """Serve the socket descriptors in the arguments, until the daemon closes standard input or exits."""
    log_level, *descriptors = sys.argv[1:]
    configure_logging(log_level)
    configure_worker_process()
    for descriptor in descriptors:
        stream = open_stream(socket.socket(fileno=int(descriptor)))
        threading.Thread(target=serve_batches, args=[stream], daemon=True).start()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main()
