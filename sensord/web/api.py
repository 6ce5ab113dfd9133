"""The data API: `Reader` queries as JSON, with limits that prevent queries from slowing down tagging."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import datetime
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import HTMLResponse
from pydantic_core import to_json

from sensord.analytics.health import SensorState
from sensord.analytics.limits import list_limit_spans
from sensord.domain.event import Event
from sensord.domain.timezones import DAY_MS, HOUR_MS, get_hour_start_ms, parse_timezone
from sensord.export.report import render_report
from sensord.settings import Settings
from sensord.store.clock import SensorClock
from sensord.store.daemons import DaemonStatus
from sensord.store.reader import Reader
from sensord.util.errors import SensordError
from sensord.web import parameters
from sensord.web.history import build_history, build_hour, serialize_point
from sensord.web.parameters import MAX_ENTRY_RANGE_DAYS, TimeRange, get_now_ms
from sensord.web.status import build_daemon_status, serialize_alert, serialize_sensor_health

MAX_CONCURRENT_QUERIES = 2
# The report has inline styles, which the dashboard's policy forbids, and no script.
REPORT_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
}

NoQuery = Annotated[parameters.Parameters, Query()]
RangeQuery = Annotated[parameters.SensorRangeParameters, Query()]
DateQuery = Annotated[parameters.DateParameters, Query()]


def create_data_router(
    get_settings: Callable[[], Settings], reader: Reader, get_status: Callable[[], DaemonStatus] | None = None
) -> APIRouter:
    """`get_status` is that of the daemon in this process. A route's `name` is in its OpenAPI operation ID."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_QUERIES)

    async def limit_concurrency() -> AsyncIterator[None]:
        async with semaphore:
            yield

    router, dependencies = APIRouter(), [Depends(limit_concurrency, scope="function")]
    router.include_router(_create_fleet_router(get_settings, reader), dependencies=dependencies)
    router.include_router(_create_sensor_router(get_settings, reader), dependencies=dependencies)

    @router.get("/status", name="status")
    def get_daemon_status(_: NoQuery) -> Response:
        """The model in service, and the reasons why new segments are not reaching Redis."""
        return _to_response(build_daemon_status(get_status() if get_status else None, reader.connection))

    @router.get("/site", include_in_schema=False)
    async def get_dashboard_settings(_: NoQuery) -> Response:
        settings = get_settings()
        has_review = settings.review_token is not None
        excerpt_rules = [rule.name for rule in settings.alerts.rules if has_review and rule.keep_audio]
        map_settings = settings.model_dump(include={"map_tiles", "map_attribution"})
        return _to_response(map_settings | {"has_review": has_review, "excerpt_rules": excerpt_rules})

    return router


def _create_fleet_router(get_settings: Callable[[], Settings], reader: Reader) -> APIRouter:
    router = APIRouter()

    @router.get("/sensors", name="sensors")
    def list_sensors(_: NoQuery) -> Response:
        """The position, level, present tags and health of every stored, configured or rejected sensor."""
        settings = get_settings()
        sensors = [serialize_sensor_health(item, settings) for item in reader.list_sensor_health(settings)]
        return _to_response({"now": get_now_ms(), "sensors": sensors})

    @router.get("/sensor", name="sensor")
    def get_sensor(query: Annotated[parameters.SensorParameters, Query()]) -> Response:
        """The status of one sensor, with its latest entry and the thresholds of that entry's model."""
        settings = get_settings()
        if not (matches := reader.list_sensor_health(settings, query.sensor_id)):
            raise _create_unknown_sensor_error(query.sensor_id)
        entry = matches[0].state.latest if matches[0].state else None
        latest = {"latest": entry and entry.to_json_object(), "thresholds": entry and entry.thresholds}
        return _to_response({"now": get_now_ms()} | serialize_sensor_health(matches[0], settings) | latest)

    @router.get("/alerts", name="alerts")
    def list_alerts(query: Annotated[parameters.AlertParameters, Query()]) -> Response:
        """A page of the episodes that started in the range, newest first.

        Without a range, the page has closed episodes, and the first page starts with every open one.
        """
        settings, sensor_id = get_settings(), query.sensor_id

        def to_unix_ms(local_time: datetime) -> int:
            if sensor_id:
                return reader.get_clocks([sensor_id])[sensor_id].to_unix_ms(local_time)
            return round(local_time.replace(tzinfo=settings.get_site_timezone()).timestamp() * 1000)

        bounds, state, alerts = query.resolve_bounds(to_unix_ms), query.state, []
        if bounds == (None, None):
            if state != "closed" and not query.offset:
                alerts = [alert for alert in reader.open_alerts() if sensor_id in (None, alert.sensor_id)]
            state = "closed"
        if query.state in (None, state):
            episodes = reader.episodes(sensor_id, *bounds)
            matches = (alert for alert in episodes if state in (None, alert.state))
            alerts += islice(matches, query.offset, query.offset + query.limit)
        zones = reader.get_timezones(list({alert.sensor_id for alert in alerts if not alert.timezone}))
        return _to_response([serialize_alert(a, settings, zones.get(a.sensor_id, "UTC")) for a in alerts])

    return router


