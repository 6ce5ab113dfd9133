import gc
from contextlib import closing, contextmanager

import pytest

from sensord.daemon.supervisor import ThreadSupervisor
from sensord.demo import servers
from sensord.domain.entry import Rejection
from sensord.mqtt.transient_client import TransientClient
from sensord.settings import Settings
from sensord.subscriber import receiver as receiver_module
from sensord.subscriber import service as subscriber_module
from sensord.subscriber.delivery_journal import DeliveryJournal
from sensord.subscriber.service import Subscriber
from sensord.subscriber.session import read_session_record
from sensord.subscriber.work_queue import WorkQueue
from sensord.util.errors import SensordError
from tests.support.chunks import make_pcm_input
from tests.support.daemon import SensorClient
from tests.support.faults import RewritingProxy
from tests.support.servers import run_broker, wait_until

OUTCOME = Rejection(sensor_id="", topic="", reason="", detail="", received_at=0, identity="")


class SubscriberHarness:
    """A subscriber with no workers or writer: the test dequeues and stores its deliveries."""

    def __init__(self, settings: Settings, journal: DeliveryJournal) -> None:
        self.work_queue = WorkQueue(int(settings.queue_mb * 1e6), worker_count=1)
        self.subscriber = Subscriber(settings, self.work_queue, journal)

    def get_deliveries(self, count: int) -> list:
        wait_until(lambda: self.work_queue.in_flight_count >= count)
        return [self.work_queue.get_batch(1)[0] for _ in range(count)]

    def store_deliveries(self, deliveries: list) -> None:
        self.work_queue.set_results(deliveries, [OUTCOME] * len(deliveries))
        self.work_queue.mark_stored(len(deliveries))

    def consume_payloads(self, count: int) -> list[bytes]:
        payloads = []
        for _ in range(count):
            self.store_deliveries(deliveries := self.get_deliveries(1))
            payloads.append(deliveries[0].message.payload)
        return payloads


@pytest.fixture
def subscribe(tmp_path, monkeypatch):
    monkeypatch.setattr(subscriber_module, "SHUTDOWN_ACK_TIMEOUT_S", 0)
    monkeypatch.setattr(subscriber_module, "DRAIN_IDLE_S", 0.1)

    @contextmanager
    def run_subscriber(broker, ready=True, **values):
        settings = Settings(**{"mqtt_url": broker.url, "state_dir": tmp_path, **values})
        with closing(DeliveryJournal(settings.state_dir / "logbook")) as journal:
            harness = SubscriberHarness(settings, journal)
            supervisor = ThreadSupervisor()
            with (
                closing(harness.work_queue.wakeup_socket) as wakeup_socket,
                supervisor.run_threads({"network": harness.subscriber.run}, 60, wakeup_socket.notify),
            ):
                wait_until(lambda: not ready or harness.subscriber.readiness_error is None)
                yield harness
            assert supervisor.failure is None

    return run_subscriber


def send_payloads(broker, *payloads: bytes, **options) -> None:
    with SensorClient(broker.url) as sender:
        for payload in payloads:
            sender.publish_message("41", payload, **options)


def test_subscriber_receives_payload_and_properties(broker, subscribe):
    payload = bytes(range(256)) * 5000
    with subscribe(broker) as harness:
        # Stock paho disconnects on a byte order mark, and again on every redelivery.
        send_payloads(broker, payload, segment_id="\ufeffé", seq=1)
        (delivery,) = harness.get_deliveries(1)
    assert (delivery.message.topic, delivery.message.payload) == ("sensors/41/audio", payload)
    assert delivery.message.properties == {"segment_id": "\ufeffé", "seq": "1"}


def test_subscriber_acknowledges_only_stored_and_redelivery_keeps_nonce(broker, subscribe):
    with subscribe(broker) as harness:
        send_payloads(broker, b"same", b"same", b"same")
        first = harness.get_deliveries(3)
        harness.store_deliveries(first[:1])
    send_payloads(broker, b"during downtime")
    with subscribe(broker) as harness:
        redelivered = harness.get_deliveries(3)
    assert len({delivery.message.nonce for delivery in first}) == 3
    assert [delivery.message.nonce for delivery in redelivered[:2]] == [
        delivery.message.nonce for delivery in first[1:]
    ]
    assert redelivered[2].message.payload == b"during downtime"


def test_subscriber_discards_acknowledgement_from_previous_session(subscribe, caplog):
    with servers.run_mosquitto() as broker:
        with subscribe(broker) as harness:
            send_payloads(broker, b"old")
            old = harness.get_deliveries(1)
            broker.restart()
            wait_until(
                lambda: (
                    harness.subscriber.session.connection_count == 2
                    and harness.subscriber.readiness_error is None
                )
            )
            send_payloads(broker, b"new")
            (new,) = harness.get_deliveries(1)
            assert new.state.packet_id == old[0].state.packet_id
            harness.store_deliveries(old)
            assert harness.subscriber.session.lost_count == 1
        with subscribe(broker) as harness:
            assert harness.consume_payloads(1) == [b"new"]
    assert "lost the session" in caplog.text


