from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from sensord.domain.event import EVENT_FIELDS
from sensord.settings import Settings
from sensord.store.connection import RedisConnection
from sensord.store.daemons import DaemonStatus, write_daemon_status
from tests.support.entries import get_now_ms, parse_time_ms
from tests.support.servers import run_redis
from tests.support.web import (
    HEALTHY_PROBES,
    make_alert,
    make_engine_entry,
    run_web_server,
    write_alerts,
    write_entries,
)

HOUR_MS, DAY_MS = 3_600_000, 86_400_000
MIDNIGHT_MS = (get_now_ms() // DAY_MS - 2) * DAY_MS
SPECIAL_CHARACTER_ID = "a/../b {é} ?&=+%"
DOG = {"model": "fine", "tags": {"coarse.engine": 0.1, "coarse.dog": 0.8, "fine.bark": 0.7}}
ENGINE = {"model": "fine", "tags": {"coarse.engine": 0.9, "coarse.dog": 0.1, "fine.bark": 0.1}}


@pytest.fixture(scope="module")
def client():
    with (
        run_redis() as server,
        run_web_server(redis_url=server.url, sensors={"41": {"label": "Park"}}) as client,
    ):
        write_entries(
            server.url,
            make_engine_entry(SPECIAL_CHARACTER_ID, laeq=None, lamax=None),
            # A backlog, out of order: at 08:00 two dogs at 70 dB, and at 10:00 an engine at 60 dB.
            make_engine_entry(at=MIDNIGHT_MS + 10 * HOUR_MS, **ENGINE, received_at=get_now_ms()),
            *(
                make_engine_entry(
                    at=MIDNIGHT_MS + 8 * HOUR_MS + ms, level=70, **DOG, received_at=get_now_ms()
                )
                for ms in (10_000, 0)
            ),
            make_engine_entry(**ENGINE),
            make_engine_entry("swapped", at=MIDNIGHT_MS),
            make_engine_entry(
                "swapped", at=MIDNIGHT_MS + 10_000, model="new", tags={"coarse.engine": 0, "coarse.bell": 1}
            ),
            make_engine_entry("paris", timezone="Europe/Paris"),
            make_engine_entry("backlog", at=MIDNIGHT_MS, flags=("simulated",), received_at=get_now_ms()),
            make_engine_entry("recalibrated", at=MIDNIGHT_MS, level=90, laeq=None, lamax=None),
            make_engine_entry("recalibrated", at=MIDNIGHT_MS + HOUR_MS, level=50),
            *(
                make_engine_entry(
                    "steady", at=MIDNIGHT_MS + (7 - 72 + n) * HOUR_MS, level=50 + 10 * (n // 24)
                )
                for n in range(48)
            ),
        )
        yield client


def get_endpoint(client, path, start=MIDNIGHT_MS, end=MIDNIGHT_MS + DAY_MS, **query):
    """Request sensor 41 over the range, which is omitted for /sensor and if `query` has dates."""
    times = {} if path == "sensor" or "first" in query else {"from": start, "to": end}
    return client.get(f"/api/v1/{path}", params={"sensor_id": "41", **times, **query})


def test_sensors_returns_level_tags_and_health(client):
    sensors = {sensor["sensor_id"]: sensor for sensor in client.get("/api/v1/sensors").json()["sensors"]}
    park, backlog = sensors["41"], sensors["backlog"]
    assert (park["label"], park["laeq"], park["present"], park["stale"]) == (
        "Park",
        60,
        ["coarse.engine"],
        False,
    )
    assert (backlog["quiet"], backlog["stale"]) == (False, True)
    assert (park["faults"], backlog["faults"], sensors["swapped"]["faults"]) == ([], ["stale"], ["quiet"])
    assert get_endpoint(client, "sensor", sensor_id="backlog").json()["faults"] == ["stale"]


def test_sensor_id_may_contain_special_characters(client):
    latest = get_endpoint(client, "sensor", sensor_id=SPECIAL_CHARACTER_ID).json()["latest"]
    assert (latest["sensor_id"], latest["laeq"], latest["coarse"]["engine"]) == (
        SPECIAL_CHARACTER_ID,
        None,
        0.9,
    )


def test_series_orders_backlog_by_recording_time_with_null_gaps(client):
    hours = get_endpoint(client, "series", step=3600).json()
    assert [hour["laeq"] for hour in hours[7:12]] == [None, 70, None, 60, None]
    assert (hours[8]["present"]["coarse"]["dog"], hours[9]["present"]) == (1, None)
    steps = get_endpoint(
        client, "series", MIDNIGHT_MS + 8 * HOUR_MS, MIDNIGHT_MS + 8 * HOUR_MS + 30_000, step=10
    ).json()
    assert [step["probability"] and step["probability"]["coarse"]["dog"] for step in steps] == [
        0.8,
        0.8,
        None,
    ]


def test_time_accepts_unescaped_plus_in_offset(client):
    query = "sensor_id=41&from=2026-06-01T12:00:00+02:00&to=2026-06-01T13:00:00%2B02:00&step=3600"
    [hour] = client.get(f"/api/v1/series?{query}").json()
    assert hour["time"] == parse_time_ms("2026-06-01T10:00", "UTC")


def test_entries_are_sorted_by_recording_time_and_limited(client):
    times = [entry["recorded_at"] for entry in get_endpoint(client, "entries", limit=2).json()]
    assert times == [MIDNIGHT_MS + 8 * HOUR_MS, MIDNIGHT_MS + 8 * HOUR_MS + 10_000]


def test_time_accepts_rfc_3339_seconds_and_milliseconds(client):
    start_values = (
        datetime.fromtimestamp(MIDNIGHT_MS / 1000, UTC).isoformat(),
        MIDNIGHT_MS // 1000,
        MIDNIGHT_MS,
    )
    for start in start_values:
        assert [hour["laeq"] for hour in get_endpoint(client, "hourly", start).json()] == [70, 60]


def test_history_returns_source_shares_and_weekly_profile(client):
    history, day = get_endpoint(client, "history").json(), datetime.fromtimestamp(MIDNIGHT_MS / 1000, UTC)
    dog, bark, engine = history["sources"]
    assert bark == dog | {"tag": "fine.bark"}
    assert (dog["tag"], dog["level"], engine["level"]) == ("coarse.dog", 70, 60)
    assert (dog["energy_share"], dog["time_share"]) == pytest.approx((20 / 21, 2 / 3), abs=1e-3)
    assert [hour["laeq"] for hour in history["week"][day.weekday()][8:11]] == [70, None, 60]
    assert history["days"] == get_endpoint(client, "daily", first=day.date(), last=day.date()).json()
    assert history["total"]["laeq"] == pytest.approx(68.45, abs=0.01)


def test_history_of_year_has_same_sources_as_its_only_day(client):
    year, day = (
        get_endpoint(client, "history", MIDNIGHT_MS - days * DAY_MS, step=86_400).json() for days in (364, 0)
    )
    assert year["sources"] == day["sources"]
    assert [point["laeq"] for point in year["series"]] == [None] * 364 + [day["total"]["laeq"]]


def test_tag_share_excludes_time_of_models_without_tag(client):
    history = get_endpoint(client, "history", sensor_id="swapped").json()
    shares = {source["tag"]: (source["time_share"], source["energy_share"]) for source in history["sources"]}
    assert shares == {"coarse.engine": (0.5, 0.5), "coarse.bell": (1, 1)}


def test_series_marks_simulated_data_at_every_step_size(client):
    for step in (1800, 3600):
        points = get_endpoint(client, "series", sensor_id="backlog", step=step).json()
        assert [point["simulated"] for point in points[:2]] == [True, False]


def test_series_defaults_to_hourly_step_beyond_entry_retention(client):
    assert len(get_endpoint(client, "series").json()) == 24 * 60
    assert (
        len(get_endpoint(client, "series", MIDNIGHT_MS - 9 * DAY_MS, MIDNIGHT_MS - 8 * DAY_MS).json()) == 24
    )


def test_history_days_start_at_local_midnight_across_dst_transition(client):
    days = get_endpoint(
        client, "history", "2026-10-24T12:00Z", "2026-10-26T12:00Z", sensor_id="paris", step=86_400
    )
    midnights = [parse_time_ms(f"2026-10-{day}T00:00", "Europe/Paris") for day in (24, 25, 26)]
    assert [day["time"] for day in days.json()["series"]] == midnights


def test_history_does_not_mix_calibrated_and_uncalibrated_levels(client):
    history = get_endpoint(client, "history", sensor_id="recalibrated").json()
    assert history["total"]["laeq"] == history["sources"][0]["level"] == 50


@pytest.mark.parametrize(
    ("path", "query", "cause"),
    [
        ("series", {"start": 0}, "at most 400 days"),
        ("series", {"step": 1}, "10,000 points"),
        ("series", {"start": MIDNIGHT_MS - 3 * DAY_MS, "step": 600}, "multiple of 900"),
        ("series", {"step": 0}, "step: "),
        ("series", {"start": MIDNIGHT_MS + DAY_MS}, "before"),
        ("history", {"start": "2026-01-01T00:00"}, "timezone"),
        ("history", {"start": "9999-12-30T00:00Z", "end": "9999-12-31T00:00Z"}, "years 1970 to 9000"),
        ("entries", {"limit": 10**9}, "limit: "),
        ("daily", {"first": "2020-01-01", "last": "2026-01-01"}, "400 days"),
        ("lden", {"first": "2026-01-02", "last": "2026-01-01"}, "must not be after"),
        ("events", {"first": "2026-01-02"}, "both `first` and `last`"),
        ("events", {"tag": "dog"}, "No model has the tag 'dog'"),
        ("hourly", {"exclude": "wind,snow"}, "not 'snow'"),
    ],
)
def test_query_over_limit_returns_400_with_cause(client, path, query, cause):
    response = get_endpoint(client, path, **query)
    assert response.status_code == 400
    assert cause in response.json()["detail"]


def test_unknown_sensor_returns_404(client):
    assert get_endpoint(client, "series", sensor_id="unknown").status_code == 404


def test_openapi_schema_is_served(client):
    assert "/api/v1/series" in client.get("/api/v1/openapi.json").json()["paths"]


def test_every_data_route_refuses_unknown_parameter(client):
    paths = [path for path in client.get("/api/v1/openapi.json").json()["paths"] if "review" not in path]
    assert len(paths) >= 13
    for path in paths:
        response = client.get(path, params={"since": 1})
        assert (response.status_code, "Unknown parameter 'since'" in response.text) == (400, True), path


def test_events_have_export_columns_and_are_filtered_ordered_and_paged(client):
    dog, engine = (get_endpoint(client, "events", tag=tag).json() for tag in ("coarse.dog", "coarse.engine"))
    start = MIDNIGHT_MS + 8 * HOUR_MS
    assert list(dog[0]) == list(EVENT_FIELDS)
    assert [(event["started_at"], event["ended_at"], event["laeq"]) for event in dog] == [
        (start, start + 20_000, 70)
    ]
    assert dog[0]["sel"] == pytest.approx(83.01, abs=0.01)
    for order in ("time", "loudest"):
        assert get_endpoint(client, "events", order=order, offset=2, limit=1).json() == engine


def test_series_has_15_minute_levels_over_long_range(client):
    points = get_endpoint(client, "series", MIDNIGHT_MS - 30 * DAY_MS, step=900).json()
    assert [(point["time"], point["laeq"]) for point in points if point["covered_s"]] == [
        (MIDNIGHT_MS + 8 * HOUR_MS, 70),
        (MIDNIGHT_MS + 10 * HOUR_MS, 60),
    ]


def test_lden_covers_range_of_dates(client):
    first = datetime.fromtimestamp(MIDNIGHT_MS / 1000, UTC).date() - timedelta(days=3)
    dates = {"sensor_id": "steady", "first": first, "last": first + timedelta(days=1)}
    levels = get_endpoint(client, "lden", **dates).json()
    # The energy mean of a day at 50 dB and a day at 60 dB, and the penalties of a constant level.
    assert (levels["lnight"], levels["lden"]) == pytest.approx((57.40, 57.40 + 6.40), abs=0.01)
    history = get_endpoint(client, "history", **dates).json()
    assert (history["period_levels"], [day["lday"] for day in history["days"]]) == (levels, [50, 60])


def test_dates_are_local_to_sensor(client):
    history = get_endpoint(client, "history", sensor_id="paris", first="2026-10-25", last="2026-10-25").json()
    assert history["from"] == parse_time_ms("2026-10-25T00:00", "Europe/Paris")
    assert (history["to"] - history["from"], len(history["quarters"])) == (25 * HOUR_MS, 100)


def test_status_names_model_and_errors_without_client_id(redis_server):
    status = DaemonStatus(
        name="a", client_id="secret-a", group="city", model="street@1", broker_error="refused"
    )
    with RedisConnection(Settings(redis_url=redis_server.url)) as connection:
        for name, group in (("b", "city"), ("c", "other")):
            member = DaemonStatus(name=name, client_id=f"secret-{name}", group=group, is_running=False)
            write_daemon_status(connection, member)
    probes = replace(HEALTHY_PROBES, get_status=lambda: status)
    with run_web_server(probes, redis_url=redis_server.url) as client:
        response = client.get("/api/v1/status")
    assert response.json()["model"] == "street@1"
    assert response.json()["errors"] == ["MQTT broker: refused", "Daemon b: the daemon is not running"]
    assert "secret" not in response.text


def test_alerts_are_filtered_by_sensor_and_range_and_paged(redis_server):
    def list_episodes(**query):
        return [int(alert["episode"]) for alert in client.get("/api/v1/alerts", params=query).json()]

    start = parse_time_ms("2026-06-01T12:00")
    write_alerts(
        redis_server.url,
        *(make_alert(n, started_at=start + n * DAY_MS, state="closed" if n else "open") for n in range(5)),
        *(make_alert(n, started_at=start + n * DAY_MS, sensor_id="busy") for n in range(5, 55)),
    )
    with run_web_server(redis_url=redis_server.url, timezone="UTC") as client:
        assert list_episodes() == [0, *range(54, 34, -1)]
        assert list_episodes(sensor_id="41", limit=2) == [0, 4, 3]
        assert list_episodes(sensor_id="41", limit=2, offset=2) == [2, 1]
        assert (list_episodes(state="open"), list_episodes(state="closed", limit=1)) == ([0], [54])
        assert list_episodes(**{"from": "2026-07-24T00:00Z"}) == [54, 53]
        assert list_episodes(first="2026-06-01", last="2026-06-03") == [2, 1, 0]
        assert list_episodes(first="2026-06-01", last="2026-06-03", offset=1, limit=1) == [1]
        assert list_episodes(first="2026-06-01", last="2026-06-03", state="open") == [0]


def test_redis_outage_returns_503_without_password(redis_server):
    redis_server.stop()
    with run_web_server(redis_url=redis_server.url.replace("//", "//:hunter2@")) as client:
        response = client.get("/api/v1/sensors")
        assert client.get("/healthz").status_code == 200
    assert response.status_code == 503
    assert "cannot be reached" in response.text
    assert "hunter2" not in response.text
