"""Home Assistant's MQTT discovery: one device for each sensor, with entities for its levels and tags."""

import json
import math
import re
from collections.abc import Iterable

import xxhash

from sensord.results.messages import get_sensor_topics, get_status_topic

MAX_STATE_LENGTH = 255  # Home Assistant's limit.

Component = dict[str, object]


def get_discovery_topic(discovery_prefix: str, topic_prefix: str, sensor_id: str) -> str:
    return f"{discovery_prefix}/device/{_get_device_id(topic_prefix, sensor_id)}/config"


def build_discovery(
    topic_prefix: str,
    sensor_id: str,
    label: str | None,
    tag_keys: Iterable[str],
    *,
    is_calibrated: bool,
    expiry_s: float,
) -> dict[str, object]:
    """Return the device's configuration. Entities become unavailable after `expiry_s` without a state."""
    device_id, topics = _get_device_id(topic_prefix, sensor_id), get_sensor_topics(topic_prefix, sensor_id)
    components = _build_level_components(is_calibrated) | _build_tag_components(tag_keys)
    components["fault"] = {
        "platform": "binary_sensor",
        "name": "Fault",
        "device_class": "problem",
        "entity_category": "diagnostic",
        "value_template": "{{ 'ON' if value_json.faults else 'OFF' }}",
    }
    return {
        "device": {"identifiers": [device_id], "name": label or f"Sensor {sensor_id}", "model": "sensord"},
        "origin": {"name": "sensord"},
        "state_topic": topics.state,
        "availability": [{"topic": get_status_topic(topic_prefix)}, {"topic": topics.availability}],
        "availability_mode": "all",
        "components": {
            name: component | {"unique_id": f"{device_id}_{name}", "expire_after": math.ceil(expiry_s)}
            for name, component in components.items()
        },
    }


def _build_level_components(is_calibrated: bool) -> dict[str, Component]:
    """Levels in dB SPL and in dBFS are separate entities, so that a calibration never mixes their history."""
    components: dict[str, Component] = {}
    for field, name in (("laeq", "LAeq"), ("lamax", "LAFmax")):
        common: Component = {"platform": "sensor", "state_class": "measurement"}
        common["suggested_display_precision"] = 1
        components[f"{field}_dbfs"] = common | {
            "name": f"{name} (dBFS)",
            "unit_of_measurement": "dBFS",
            "enabled_by_default": not is_calibrated,
            "value_template": f"{{{{ value_json.{field}_dbfs }}}}",
        }
        if is_calibrated:
            components[field] = common | {
                "name": name,
                "device_class": "sound_pressure",
                "unit_of_measurement": "dBA",
                "value_template": f"{{{{ value_json.{field} }}}}",
            }
    return components


def _build_tag_components(tag_keys: Iterable[str]) -> dict[str, Component]:
    names_template = f"{{{{ (value_json.names | join(', '))[:{MAX_STATE_LENGTH}] or 'none' }}}}"
    components: dict[str, Component] = {
        "tags": {"platform": "sensor", "name": "Tags", "value_template": names_template}
    }
    for key in sorted(tag_keys):
        level, _, name = key.partition(".")
        # A JSON string is also a Jinja string literal, so a tag's name cannot become template code.
        literal = json.dumps(key, ensure_ascii=False)
        components[_to_identifier(key)] = {
            "platform": "binary_sensor",
            "name": name.replace("-", " ").capitalize() + ("" if level == "coarse" else f" ({level})"),
            "device_class": "sound",
            "enabled_by_default": level == "coarse",
            "value_template": f"{{{{ 'ON' if {literal} in value_json.present else 'OFF' }}}}",
        }
    return components


def _get_device_id(topic_prefix: str, sensor_id: str) -> str:
    return _to_identifier(f"{topic_prefix}/{sensor_id}")


def _to_identifier(text: str) -> str:
    """Return an id of the characters that discovery allows. The digest keeps different texts distinct."""
    digest = xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace"))[:12]
    return f"{re.sub('[^A-Za-z0-9]+', '_', text)[:64]}_{digest}"
