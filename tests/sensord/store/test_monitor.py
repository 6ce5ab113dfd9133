import math

import pytest

from sensord.store.connection import RedisConnection
from sensord.store.monitor import DAY_S, FlushDetector, MemoryForecast, forecast_time_to_full


def test_flush_detector_reports_each_flush_once_even_during_downtime(settings, client):
    with RedisConnection(settings) as connection:
        detector = FlushDetector(connection, settings)
        assert not detector.detect_flush()
        client.flushall()
        assert [detector.detect_flush(), detector.detect_flush()] == [True, False]
        assert not FlushDetector(connection, settings).detect_flush()
        assert not FlushDetector(connection, settings.model_copy(update={"prefix": "other"})).detect_flush()
        client.flushall()
        assert FlushDetector(connection, settings).detect_flush()


def test_forecast_extrapolates_growth_and_needs_an_hour_of_samples():
    samples = [(time_s, 10**9 + 1000 * time_s) for time_s in range(0, 7201, 60)]
    assert forecast_time_to_full(samples, 2 * 10**9) == pytest.approx(10**6 - 7200)
    assert forecast_time_to_full(samples[:30], 2 * 10**9) == math.inf
    assert forecast_time_to_full([(0, 5), (3600, 5), (7200, 4)], 10) == math.inf


def test_memory_forecast_warns_days_before_redis_is_full(settings, client, caplog):
    with RedisConnection(settings) as connection:
        client.config_set("maxmemory", 64 * 2**20)
        forecast = MemoryForecast(connection)
        for day in range(2):
            assert forecast.warning is None
            client.setrange(f"filler-{day}", 10 * 2**20 - 100, "x")
            forecast.sample_memory(day * DAY_S)
    assert 3 * DAY_S < forecast.time_to_full_s < 5 * DAY_S
    assert "will be full in 4 days" in caplog.text
