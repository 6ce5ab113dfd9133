from contextlib import closing

import pytest
from typer.testing import CliRunner

from sensord.cli import app
from sensord.domain.timezones import DAY_MS
from sensord.store.durable_writer import DurableWriter
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry

ENTRIES_KEY = "sensord:{41}:tags"


@pytest.fixture
def old_id(settings, client):
    """The stream id of a two-day-old entry, on a site with the default retention."""
    stream_id = client.xadd(ENTRIES_KEY, make_entry().to_redis_fields(), f"{get_now_ms() - 2 * DAY_MS}-0")
    with Writer(settings) as writer:
        writer.write_outcomes([make_entry(get_now_ms() - DAY_MS)])
    return stream_id


def write_and_sweep(settings, **overrides):
    with Writer(settings.model_copy(update=overrides)) as writer:
        writer.write_outcomes([make_entry()])
        writer.sweep_expired_data()


@pytest.mark.parametrize("has_stored_periods", [True, False])
def test_trial_run_with_short_retention_deletes_nothing(settings, client, old_id, has_stored_periods):
    if not has_stored_periods:
        client.delete("sensord:retention")
    write_and_sweep(settings, entry_days=0.1, summary_days=1)
    assert client.xrange(ENTRIES_KEY, old_id, old_id)
    assert client.pttl(ENTRIES_KEY) > 2 * DAY_MS
    assert min(map(client.pttl, client.keys("*summaries*"))) > 399 * DAY_MS


def test_new_site_takes_short_retention_from_first_daemon(settings, client):
    write_and_sweep(settings, entry_days=0.5)
    assert client.pttl(ENTRIES_KEY) <= DAY_MS / 2


def test_retention_command_shortens_after_confirmation_in_full_redis(settings, client, old_id):
    command = ["retention", "--redis-url", settings.redis_url, "--set", "entry_days=1"]
    assert "entry_days: 3 in effect, 1 configured" in CliRunner().invoke(app, command).output
    assert CliRunner().invoke(app, [*command, "--apply"], input="n\n").exit_code == 1
    assert client.hget("sensord:retention", "entry_days") == str(3 * DAY_MS)

    client.config_set("maxmemory", 1)
    assert CliRunner().invoke(app, [*command, "--apply"], input="y\n").exit_code == 0
    with Writer(settings.model_copy(update={"entry_days": 1})) as writer:
        writer.sweep_expired_data()
    assert not client.xrange(ENTRIES_KEY, old_id, old_id)


def test_retention_command_keeps_period_that_is_not_configured(settings, client, old_id):
    client.hset("sensord:retention", "summary_days", 1000 * DAY_MS)
    command = ["retention", "--redis-url", settings.redis_url, "--set", "entry_days=1", "--apply", "--yes"]
    assert "summary_days: 1000 in effect, not configured" in CliRunner().invoke(app, command).output
    assert client.hmget("sensord:retention", "entry_days", "summary_days") == [
        str(DAY_MS),
        str(1000 * DAY_MS),
    ]


def test_only_daemon_startup_lengthens_site_period(settings, client, old_id):
    with closing(DurableWriter(settings.model_copy(update={"entry_days": 30}))) as daemon_writer:
        daemon_writer.open()
        assert client.hget("sensord:retention", "entry_days") == str(30 * DAY_MS)
        client.hset("sensord:retention", "entry_days", DAY_MS)
        daemon_writer.write_outcomes([make_entry()])
    write_and_sweep(settings)  # As an import without the site's settings does.
    assert client.hget("sensord:retention", "entry_days") == str(DAY_MS)


def test_latest_entry_expires_with_short_summary_period(settings, client):
    write_and_sweep(settings, summary_days=30)
    assert 29 * DAY_MS < client.pttl("sensord:{41}:latest") <= 30 * DAY_MS
