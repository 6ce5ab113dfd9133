from datetime import UTC, datetime

import pytest

from sensord.domain.timestamps import parse_datetime


@pytest.mark.parametrize(
    "value", [1781091000, "1781091000000", "2026-06-10t11:30z", "2026-06-10 07:30-04:00"]
)
def test_parse_datetime_accepts_unix_time_and_rfc_3339(value):
    assert parse_datetime(value) == datetime(2026, 6, 10, 11, 30, tzinfo=UTC)


def test_parse_datetime_returns_naive_datetime_without_offset():
    assert parse_datetime("2026-06-10T11:30").tzinfo is None


@pytest.mark.parametrize("value", ["2026-06-10", "10/06/2026 12:00", "", "nan", "inf", "1e300", "-1e18"])
def test_parse_datetime_raises_value_error_for_invalid_value(value):
    with pytest.raises(ValueError, match=r"expected RFC 3339|out of range|NaN"):
        parse_datetime(value)
