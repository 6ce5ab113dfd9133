"""End-to-end capture, labeling and retraining, with the starter model, a real daemon and a browser."""

from functools import cache

from typer.testing import CliRunner

from sensord.audio.encode import encode_audio
from sensord.capture.directory import CaptureDirectory
from sensord.model.archive import STARTER_MODEL_PATH, read_model
from sensord.model.tagger import Tagger
from tests.support.daemon import SensorClient, run_daemon
from tests.support.labeling import label_clips
from tests.support.servers import wait_until
from tests.support.site import compute_recorded_at, make_tone_audio
from trainer.cli import app

CLIP_COUNT, TOKEN = 42, "a token for reviewers"


@cache
def choose_tone_frequencies_hz():
    """Return the engine and non-engine frequencies, in the order that the starter ranks incorrectly."""
    starter = Tagger.load()

    def score_engine(hz):
        return sum(starter.tag(make_tone_audio(index, hz, seconds=1))["coarse.engine"] for index in range(8))

    return sorted([2000, 6000], key=score_engine)


def encode_segment(index):
    return encode_audio(make_tone_audio(index, choose_tone_frequencies_hz()[index % 2], seconds=1))


def test_published_audio_is_captured_labeled_and_retrained_on(broker, redis_server, page):
    capture = {"enabled": True, "clips_per_day": 10_000_000, "keep_free_mb": 0}
    capture |= {"allow_speech": True, "random_share": 1}
    urls = {"mqtt_url": broker.url, "redis_url": redis_server.url}
    with (
        run_daemon(**urls, capture=capture, review_token=TOKEN) as daemon,
        SensorClient(broker.url) as sender,
    ):
        captures = CaptureDirectory(daemon.state_dir / "captures")
        for index in range(CLIP_COUNT):
            sender.publish_message("41", encode_segment(index), recorded_at=compute_recorded_at(index))
            wait_until(lambda: len(captures.list_clips()) > index, 60)  # noqa: B023
        engine_timestamps = {compute_recorded_at(index) for index in range(0, CLIP_COUNT, 2)}

        def get_true_tags(name):
            return ["coarse.engine"] * (captures.read_clip(name).recorded_at in engine_timestamps)

        assert label_clips(page, daemon.url, TOKEN, get_true_tags) == CLIP_COUNT

        result = CliRunner().invoke(app, ["retrain", "--state-dir", str(daemon.state_dir)])
        assert "Promoted" in result.output, result.output
        new = read_model(daemon.state_dir / "model.zip")
        daemon.wait_for_log(f"serving {new.id}")
        for count, index in enumerate((100, 101), CLIP_COUNT + 1):
            sender.publish_message("41", encode_segment(index))
            entries = daemon.read_entries("41", min_count=count)

    engine, other = entries[-2:]
    assert {entry["model"] for entry in entries[:CLIP_COUNT]} == {read_model(STARTER_MODEL_PATH).id}
    assert engine["model"] == other["model"] == new.id
    assert (
        float(engine["coarse.engine"])
        >= new.manifest.get_threshold("coarse.engine")
        > float(other["coarse.engine"])
    )
