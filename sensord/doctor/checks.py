"""Runs all checks in order."""

from collections.abc import Iterator

from sensord.doctor import broker, host, redis
from sensord.doctor.finding import Finding
from sensord.mqtt.transient_client import LoginInUseError
from sensord.settings import Settings
from sensord.util.errors import SensordError

ERROR_REMEDIES = {
    "state": host.STATE_REMEDY,
    "model": "check the model and device settings; the defaults are the starter model and auto",
    "broker": "check that the broker is running and supports MQTT 5, and check the mqtt_* settings",
    "redis": "check that Redis is running as a primary, and check the redis_* settings",
}


def run_checks(settings: Settings, listen_s: float) -> Iterator[tuple[str, Finding]]:
    """Yield (check name, finding) pairs. An error becomes a failure, and ends only its own check."""
    traffic = broker.TrafficStats(listen_s)
    checks = {
        "settings": host.check_settings(settings),
        "state": host.check_state(settings),
        "model": host.check_model(settings),
        "broker": broker.check_broker(settings),
        "messages": broker.check_live_messages(settings, traffic) if listen_s else (),
        "redis": redis.check_redis(settings, traffic),
    }
    for name, findings in checks.items():
        try:
            yield from ((name, finding) for finding in findings)
        except LoginInUseError as error:
            yield name, Finding("warn", str(error), "run this check with another mqtt_username")
        except (SensordError, OSError) as error:
            yield name, Finding("fail", str(error), ERROR_REMEDIES.get(name, ""))
