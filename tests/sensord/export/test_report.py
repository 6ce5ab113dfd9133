import html
import json
import re
from dataclasses import replace

import pytest

from sensord.domain.entry_details import EntryDetails
from sensord.domain.measurement import TagSpan
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.export.report import render_report
from sensord.export.report.content import build_report
from sensord.export.report.sources import find_main_sources, list_installed_models
from sensord.model.archive import STARTER_MODEL_PATH, read_model, write_model
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from sensord.util.errors import SensordError
from tests.formats.test_redis import FIXTURE_DIRECTORY, NOON_MS, restore_keys
from tests.support.entries import get_now_ms, make_entry, make_measured_entry, parse_time_ms
from tests.support.servers import run_redis

ZONE = "Europe/Oslo"
START_MS = parse_time_ms("2025-06-06T22:00", ZONE)
END_MS = START_MS + 4 * HOUR_MS
RULE = {"name": "Night limit", "above_db": 55, "period_s": 900, "during": "23:00-07:00"}
MARKUP = '</style><script>alert("x")</script>'
THRESHOLDS = dict.fromkeys(("coarse.music", "coarse.dog", "coarse.rain"), 0.5)
SYMBOLS = {".": (45, None), "m": (60, "coarse.music"), "M": (66, "coarse.music"), "r": (58, "coarse.rain")}
NIGHT = "mm.. mMm. .rr_ _..."  # One symbol per quarter hour from 22:00, and "_" for no audio.
ERROR_RATES = {
    "dataset": "a test set",
    "tags": {"coarse.music": {"precision": 0.8, "recall": 0.65, "positives": 41}},
}


def make_night(sensor_id, model="street@1", calibration_db=120, timezone=ZONE):
    entries = []
    for index, symbol in enumerate(NIGHT.replace(" ", "")):
        if symbol != "_":
            level_db, tag = SYMBOLS[symbol]
            tags = {key: 0.9 * (key == tag) for key in THRESHOLDS}
            values = {"sensor_id": sensor_id, "model": model, "timezone": timezone, "thresholds": THRESHOLDS}
            levels = {"level": level_db - 120.0, "calibration_db": calibration_db}
            entries.append(
                make_entry(START_MS + 900_000 * index, duration=900.0, tags=tags, **values, **levels)
            )
    bark = EntryDetails(spans=(TagSpan("coarse.dog", 30, 36, 0.75, -50.0, -40.0),))
    last = entries.pop()
    lamax = calibration_db and calibration_db - 40.0
    return [
        *entries,
        replace(last, tags=last.tags | {"coarse.dog": 0.75}, details=bark, lamax_dbfs=-40.0, lamax=lamax),
    ]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory, starter = tmp_path_factory.mktemp("report"), read_model(STARTER_MODEL_PATH)
    manifest = starter.manifest.model_copy(update={"scores": {"error_rates": ERROR_RATES}})
    write_model(directory / "model.zip", manifest, starter.files)
    changes = [{"since": "2025-06-07T01:00", "latitude": 59.5, "longitude": 10.25}]
    sensors = {
        "41": {"label": "Mill Lane", "calibration_db": 120, "changes": changes},
        MARKUP: {"label": MARKUP},
    }
    with run_redis() as server:
        rules = [RULE, RULE | {"name": MARKUP, "sensors": [MARKUP]}]
        settings = Settings(
            redis_url=server.url, timezone=ZONE, state_dir=directory, sensors=sensors, alerts={"rules": rules}
        )
        with Writer(settings) as writer:
            writer.write_outcomes(make_night("41", read_model(directory / "model.zip").id))
            writer.write_outcomes(make_night("uncalibrated", calibration_db=None) + make_night(MARKUP))
            writer.write_outcomes(make_night("offsets", timezone="+02:00"))
            writer.write_outcomes([make_entry(sensor_id="offsets", timezone="+01:00")])
        yield settings


