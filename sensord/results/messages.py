"""The topics and payloads of the results on MQTT."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from sensord.domain.entry import LEVEL_FIELDS, Entry, rank_tags_by_name

ONLINE, OFFLINE = b"online", b"offline"


class SensorTopics(NamedTuple):
    state: str
    availability: str


def get_status_topic(prefix: str) -> str:
    """Return the topic that says whether the results are being kept current."""
    return f"{prefix}/status"


def get_sensor_topics(prefix: str, sensor_id: str) -> SensorTopics:
    """Return the sensor's topics. Its id is percent-encoded, so that it is one level and has no wildcard."""
    base = f"{prefix}/{quote(sensor_id, safe=':', errors='backslashreplace')}"
    return SensorTopics(f"{base}/state", f"{base}/availability")


def build_state(entry: Entry, faults: Sequence[str]) -> dict[str, object]:
    """Return the entry as in the HTTP API, with its present tags and the sensor's faults."""
    state = entry.to_json_object() | {
        "present": entry.present,
        "names": list(rank_tags_by_name(entry.tags, entry.present)),
        "faults": [fault for fault in faults if fault != "imported"],
    }
    # A dead microphone's level would enter a consumer's statistics as a very quiet time.
    return state | dict.fromkeys(LEVEL_FIELDS) if "silent" in entry.flags else state