def test_full_queue_applies_backpressure_beyond_keepalive(broker, subscribe):
    payloads = [bytes([index]) * 400_000 for index in range(8)]
    with subscribe(broker, queue_mb=1, mqtt_keepalive_s=1) as harness:
        send_payloads(broker, *payloads)
        wait_until(lambda: harness.subscriber.readiness_error)
        assert harness.work_queue.in_flight_count == 2
        assert harness.consume_payloads(10) == payloads[:2] + payloads


def test_resumed_session_is_ready_before_suback(broker, subscribe):
    with subscribe(broker):
        pass
    send_payloads(broker, *[bytes(400_000)] * 8)
    with subscribe(broker, queue_mb=1) as harness:
        assert harness.subscriber.readiness_error is None
        assert len(harness.consume_payloads(8)) == 8


def test_full_queue_rejects_qos_0(subscribe):
    with servers.run_mosquitto() as broker, subscribe(broker, queue_mb=1) as harness:
        send_payloads(broker, *[bytes(400_000)] * 4, qos=0)
        deliveries = harness.get_deliveries(4)
    reasons = [delivery.rejection_cause and delivery.rejection_cause.reason for delivery in deliveries]
    assert reasons == [None, None, "overloaded", "overloaded"]
    assert harness.work_queue.size_bytes < 1e6


def test_subscriber_skips_and_acknowledges_oversized_message(broker, subscribe, monkeypatch):
    monkeypatch.setattr(receiver_module, "MAX_PAYLOAD_BYTES", 1000)
    with subscribe(broker) as harness:
        send_payloads(broker, bytes(1_000_000), b"next")
        large, small = harness.get_deliveries(2)
        harness.store_deliveries([large])
    assert (large.rejection_cause.reason, large.message.payload, small.message.payload) == (
        "too_large",
        b"",
        b"next",
    )
    with subscribe(broker) as harness:
        assert harness.consume_payloads(1) == [b"next"]


def test_subscriber_ignores_retained_message_on_reconnect(broker, subscribe):
    with subscribe(broker) as harness:
        send_payloads(broker, b"retained", retain=True)
        assert harness.consume_payloads(1) == [b"retained"]
    with subscribe(broker) as harness:
        send_payloads(broker, b"next")
        assert harness.consume_payloads(1) == [b"next"]


@pytest.mark.parametrize(("before", "after"), [(None, "g"), ("g", None), ("g", "h")])
def test_group_change_removes_stale_subscription(broker, subscribe, before, after):
    with subscribe(broker, name="a", group=before):
        pass
    with subscribe(broker, name="a", group=after) as harness:
        send_payloads(broker, b"1", b"2")
        assert harness.consume_payloads(2) == [b"1", b"2"]


def test_drain_consumes_backlog_and_leaves_group(broker, subscribe, tmp_path):
    with subscribe(broker, name="a", group="g"):
        pass
    backlog = [b"%delivery" % index for index in range(300)]
    send_payloads(broker, *backlog)
    (tmp_path / "b").mkdir()
    with (
        subscribe(broker, name="b", group="g", state_dir=tmp_path / "b") as other,
        subscribe(broker, ready=False, name="a", group="g") as harness,
    ):
        harness.subscriber.request_drain()
        assert harness.consume_payloads(300) == backlog
        wait_until(lambda: harness.subscriber.drained)
        send_payloads(broker, b"1", b"2")
        assert other.consume_payloads(2) == [b"1", b"2"]


def test_session_counts_messages_dropped_during_downtime(subscribe, tmp_path):
    with run_broker({"max_queued_messages": 5, "sys_interval": 1}) as broker:
        with subscribe(broker):
            wait_until(lambda: read_session_record(tmp_path).dropped_total == 0)
        send_payloads(broker, *[b"x"] * 12)
        with subscribe(broker) as harness:
            harness.consume_payloads(5)
            wait_until(lambda: harness.subscriber.session.broker_dropped_count >= 7)


def test_session_reports_takeover(broker, subscribe, tmp_path, caplog):
    (tmp_path / "b").mkdir()
    with subscribe(broker) as harness, subscribe(broker, ready=False, state_dir=tmp_path / "b"):
        wait_until(lambda: harness.subscriber.session.takeover_count)
    assert "its own --name" in caplog.text


