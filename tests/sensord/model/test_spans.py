from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import sensord
from sensord.audio.frontend import FrontEnd
from sensord.model.tagger import Tagger
from sensord.util.errors import ModelFileError
from tests.support.models import BURST_GRAPH, MEMBER, compile_graph, write_test_model
from tests.support.sounds import make_audio, make_noise

RATE = 32_000
BURST_DB = 40


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return Tagger.load(write_test_model(tmp_path_factory.mktemp("model") / "model.zip", BURST_GRAPH), "cpu")


def make_bursts(duration_s, *bursts_s, dropouts_s=()):
    samples = make_noise(duration_s, RATE, rms=0.002)
    for start_s, end_s in bursts_s:
        samples[round(start_s * RATE) : round(end_s * RATE)] *= 10 ** (BURST_DB / 20)
    dropouts = tuple((round(start_s * RATE), round(end_s * RATE)) for start_s, end_s in dropouts_s)
    for start, end in dropouts:
        samples[start:end] = 0
    return replace(make_audio(samples, RATE), dropouts=dropouts)


def measure_audio(tagger, audio):
    return tagger.measure_batch([tagger.preprocess_audio(audio)])[0]


def list_intervals(spans):
    return [(span.start, span.end) for span in spans if span.tag == "coarse.loud"]


@pytest.mark.parametrize(
    ("duration_s", "bursts_s"),
    [
        (10, []),
        (10, [(0, 1), (4.5, 5), (8, 10)]),
        (10.004, [(9, 10.004)]),  # Less than a frame in the last step.
        (10.06, [(9, 10.06)]),  # Frames after the last window.
        (27.5, [(7.5, 10.5), (17, 18.5), (26, 27.5)]),  # Overlapping windows, and one aligned with the end.
        (2.1, [(0, 0.5)]),  # The padding repeats the burst.
        (0.3, [(0, 0.3)]),
    ],
)
def test_spans_match_burst_times(tagger, duration_s, bursts_s):
    assert list_intervals(measure_audio(tagger, make_bursts(duration_s, *bursts_s)).spans) == bursts_s


def test_spans_ignore_repeats_in_full_length_padding(tmp_path):
    member = MEMBER.model_copy(update={"frame_step": None})
    tagger = Tagger.load(write_test_model(tmp_path / "model.zip", BURST_GRAPH, members=[member]), "cpu")
    assert list_intervals(measure_audio(tagger, make_bursts(3, (0.5, 1.5))).spans) == [(0.5, 1.5)]


def test_spans_keep_segment_time_across_dropouts(tagger):
    audio = make_bursts(10, (3, 4), (5, 9), dropouts_s=[(0, 1.5), (6, 7)])
    measurement = measure_audio(tagger, audio)
    assert list_intervals(measurement.spans) == [(3, 4), (5, 6), (7, 9)]
    steps = measurement.levels.step_laeq_dbfs
    assert [index for index, level in enumerate(steps) if level is None] == [0, 1, 2, 12, 13]
    assert sum(measurement.levels.fast_histogram_ms.values()) == 7500


def test_span_has_level_of_its_burst(tagger):
    background = measure_audio(tagger, make_bursts(10)).levels
    span = measure_audio(tagger, make_bursts(10, (2, 4))).spans[0]
    assert span.laeq_dbfs == pytest.approx(background.laeq_dbfs + BURST_DB, abs=0.2)
    assert span.lamax_dbfs == pytest.approx(background.lamax_dbfs + BURST_DB, abs=0.3)


def test_model_without_frame_output_gives_whole_segment(tmp_path):
    tagger = Tagger.load(write_test_model(tmp_path / "model.zip"), "cpu")
    measurement = measure_audio(tagger, make_bursts(10, (0, 9)))
    assert [span.tag for span in measurement.spans] == list(tagger.present(measurement.tags))
    assert list_intervals(measurement.spans) == [(0, 10)]
    assert measurement.spans[0].laeq_dbfs == measurement.levels.laeq_dbfs