def _create_sensor_router(get_settings: Callable[[], Settings], reader: Reader) -> APIRouter:
    router = APIRouter()

    def find_sensor(sensor_id: str) -> SensorState:
        if state := reader.sensor(sensor_id):
            return state
        raise _create_unknown_sensor_error(sensor_id)

    def resolve_range(query: parameters.SensorRangeParameters) -> tuple[str, TimeRange]:
        """Return the sensor's time zone, and the range with its dates resolved in that zone."""
        timezone = find_sensor(query.sensor_id).timezone
        clock = SensorClock(reader.connection, query.sensor_id, parse_timezone(timezone))
        return timezone, query.resolve_range(clock.to_unix_ms)

    @router.get("/entries", name="entries")
    def list_entries(query: Annotated[parameters.EntryParameters, Query()]) -> Response:
        """The first `limit` entries in the range, sorted by recording time."""
        entries = islice(reader.entries(query.sensor_id, *resolve_range(query)[1]), query.limit)
        return _to_response([entry.to_json_object() for entry in entries])

    @router.get("/events", name="events")
    def list_events(query: Annotated[parameters.EventParameters, Query()]) -> Response:
        """A page of the events that start in the range, by start time or by descending LAmax."""
        (_, span), stop = resolve_range(query), query.offset + query.limit
        if query.tag and not any(query.tag in tags for tags in reader.get_thresholds().values()):
            raise SensordError(f"No model has the tag {query.tag!r}. Expected a key such as coarse.dog.")
        sensor_id, tag, exclude = query.sensor_id, query.tag or None, query.conditions
        events: Iterable[Event] = (
            reader.find_loudest_events(sensor_id, *span, stop, tag, exclude=exclude)
            if query.order == "loudest"
            else reader.events(sensor_id, *span, tag, exclude=exclude)
        )
        return _to_response([event.to_json_object() for event in islice(events, query.offset, stop)])

    @router.get("/series", name="series")
    def get_series(query: Annotated[parameters.SeriesParameters, Query()]) -> Response:
        """Levels and tags at fixed steps of recording time, with nulls for gaps."""
        _, span = resolve_range(query)
        step_s = query.resolve_step_s(span, get_settings().entry_days)
        with_tags = not step_s % 3600 or span.end - span.start <= MAX_ENTRY_RANGE_DAYS * DAY_MS
        points = reader.series(query.sensor_id, *span, step_s, exclude=query.conditions, with_tags=with_tags)
        return _to_response([serialize_point(point) for point in points])

    @router.get("/hourly", name="hourly")
    def list_hourly_summaries(query: Annotated[parameters.SummaryParameters, Query()]) -> Response:
        """The summaries of the hours that start in the range."""
        _, span = resolve_range(query)
        return _to_response(list(reader.hourly(query.sensor_id, *span, exclude=query.conditions)))

    @router.get("/daily", name="daily")
    def list_daily_levels(query: DateQuery) -> Response:
        """Lday, Levening, Lnight and Lden for each local date from `first` to `last`, inclusive."""
        sensor_id = find_sensor(query.sensor_id).sensor_id
        return _to_response(reader.daily(sensor_id, query.first, query.last, exclude=query.conditions))

    @router.get("/lden", name="lden")
    def get_period_levels(query: DateQuery) -> Response:
        """Lday, Levening, Lnight and Lden over all those dates together, or null without audio."""
        sensor_id, dates = find_sensor(query.sensor_id).sensor_id, (query.first, query.last)
        return _to_response(reader.compute_period_levels(sensor_id, *dates, exclude=query.conditions))

    @router.get("/limits", name="limits")
    def list_limits(query: RangeQuery) -> Response:
        """The intervals of the range in which each level rule applies to the sensor."""
        timezone, span = resolve_range(query)
        limits = list_limit_spans(
            get_settings().alerts.rules, query.sensor_id, *span, parse_timezone(timezone)
        )
        return _to_response([limit._asdict() for limit in limits])

    @router.get("/history", name="history")
    def get_history(query: Annotated[parameters.HistoryParameters, Query()]) -> Response:
        """Totals, series, weekly profile, sources and daily levels. `step` is rounded up to whole hours."""
        history = build_history(
            reader,
            query.sensor_id,
            *resolve_range(query),
            step_ms=math.ceil(query.step / 3600) * HOUR_MS,
            start_hours=get_settings().periods.start_hours,
            in_dbfs=query.dbfs,
        )
        return _to_response(history)

    @router.get("/hour", include_in_schema=False)
    def get_hour(query: RangeQuery) -> Response:
        timezone, span = resolve_range(query)
        start_ms = get_hour_start_ms(span.start, parse_timezone(timezone))
        return _to_response(build_hour(reader, query.sensor_id, start_ms))

    @router.get("/report", name="report", response_class=HTMLResponse)
    def get_report(query: Annotated[parameters.SummaryParameters, Query()]) -> Response:
        """The HTML report that `sensord report` writes."""
        _, span = resolve_range(query)
        html = render_report(reader, get_settings(), query.sensor_id, *span, exclude=query.conditions)
        return HTMLResponse(html, headers=REPORT_HEADERS)

    return router


def _create_unknown_sensor_error(sensor_id: str) -> HTTPException:
    return HTTPException(404, f"No data has been received from sensor {sensor_id!r}.")


def _to_response(content: object) -> Response:
    """Bypass FastAPI's pure-Python encoder, which is too slow for a year of hourly summaries."""
    return Response(to_json(content), media_type="application/json")