@pytest.fixture(scope="module")
def reader(settings):
    with Reader(settings) as reader:
        yield reader


@pytest.fixture
def render_text(reader, settings):
    def render_text(sensor_id="41", start=START_MS, end=END_MS, **options):
        body = render_report(reader, settings, sensor_id, start, end, **options).partition("<body>")[2]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", re.sub("</?b>", "", body))).split())

    return render_text


def test_report_states_exceedances_and_their_sources(render_text):
    text = render_text()
    assert "Night limit was exceeded in 5 of 10 assessed periods of 15 min, for 1 h 15 min in total" in text
    assert "too little usable audio to assess 2 further periods" in text
    assert "Fri 6 Jun, 23:00 to 23:45 55 dB 45 min 66.0 dB +11.0 dB 71.0 dB music (100%)" in text
    assert (
        "Sat 7 Jun, 00:15 to 00:45 55 dB 30 min 58.0 dB +3.0 dB 63.0 dB rain (100%) 30 min marked as rain"
        in text
    )
    assert "Of the time above the limit, 30 min is marked as rain." in text
    assert "Sources are estimated by a model" in text


def test_brief_event_is_not_named_as_source_of_unidentified_noise(settings, reader):
    report = build_report(reader, settings, "41", START_MS, END_MS, ())
    exceedance = report.exceedances[0][0]
    bark = replace(
        report.loudest_events[0].event, started_at=exceedance.start, ended_at=exceedance.start + 6000
    )
    assert find_main_sources([bark], exceedance) == []


def test_source_that_started_days_before_exceedance_is_named(settings, reader):
    values = {"sensor_id": "generator", "duration": 3600.0, "timezone": ZONE, "calibration_db": 120}
    entries = [
        make_entry(START_MS + HOUR_MS * index, level=-60.0 if index > 0 else -90.0, jackhammer=0.9, **values)
        for index in range(-48, 3)
    ]
    with Writer(settings) as writer:
        writer.write_outcomes(entries)
    [(_, [source])] = build_report(reader, settings, "generator", START_MS, END_MS, ()).exceedances
    assert source == ("coarse.machinery-impact", 1, pytest.approx(1))


def test_excluded_audio_does_not_determine_source_of_exceedance(settings, reader):
    start_ms, values = START_MS + HOUR_MS, {"sensor_id": "clipping", "timezone": ZONE}
    entries = [
        make_measured_entry(
            start_ms, [-5.0] * 20, [(0, 10)], tag="coarse.engine", flags=("clipped",), **values
        ),
        make_entry(start_ms + 10_000, duration=890.0, level=-60.0, calibration_db=120, **values),
    ]
    with Writer(settings) as writer:
        writer.write_outcomes(entries)
    [(exceedance, sources)] = build_report(
        reader, settings, "clipping", START_MS, END_MS, ["clipped"]
    ).exceedances
    assert (exceedance.level, sources) == (60, [])


def test_limits_are_assessed_on_version_1_data(redis_server):
    restore_keys(redis_server.url, json.loads((FIXTURE_DIRECTORY / "keys.json").read_text()))
    rules = [
        {"name": str(period_s), "above_db": 55, "period_s": period_s, "min_coverage": 0.001}
        for period_s in (900, 3600)
    ]
    settings = Settings(redis_url=redis_server.url, timezone=ZONE, alerts={"rules": rules})
    with Reader(settings) as reader:
        arguments = reader, settings, "41", NOON_MS, NOON_MS + HOUR_MS
        [hour] = reader.hourly(*arguments[2:])
        assert [result.exceeded_count for result in build_report(*arguments, ()).limits] == [2, 1]
        with reader.connection.use_client() as client:
            client.delete("sensord:{41}:tags")
        assert [result.highest_level for result in build_report(*arguments, ()).limits] == [None, hour.laeq]
        page = render_report(*arguments)
    assert "45 s was stored by sensord 0.1" in page
    assert page.count("not recorded for the audio that sensord 0.1 stored") == 3


