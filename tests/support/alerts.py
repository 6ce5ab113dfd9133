"""Runs the alert evaluator and senders against a real Redis and a local webhook."""

import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sensord.alerts.evaluator import RuleEvaluator
from sensord.alerts.service import AlertService
from sensord.alerts.state_store import AlertStateStore
from sensord.daemon.supervisor import ThreadSupervisor
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry

JACKHAMMER_RULE = {"name": "works", "tag": "jackhammer", "count": 2, "of": 3}


class AlertHarness:
    """A Redis writer and reader, and a factory for evaluators that the test polls explicitly."""

    def __init__(self, url, stack, state_directory):
        self.state_directory = state_directory
        self.url, self._next_start_ms = url, get_now_ms() - 200_000
        self.writer = stack.enter_context(Writer(self.make_settings()))
        self.reader = stack.enter_context(Reader(url))
        self.is_ingesting = True

    def make_settings(self, *rules, name="a", settings=None, **alerts):
        values = {
            "redis_url": self.url,
            "name": name,
            "timezone": "UTC",
            "state_dir": self.state_directory / name,
        }
        return Settings(**values | (settings or {}), alerts={"rules": rules, **alerts})

    def create_evaluator(self, *rules, name="a", **settings):
        settings = self.make_settings(*rules, name=name, settings=settings)
        store = AlertStateStore(self.reader.connection, name)
        return RuleEvaluator(
            self.reader, store, settings, lambda: self.is_ingesting, settings.state_dir / "journal"
        )

    def make_segments(self, pattern, **changes):
        self._next_start_ms += 1000 * len(pattern)
        return [
            make_entry(
                self._next_start_ms + 1000 * (i - len(pattern)),
                duration=1.0,
                jackhammer=float(c == "J"),
                **changes,
            )
            for i, c in enumerate(pattern)
        ]

    def write_segments(self, pattern, **changes):
        self.writer.write_outcomes(self.make_segments(pattern, **changes))

    def evaluate_rules(self, *evaluators):
        """Run each evaluator until it is idle, then return the reason or state of every stored alert."""
        for evaluator in evaluators:
            while evaluator.evaluate_batch():
                pass
        return [alert.reason or alert.state for alert in reversed(self.reader.alerts())]


@contextmanager
def run_alert_service(settings, publish):
    supervisor = ThreadSupervisor()
    with (
        closing(AlertService(settings, publish, lambda: True)) as service,
        supervisor.run_threads(service.get_thread_targets(), join_timeout_s=5),
    ):
        yield service
    assert supervisor.check_threads() is None


@contextmanager
def run_webhook_server(statuses=(), get_default_status=lambda _: 204):
    """Yield the URL and request log of a server that responds with `statuses`, then with the default.

    A status of None holds the connection open without a response.
    """
    requests, stopped = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append((self.path, self.headers["Authorization"], body))
            if (status := statuses.pop(0) if statuses else get_default_status(body)) is None:
                stopped.wait()
                return
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://me:s3cret@127.0.0.1:{server.server_port}/hook?key=s3cret", requests
        finally:
            stopped.set()
            server.shutdown()
