"""`sensord retention`"""

from typing import Annotated

import typer

from sensord.commands.flags import add_settings_options
from sensord.domain.timezones import DAY_MS
from sensord.settings import SettingsSource
from sensord.store.connection import RedisConnection
from sensord.store.retention import get_configured_periods, read_site_periods, store_site_periods


@add_settings_options("redis_url")
def run_retention(
    source: SettingsSource,
    apply: Annotated[bool, typer.Option("--apply", help="Make the configured periods the site's.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Skip the confirmation.")] = False,
) -> None:
    """Show the site's retention periods, or shorten them.

    A longer entry_days or summary_days takes effect when a daemon starts. A shorter one deletes data of
    every sensor, so it takes effect only through --apply.
    """
    settings = source.load_settings()
    configured = get_configured_periods(settings)
    with RedisConnection(settings) as connection:
        connection.check_schema()
        current = configured | read_site_periods(connection)
        # A default must not replace the site's period, because the command may lack the site's settings.
        configured = {name: ms for name, ms in configured.items() if name in settings.model_fields_set}
        for name, period_ms in current.items():
            value = f"{configured[name] / DAY_MS:g}" if name in configured else "not"
            typer.echo(f"{name}: {period_ms / DAY_MS:g} in effect, {value} configured")
        if apply:
            if not yes and any(configured[name] < current[name] for name in configured):
                typer.confirm("Let every sensor's data expire after the configured periods?", abort=True)
            store_site_periods(connection, current | configured)
            typer.echo("Applied. Restart the daemons with these settings.")
