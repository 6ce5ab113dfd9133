"""`sensord drain`"""

import typer

from sensord.commands.flags import SETTINGS_OPTIONS, add_settings_options
from sensord.daemon.drain import drain_daemon, resolve_client_id
from sensord.settings import SettingsSource


@add_settings_options(*SETTINGS_OPTIONS)
def run_drain(source: SettingsSource) -> None:
    """Decommission a daemon without data loss: unsubscribe, tag its backlog, and end its session.

    Pass the daemon's own settings. A running daemon drains itself, then idles until it is stopped.
    A stopped one is drained by this process. If its host no longer exists, pass its --name and --group.
    """
    settings = source.load_settings()
    client_id = resolve_client_id(settings)
    typer.echo(f"Draining {client_id}. This blocks on the broker and Redis; see the daemon's log for errors.")
    drain_daemon(settings, client_id)
    typer.echo(f"{client_id} is drained, and can be stopped and removed. If restarted, it resubscribes.")
