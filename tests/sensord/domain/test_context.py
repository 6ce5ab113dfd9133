from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from sensord.domain.context import Context, ContextEncoder

MANHATTAN = Context(2018, 20, 2, 14, 40.73, -73.99)
TRAINING_CONTEXTS = [MANHATTAN, Context(2016, 40, 6, 2, 40.69, -73.95), Context()]


def test_raw_encoding_repeats_each_value_across_its_slice():
    expected = [2018] * 4 + [20] * 4 + [2] * 2 + [14] * 4 + [40.73, -73.99]
    np.testing.assert_allclose(
        ContextEncoder.from_contexts(TRAINING_CONTEXTS, "raw").encode_context(MANHATTAN), expected
    )


def test_cyclic_encoding_is_continuous_at_midnight():
    encoder = ContextEncoder.from_contexts(TRAINING_CONTEXTS, "cyclic")
    before, midnight, after = (encoder.encode_context(replace(MANHATTAN, hour=hour)) for hour in (23, 0, 1))
    assert np.linalg.norm(midnight - before) == pytest.approx(np.linalg.norm(midnight - after))
    assert np.abs(midnight).max() <= 1


@pytest.mark.parametrize("encoding", ["raw", "cyclic"])
def test_encode_context_treats_out_of_range_position_and_year_as_unknown(encoding):
    encode_context = ContextEncoder.from_contexts(TRAINING_CONTEXTS, encoding).encode_context
    unknown_position = encode_context(replace(MANHATTAN, latitude=None, longitude=None))
    np.testing.assert_array_equal(encode_context(replace(MANHATTAN, longitude=-3.7)), unknown_position)
    np.testing.assert_array_equal(
        encode_context(replace(MANHATTAN, year=2027)), encode_context(replace(MANHATTAN, year=None))
    )
    np.testing.assert_allclose(
        encode_context(Context()),
        np.mean([encode_context(c) for c in TRAINING_CONTEXTS[:2]], axis=0),
        atol=1e-3,
    )


def test_from_local_time_uses_iso_year_around_new_year():
    assert Context.from_local_time(datetime(2024, 12, 31, 5, tzinfo=UTC)) == Context(2025, 1, 1, 5)
    assert Context.from_local_time(datetime(2027, 1, 2, 5, tzinfo=UTC)) == Context(2026, 53, 5, 5)