def test_report_lists_loudest_event_coverage_and_installation(render_text):
    text = render_text()
    assert "SEL, dB Sat 7 Jun, 01:45:30 dog 0.75 6 s 80.0 70.0 77.8" in text
    assert "Audio used 3 h 30 min 88%" in text
    assert "without usable audio: Sat 7 Jun, 00:45 to 01:15." in text
    assert "Wind detected \N{EN DASH} \N{EN DASH} not assessed" in text
    assert "Sat 7 Jun 2025, 01:00 120 dB 59.50000, 10.25000" in text


def test_exclusion_removes_time_from_limits_and_is_stated(render_text):
    text = render_text(exclude=["rain"])
    assert "exceeded in 3 of 8 assessed periods" in text
    assert "Time marked as rain is excluded: 30 min" in text


def test_error_rates_are_those_of_the_model_that_tagged_the_range(render_text):
    assert "music 20% 35% 41" in render_text()
    assert "dog not measured" in render_text()
    assert "street@1. Its file is not the configured model" in render_text("uncalibrated")


def test_model_without_error_rates_falls_back_to_card(settings, tmp_path):
    starter = read_model(STARTER_MODEL_PATH)
    card = b"# m\n\n## Scores\n\nAP 0.7\n\n## Build\n\nint8\n"
    manifest = starter.manifest.model_copy(update={"scores": {}})
    write_model(tmp_path / "model.zip", manifest, {**starter.files, "card.md": card})
    model = list_installed_models(settings.model_copy(update={"state_dir": tmp_path}))[0]
    assert (model.error_rates, model.card_scores) == (None, "AP 0.7")


def test_uncalibrated_sensor_is_not_compared_with_limit(render_text):
    text = render_text("uncalibrated")
    assert "Night limit could not be assessed" in text
    assert "LAFmax \N{MINUS SIGN}40.0 dBFS" in text


def test_report_uses_stored_utc_offsets(render_text):
    assert "Fri 6 Jun, 23:00 to 23:45 55 dB" in render_text("offsets")


def test_report_is_self_contained_and_escapes_text(reader, settings):
    page = render_report(reader, settings, MARKUP, START_MS, END_MS)
    assert (page.count("</style>"), page.count("<script")) == (1, 0)
    assert not re.search(r"\b(src|href)=|url\(|@import", page)


@pytest.mark.parametrize(
    ("day_count", "chart_count", "is_daily"), [(1, 1, False), (20, 3, False), (366, 1, True)]
)
def test_chart_resolution_follows_range(reader, settings, render_text, day_count, chart_count, is_daily):
    start = END_MS - day_count * DAY_MS
    report = build_report(reader, settings, "41", start, END_MS, ())
    assert (len(report.charts), report.is_daily_chart) == (chart_count, is_daily)
    assert "exceeded in 5 of 10" in render_text(start=start)


def test_range_is_widened_to_hours_and_ends_now(reader, settings):
    scope = build_report(reader, settings, "41", START_MS + 60_000, END_MS - 60_000, ()).scope
    assert (scope.start, scope.end) == (START_MS, END_MS)
    now_ms = get_now_ms()
    assert (
        build_report(reader, settings, "offsets", now_ms - DAY_MS, now_ms + DAY_MS, ()).scope.end
        <= get_now_ms()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sensor_id": "42"}, "no sensor '42'"),
        ({"end": START_MS}, "must end after it starts"),
        ({"start": END_MS - 400 * DAY_MS}, "at most 366 days"),
        ({"start": END_MS, "end": END_MS + HOUR_MS}, "no usable audio from 2025-06-07 02:00 CEST"),
        ({"exclude": ["fog"]}, "cannot exclude 'fog'"),
    ],
)
def test_invalid_request_names_cause(render_text, arguments, message):
    with pytest.raises(SensordError, match=message):
        render_text(**arguments)
