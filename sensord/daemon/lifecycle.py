"""The daemon's lifecycle: startup, supervision, drain and shutdown.

Data flow: network thread -> work queue -> workers -> work queue -> writer -> network thread (PUBACK).
"""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from sensord.alerts.excerpts import is_excerpt, select_audio_rules
from sensord.alerts.service import AlertService
from sensord.audio.decode import Audio
from sensord.capture.service import CaptureService
from sensord.daemon.metrics import MetricsCollector, PipelineCounters
from sensord.daemon.pipeline import process_batch
from sensord.daemon.process_pool import ProcessPool
from sensord.daemon.reload import Reloader
from sensord.daemon.state_directory import DRAIN_REQUEST_FILE, JOURNAL_FILE, open_state_directory
from sensord.daemon.status import report_status
from sensord.daemon.supervisor import DEFAULT_HANG_TIMEOUT_S, ThreadSupervisor, ThreadTarget
from sensord.daemon.systemd import configure_logging, notify_systemd
from sensord.domain.context import Context
from sensord.domain.entry import Entry, Outcome
from sensord.model.manifest import Manifest
from sensord.results.publisher import ResultPublisher
from sensord.settings import Settings
from sensord.store.daemons import DaemonStatus
from sensord.store.durable_writer import DurableWriter
from sensord.store.outbox import OutboxFullError
from sensord.subscriber.delivery_journal import DeliveryJournal
from sensord.subscriber.service import Subscriber
from sensord.subscriber.work_queue import Delivery, WorkQueue
from sensord.util.cpu import configure_worker_process, count_usable_cores
from sensord.util.errors import SensordError
from sensord.util.wakeup_socket import WakeupSocket

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 1.0
MAX_WRITE_BATCH_SIZE = 256
MAX_LAG_S = 60  # With a longer backlog, the absence of a sensor's segments means nothing.