def test_refused_connection_reports_reason_code(subscribe):
    with run_broker({"allow_anonymous": "false"}) as broker, subscribe(broker, ready=False) as harness:
        wait_until(lambda: "Not authorized" in harness.subscriber.readiness_error)
        with pytest.raises(SensordError, match="refuses the connection"):
            TransientClient(Settings(mqtt_url=broker.url))


def test_subscriber_is_not_ready_without_qos_1(subscribe):
    with run_broker({"max_qos": 0}) as broker, subscribe(broker, ready=False) as harness:
        wait_until(lambda: "did not grant QoS 1" in harness.subscriber.readiness_error)


def test_outgoing_queue_publishes_on_subscriber_connection(broker, subscribe):
    with subscribe(broker) as harness:
        outgoing = harness.subscriber.outgoing
        outgoing.publish_message("sensors/41/audio", b"confirmed")
        assert outgoing.publish_nowait("sensors/41/audio", b"unconfirmed")
        assert harness.consume_payloads(2) == [b"confirmed", b"unconfirmed"]
        with pytest.raises(SensordError, match="wildcard"):
            outgoing.publish_message("alerts/#", b"")
    with pytest.raises(SensordError, match="disconnected"):
        outgoing.publish_message("alerts", b"")


def test_outgoing_queue_survives_collection_of_failed_connection(broker, subscribe):
    broker.stop()
    gc.disable()
    try:
        with subscribe(broker, ready=False) as harness:
            wait_until(lambda: "refused" in harness.subscriber.readiness_error)
            broker.start()
            wait_until(lambda: not harness.subscriber.readiness_error)
            gc.collect()
            harness.subscriber.outgoing.publish_message("sensors/41/audio", b"sent")
            assert harness.consume_payloads(1) == [b"sent"]
    finally:
        gc.enable()


def test_group_refuses_pcm_chunks(broker, subscribe):
    with (
        pytest.raises(SensordError, match="join_under_s = 0"),
        subscribe(broker, group="g", inputs=[make_pcm_input(8000)]),
    ):
        pass
    with subscribe(broker, group="g") as harness:
        send_payloads(broker, bytes(1600), encoding="pcm_s16le", sample_rate=8000)
        assert harness.get_deliveries(1)[0].rejection_cause.reason == "chunk_in_group"


def test_redelivery_without_dup_flag_keeps_nonce(broker, subscribe):
    def clear_dup_flag(packet: bytes) -> bytes:
        return b"\x32" + packet[1:] if packet[0] == 0x3A else packet

    nonces = []
    with closing(RewritingProxy(broker, clear_dup_flag)) as proxy:
        for payloads in ([b"a", b"a", b"b"], []):
            with subscribe(proxy) as harness:
                send_payloads(broker, *payloads)
                nonces.append([delivery.message.nonce for delivery in harness.get_deliveries(3)])
    assert nonces[0] == nonces[1]
    assert len(set(nonces[0])) == 3


def test_group_is_not_ready_if_connack_denies_shared_subscriptions(broker, subscribe):
    def deny_shared_subscriptions(packet: bytes) -> bytes:
        return b"\x20\x05\x00\x00\x02\x2a\x00" if packet[0] == 0x20 else packet

    with (
        closing(RewritingProxy(broker, deny_shared_subscriptions)) as proxy,
        subscribe(proxy, ready=False, group="g") as harness,
    ):
        wait_until(lambda: "no shared subscriptions" in harness.subscriber.readiness_error)


def test_subscriber_omits_sys_topic_after_broker_disconnects_on_it(broker, subscribe):
    def close_on_qos_0_suback(packet: bytes) -> bytes | None:
        return None if packet[0] == 0x90 and packet[-1] == 0 else packet

    with closing(RewritingProxy(broker, close_on_qos_0_suback)) as proxy, subscribe(proxy) as harness:
        session = harness.subscriber.session
        wait_until(lambda: session.connection_count == 2 and not harness.subscriber.readiness_error)
        send_payloads(broker, b"next")
        assert harness.consume_payloads(1) == [b"next"]
    assert (session.connection_count, session.takeover_count) == (2, 0)


def test_refused_filter_is_logged_once_when_broker_disconnects_after_suback(broker, subscribe, caplog):
    def refuse_and_disconnect(packet: bytes) -> bytes:
        return packet[:-1] + b"\x87\xe0\x00" if packet[0] == 0x90 else packet

    with (
        closing(RewritingProxy(broker, refuse_and_disconnect)) as proxy,
        subscribe(proxy, ready=False) as harness,
    ):
        wait_until(lambda: harness.subscriber.session.connection_count > 4)
    assert [record.message for record in caplog.records] == [
        "the broker did not grant QoS 1 on sensors/+/audio (Not authorized)"
    ]
