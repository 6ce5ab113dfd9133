"""The Grafana dashboard's queries, sent to a running API as the Infinity data source builds them."""

import json
import re
from datetime import UTC, datetime
from functools import reduce

import pytest

from tests.support.daemon import SensorClient, make_wav, run_daemon
from tests.support.entries import get_now_ms, make_entry
from tests.support.servers import DEPLOY_DIRECTORY, run_broker, run_redis, wait_until
from tests.support.web import run_web_server, write_entries

DASHBOARD = json.loads((DEPLOY_DIRECTORY / "grafana/sensord.json").read_text())
VARIABLES = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
QUERIES = {panel["title"]: panel["targets"][0] for panel in DASHBOARD["panels"]}
QUERIES["sensor variable"] = VARIABLES["sensor"]["query"]["infinityQuery"]
SENSOR_ID, HOUR_MS = "Café & 41", 3_600_000


@pytest.fixture(scope="module")
def client():
    """A client of the API, for a calibrated sensor with two days of entries, events and an alert."""
    selectors = [column["selector"] for query in QUERIES.values() for column in query["columns"]]
    tags = {name.removeprefix("present."): 0.9 for name in selectors if name.startswith("present.")}
    starts = [get_now_ms() - index * HOUR_MS for index in range(48, 0, -1)]
    entries = [make_entry(start, sensor_id=SENSOR_ID, calibration_db=110, tags=tags) for start in starts]
    settings = {"timezone": "UTC", "sensors": {SENSOR_ID: {"label": "Square", "calibration_db": 110}}}
    alerts = {"rules": [{"name": "any", "above_dbfs": -90}]}
    with run_broker() as broker, run_redis() as redis:
        write_entries(redis.url, *entries)
        with (
            run_daemon(mqtt_url=broker.url, redis_url=redis.url, alerts=alerts, **settings) as daemon,
            SensorClient(broker.url) as sensor,
        ):
            sensor.publish_message(SENSOR_ID, make_wav(2))
            wait_until(lambda: '"any"' in daemon.fetch_path("/api/v1/alerts")[1])
        with run_web_server(redis_url=redis.url, **settings) as client:
            yield client


def fetch_rows(client, query, hour_count, step):
    """Return the query's rows for the last `hour_count` hours, with Grafana's variables substituted."""
    values = {"sensor": SENSOR_ID, "step": step}
    for name, time_ms in (("__from", get_now_ms() - hour_count * HOUR_MS), ("__to", get_now_ms())):
        values[name] = str(time_ms)
        values[f"{name}:date:YYYY-MM-DD"] = f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d}"
    parameters = {
        parameter["key"]: re.sub(r"\$\{(.*?)\}", lambda match: values[match[1]], parameter["value"])
        for parameter in query["url_options"]["params"]
    }
    response = client.get(query["url"], params=parameters)
    assert response.status_code == 200, response.text
    return response.json()[query["root_selector"]] if query["root_selector"] else response.json()


@pytest.mark.parametrize("title", QUERIES)
def test_query_returns_values_of_declared_type_in_every_column(client, title):
    rows = fetch_rows(client, QUERIES[title], 48, VARIABLES["step"]["current"]["value"])
    for column in QUERIES[title]["columns"]:
        path = column["selector"].split(".")
        values = [reduce(lambda item, key: item and item.get(key), path, row) for row in rows]
        values = [value for value in values if value is not None]
        assert values, column
        if column["type"] != "string":
            assert all(isinstance(value, int | float) for value in values), column
        if column["type"] == "timestamp_epoch":
            assert all(abs(value - get_now_ms()) < 72 * HOUR_MS for value in values), column


@pytest.mark.parametrize(("step", "day_count"), [("60", 2), ("900", 90), ("3600", 365), ("86400", 365)])
def test_queries_succeed_for_each_step_over_its_documented_range(client, step, day_count):
    assert step in VARIABLES["step"]["query"].split(",")
    assert all(fetch_rows(client, query, day_count * 24 - 1, step) for query in QUERIES.values())
