"""Percentile levels of one segment."""

import numpy as np

from sensord.domain.measurement import HISTOGRAM_BIN_DB

PERCENTILES = (10, 50, 90)


def find_histogram_percentiles(histogram_ms):
    """Return L10, L50 and L90 as the centers of their bins, as the hourly summaries do."""
    bins, durations_ms = np.transpose(sorted(histogram_ms.items()))
    quantiles = 1 - np.divide(PERCENTILES, 100)
    return (
        np.quantile(bins, quantiles, weights=durations_ms, method="inverted_cdf") + 0.5
    ) * HISTOGRAM_BIN_DB
