from sensord.util.backoff import ExponentialBackoff


def test_delay_grows_to_limit_and_restarts_after_reset():
    backoff = ExponentialBackoff(1, 5)
    assert [backoff.record_failure() for _ in range(5)] == [1, 2, 4, 5, 5]
    assert backoff.failure_count == 5
    backoff.reset()
    assert (backoff.failure_count, backoff.record_failure()) == (0, 1)


def test_delay_grows_from_overridden_limit():
    backoff = ExponentialBackoff(1, 100, factor=3)
    assert [backoff.record_failure(max_s) for max_s in (None, None, 2, None)] == [1, 3, 2, 6]


def test_jitter_scales_delay_by_half_to_one():
    backoff = ExponentialBackoff(8, 8, jitter=True)
    delays_s = {backoff.record_failure() for _ in range(2000)}
    assert 4 <= min(delays_s) < max(delays_s) <= 8
