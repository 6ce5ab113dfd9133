import pytest

from sensord.mqtt.transient_client import BrokerError
from sensord.publisher.client import OutgoingMessage, Publisher
from sensord.settings import Settings


def test_send_message_calls_on_poll_while_awaiting_puback(broker):
    calls = []
    with Publisher(Settings(mqtt_url=broker.url)) as publisher:
        publisher.on_poll = lambda: calls.append(True)
        with pytest.raises(BrokerError, match="no subscriber"):
            publisher.send_message("sensors/41/audio", OutgoingMessage(b"audio", {}))
    assert calls