@contextmanager
def open_daemon(
    read_settings: Callable[[], Settings], settings: Settings, settings_path: Path | None
) -> Iterator["Daemon"]:
    """Yield a daemon that has locked `state_dir` and loaded its model, but not connected to the broker."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    configure_logging(settings.log_level)
    settings.get_site_timezone()  # Raises if there is none, since every segment would be rejected.
    configure_worker_process()
    with open_state_directory(settings):
        reloader = Reloader(read_settings, settings, settings_path)
        writer = DurableWriter(settings)
        writer.open()
        with closing(writer), closing(DeliveryJournal(settings.state_dir / JOURNAL_FILE)) as journal:
            yield Daemon(reloader, writer, journal)


class Daemon:
    """Call `run` on the main thread. The health probes are thread-safe."""

    def __init__(self, reloader: Reloader, writer: DurableWriter, journal: DeliveryJournal) -> None:
        settings = reloader.settings
        self.reloader, self._writer, self._journal = reloader, writer, journal
        self._worker_count = settings.workers or count_usable_cores()
        # Threads outside the pipeline block on external services, so a low stuck_s does not apply to them.
        self._supervisor = ThreadSupervisor(max(settings.stuck_s, DEFAULT_HANG_TIMEOUT_S))
        self._queue = WorkQueue(int(settings.queue_mb * 1e6), self._worker_count)
        self.subscriber = Subscriber(settings, self._queue, journal)
        self._capture = CaptureService(lambda: reloader.settings)
        self.get_capture_status = self._capture.get_status
        self._alerts = AlertService(settings, self.subscriber.outgoing.publish_message, self._is_ingesting)
        self._results = ResultPublisher(lambda: reloader.settings, self.subscriber.outgoing)
        self._pool = ProcessPool(self._worker_count, settings.log_level)
        self._counters = PipelineCounters()
        self._isolation_lock, self._wakeup_socket = threading.Lock(), WakeupSocket()
        self._stop_requested = self.drained = False
        self._client_id = settings.client_id
        self._ingesting_since_ms: int | None = None
        self.metrics = MetricsCollector(
            self._counters, self._queue, self.subscriber, writer, reloader, self._alerts
        )

    def get_liveness_error(self) -> str | None:
        """Return why the process needs a restart, or None."""
        return self._supervisor.failure

    def get_readiness_error(self) -> str | None:
        """Return why segments are not being consumed, or None."""
        subscriber_error = "stopping" if self._stop_requested else self.subscriber.readiness_error
        return self._supervisor.failure or self._counters.storage_error or subscriber_error

    def get_status(self) -> DaemonStatus:
        """Return the model in service and the current faults. Never blocks."""
        settings, tagger, host = self.reloader.settings, self.reloader.tagger, socket.gethostname()
        return DaemonStatus(
            name=settings.name or f"{host}:{settings.http_address[1]}",
            client_id=self._client_id,
            group=settings.group,
            host=host,
            state_dir=str(settings.state_dir.absolute()),
            model=tagger.model_id,
            device=tagger.device,
            broker_error=self.subscriber.readiness_error,
            redis_error=self._writer.redis_error,
            storage_error=self._counters.storage_error,
            warnings=tuple(self._writer.get_warnings()),
            outbox_count=self._writer.backlog_count,
            ingesting_since=self._ingesting_since_ms,
            session_expiry_ms=self.subscriber.session_expiry_s * 1000,
        )

    def run(self, extra_targets: Mapping[str, ThreadTarget], *, until_drained: bool = False) -> None:
        """Serve until SIGTERM or SIGINT, then finish the in-flight messages. Raise if a thread fails."""
        self._install_signal_handlers()
        settings, run_threads = self.reloader.settings, self._supervisor.run_threads
        if until_drained or (settings.state_dir / DRAIN_REQUEST_FILE).exists():
            self.subscriber.request_drain()
        pipeline = {f"worker-{index}": self._run_worker for index in range(self._worker_count)}
        wake_network = self._queue.wakeup_socket.notify
        report = partial(report_status, settings, self.get_status, lambda: self.drained)
        # The groups stop in reverse order, each within its join timeout in seconds.
        with (
            closing(self._alerts),
            run_threads({"status": report}, 2),
            run_threads({"outbox": self._writer.run}, 30),
            run_threads({"capture": self._capture.run}, 5, self._capture.wake),
            run_threads(extra_targets, 5),
            run_threads({"reload": partial(self.reloader.watch_files, self._apply_settings)}, 2),
            run_threads({"processes": self._pool.run}, 2),
            run_threads(pipeline | {"writer": self._run_writer}, 2, self._queue.close, settings.stuck_s),
            run_threads({"network": self.subscriber.run}, 13, wake_network, settings.stuck_s),
            run_threads(self._alerts.get_thread_targets() | {"results": self._results.run}, 3),
        ):
            notify_systemd("READY=1")
            self._supervise_threads(settings.state_dir / DRAIN_REQUEST_FILE, until_drained)
            notify_systemd("STOPPING=1")
            if failure := self._supervisor.failure:
                self._queue.close()  # The subscriber must not wait for results that may never come.
                raise SensordError(f"{failure}; the broker will redeliver unacknowledged messages")
        counts = self._counters.segment_count, self._counters.rejection_counts.total()
        log.info("stopped after %d segments and %d rejections", *counts)

    def _apply_settings(self, settings: Settings) -> None:
        self._alerts.apply_settings(settings)
        self._capture.wake()

    def _is_ingesting(self) -> bool:
        is_caught_up = self.subscriber.receiver.backlog.lag_s < MAX_LAG_S
        return not self.get_readiness_error() and not self._writer.backlog_count and is_caught_up

    def _install_signal_handlers(self) -> None:
        def request_stop(*_: object) -> None:
            self._stop_requested = True
            self._wakeup_socket.notify()

        signal.signal(signal.SIGTERM, request_stop)
        signal.signal(signal.SIGINT, request_stop)
        signal.signal(signal.SIGHUP, lambda *_: setattr(self.reloader, "reload_requested", True))

    def _supervise_threads(self, drain_request_path: Path, until_drained: bool) -> None:
        while not self._stop_requested and not self._supervisor.check_threads():
            if until_drained or drain_request_path.exists():
                self.subscriber.request_drain()
                if self.subscriber.drained and self._queue.in_flight_count == self._writer.backlog_count == 0:
                    self.drained = True
                    drain_request_path.unlink(missing_ok=True)
                    log.info("drained: the session has ended and the outbox is empty")
                    # Otherwise keep running: a service manager would restart the daemon, which resubscribes.
                    if until_drained:
                        return
            since_ms = self._ingesting_since_ms or time.time_ns() // 10**6
            self._ingesting_since_ms = since_ms if self._is_ingesting() else None
            status = self.get_readiness_error() or self._writer.redis_error or "tagging"
            notify_systemd(f"WATCHDOG=1\nSTATUS={status}")
            self._wakeup_socket.wait(POLL_INTERVAL_S)

    def _run_worker(self, _stop_event: threading.Event, record_heartbeat: Callable[[], None]) -> None:
        self._supervisor.mark_idle()
        while batch := self._queue.get_batch(self.reloader.tagger.batch_size):
            # Process messages with `crash_count > 0` one at a time, so that a second crash is attributed
            # only to the poison message.
            with self._isolation_lock if batch[0].crash_count else nullcontext():
                record_heartbeat()
                self._set_in_progress(batch, True)
                outcomes = self._process_batch(batch)
                self._set_in_progress(batch, False)
                self._supervisor.mark_idle()
            self._queue.set_results(batch, outcomes)
            del batch  # An idle worker must not keep payloads in memory.

    def _process_batch(self, batch: list[Delivery]) -> list[Outcome]:
        settings, outcomes = self.reloader.settings, None
        if model := self.reloader.small_model:
            outcomes = self._pool.process_batch(
                batch, self._queue.in_flight_count, model, settings, self._submit_audio
            )
        return outcomes or process_batch(batch, self.reloader.tagger, settings, self._submit_audio)

    def _submit_audio(self, entry: Entry, audio: Audio, context: Context, manifest: Manifest) -> None:
        self._capture.submit_segment(entry, audio, context, manifest)
        if rules := select_audio_rules(self.reloader.settings.alerts.rules, entry.sensor_id):
            self._capture.submit_excerpt(entry, audio, is_excerpt(rules, entry))

    def _set_in_progress(self, batch: list[Delivery], in_progress: bool) -> None:
        records = [item.state.record for item in batch if item.state.record and not item.rejection_cause]
        self._journal.set_in_progress(records, in_progress)

    def _run_writer(self, stop_event: threading.Event, record_heartbeat: Callable[[], None]) -> None:
        self._supervisor.mark_idle()
        while outcomes := self._queue.get_results(MAX_WRITE_BATCH_SIZE):
            record_heartbeat()
            try:
                self._writer.write_outcomes(outcomes)
            except OutboxFullError as error:
                if not self._counters.storage_error:
                    log.error("%s; messages remain unacknowledged at the broker", error)
                self._counters.storage_error = str(error)
                if stop_event.wait(POLL_INTERVAL_S):
                    return
                continue  # `get_results` returns these outcomes again.
            if self._counters.storage_error:
                log.info("storage has recovered; resuming acknowledgements")
                self._counters.storage_error = None
            self._queue.mark_stored(len(outcomes))
            self._counters.add_outcomes(outcomes)
            self._supervisor.mark_idle()
