"""`sensord run`"""

import logging

from sensord.commands.flags import SETTINGS_OPTIONS, add_settings_options
from sensord.settings import SettingsSource

log = logging.getLogger(__name__)


@add_settings_options(*SETTINGS_OPTIONS)
def run_daemon(source: SettingsSource) -> None:
    """Run the daemon: read audio from MQTT, and write tags to Redis.

    Flags override SENSORD_* variables, which override the settings file. SIGTERM finishes the in-flight
    messages and exits. The model, sensors and alert rules reload when their files change, and on SIGHUP.
    """
    settings = source.load_settings()

    # Imported lazily, so that --help and settings errors are fast.
    from sensord.daemon.lifecycle import open_daemon
    from sensord.web.health import HealthProbes
    from sensord.web.server import open_http_server

    with open_daemon(source.load_settings, settings, source.path) as daemon:
        render_metrics = daemon.metrics.render_metrics
        probes = HealthProbes(
            daemon.get_liveness_error, daemon.get_readiness_error, render_metrics, daemon.get_status
        )
        with open_http_server(
            settings, probes, lambda: daemon.reloader.settings, daemon.get_capture_status
        ) as http:
            log.info("Redis at %s, state in %s, HTTP at %s", settings.redis_url, settings.state_dir, http.url)
            daemon.run({"http": http.run})