def test_present_tag_below_active_probability_has_span_at_peak(tmp_path):
    path = write_test_model(tmp_path / "model.zip", BURST_GRAPH, thresholds={"coarse.loud": 0.001})
    samples = make_noise(10, RATE, rms=0.005)
    samples[3 * RATE : 4 * RATE] *= 3.5
    measurement = measure_audio(Tagger.load(path, "cpu"), make_audio(samples, RATE))
    assert 0 < measurement.tags["coarse.loud"] < 0.5
    assert {time_s for interval in list_intervals(measurement.spans) for time_s in interval} <= {3, 3.5, 4}
    assert list_intervals(measurement.spans)


def test_ensemble_uses_members_that_have_positions(tmp_path):
    trimmed = MEMBER.model_copy(update={"front_end": FrontEnd(remove_silence=True)})
    path = write_test_model(tmp_path / "model.zip", BURST_GRAPH, members=[trimmed, MEMBER], head="head")
    assert list_intervals(measure_audio(Tagger.load(path, "cpu"), make_bursts(10, (6, 7))).spans) == [(6, 7)]


def test_tag_samples_gives_event_times_from_start_of_audio(tagger):
    samples = make_noise(130, RATE, rms=0.002)
    samples[123 * RATE : 125 * RATE] *= 100
    events = [event for segment in tagger.tag_samples(samples, RATE) for event in segment.events]
    assert list_intervals(events) == [(123, 125)]
    assert np.isfinite(events[0].laeq_dbfs)


def test_join_spans_merges_event_across_segments(tagger):
    samples = make_noise(125, RATE, rms=0.002)
    samples[18 * RATE : 23 * RATE] *= 100
    events = [event for segment in tagger.tag_samples(samples, RATE) for event in segment.events]
    assert list_intervals(events) == [(18, 20), (20, 23)]
    assert list_intervals(sensord.join_spans(events)) == [(18, 23)]


@given(
    sample_count=st.integers(1024, 13 * RATE),
    cuts=st.lists(st.floats(0, 1), max_size=8),
    burst=st.floats(0, 1),
)
@example(sample_count=RATE // 2 + 1, cuts=[], burst=0)
@example(sample_count=RATE + 300, cuts=[0.4, 1], burst=0)
@settings(max_examples=30)
def test_spans_are_disjoint_and_within_segment_for_any_duration_and_dropouts(
    tagger, sample_count, cuts, burst
):
    duration_s, edges = sample_count / RATE, sorted({round(cut * sample_count) for cut in cuts})
    dropouts_s = [(start / RATE, end / RATE) for start, end in zip(edges[::2], edges[1::2], strict=False)]
    live_s = duration_s - sum(end - start for start, end in dropouts_s)
    assume(live_s >= 0.033)
    audio = make_bursts(duration_s, (burst * duration_s, duration_s), dropouts_s=dropouts_s)
    measurement = measure_audio(tagger, audio)
    assert {span.tag for span in measurement.spans} == set(tagger.present(measurement.tags))
    times_s = [time_s for interval in list_intervals(measurement.spans) for time_s in interval]
    assert times_s == sorted(set(times_s))
    assert all(0 <= time_s <= round(duration_s, 3) for time_s in times_s)
    assert all(span.laeq_dbfs <= span.lamax_dbfs for span in measurement.spans)
    assert sum(measurement.levels.fast_histogram_ms.values()) == pytest.approx(1000 * live_s, abs=0.51)


def test_load_rejects_frame_output_of_wrong_shape(tmp_path):
    graph = compile_graph("""g (float[N, T, 64] features)
        => (float[N, 4] probabilities, float[N, T, 64] frame_probabilities)
        <int64[4] columns = {0, 1, 2, 3}> {
        frame_probabilities = Sigmoid(features)
        peak = ReduceMax<axes = [1], keepdims = 0>(frame_probabilities)
        probabilities = Gather<axis = 1>(peak, columns) }""")
    with pytest.raises(ModelFileError, match="frame_probabilities has the shape"):
        Tagger.load(write_test_model(tmp_path / "model.zip", graph), "cpu")
