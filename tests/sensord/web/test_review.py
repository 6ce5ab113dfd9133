"""The Review API."""

import io

import pytest
import soundfile

from sensord.capture.directory import CaptureDirectory
from sensord.capture.excerpts import ExcerptStore
from sensord.capture.split import HELD_OUT_MS, PERIOD_MS
from sensord.util.errors import SettingsError
from sensord.web.review_claims import ClipClaims
from tests.support.site import make_tone_audio
from tests.support.web import add_clip, make_engine_entry, run_web_server

HELD_OUT_AT = 200_000 * PERIOD_MS
TRAINING_AT = HELD_OUT_AT + 2 * HELD_OUT_MS


@pytest.fixture
def directory(tmp_path):
    directory = CaptureDirectory(tmp_path / "captures")
    for name in "abc":
        add_clip(directory, name, sensor_id=name, recorded_at=TRAINING_AT)
    return directory


@pytest.fixture
def client(directory):
    sensors = {"c": {"capture": False}}
    with run_web_server(state_dir=directory.path.parent, review_token="t", sensors=sensors) as client:
        client.headers["X-Review-Token"] = "t"
        client.base_url = client.base_url.join("/api/v1/")
        yield client


@pytest.mark.parametrize(("review_token", "status"), [("listen", 403), (None, 501), ("", 501)])
def test_http_token_does_not_authorize_review(directory, review_token, status):
    with run_web_server(
        state_dir=directory.path.parent, http_token="view", review_token=review_token
    ) as client:
        client.auth = ("", "view")
        for headers in ({}, {"X-Review-Token": ""}, {"X-Review-Token": "view"}):
            for method, path in [
                ("GET", ""),
                ("GET", "/a/audio"),
                ("PUT", "/a/labels"),
                ("DELETE", "/a"),
                ("POST", "/claim"),
                ("GET", "/labelled"),
                ("GET", "/excerpts"),
                ("GET", "/excerpts/a/audio"),
            ]:
                assert client.request(method, f"/api/v1/review{path}", headers=headers).status_code == status


def test_review_token_must_differ_from_http_token():
    with pytest.raises(SettingsError, match="must differ"), run_web_server(http_token="x", review_token="x"):
        pass


def test_audio_is_normalized_and_spectrogram_peaks_at_tone(directory):
    with run_web_server(state_dir=directory.path.parent, review_token="t") as client:
        client.headers["X-Review-Token"] = "t"
        samples, _ = soundfile.read(io.BytesIO(client.get("/api/v1/review/a/audio").content))
        spectrogram = client.get("/api/v1/review/a/spectrogram").json()
        assert client.put("/api/v1/review/a/labels", json={"present": ["coarse.cat"]}).status_code == 400
        for name in ("missing", "..%2Fformat", "%00", "x" * 300):
            assert client.get(f"/api/v1/review/{name}").status_code == 404
    assert samples.max() == pytest.approx(0.7, abs=0.01)
    _, loudest_hz = max(zip(map(sum, spectrogram["shades"]), spectrogram["bands_hz"], strict=True))
    assert loudest_hz == pytest.approx(1000, abs=40)


def test_malformed_label_request_is_400_and_keeps_labels(client, directory):
    labeled = directory.set_labels("a", ["coarse.dog"])
    for body in (
        {"presnt": ["coarse.engine"]},
        {},
        {"present": [], "revison": "x"},
        {"present": "coarse.dog"},
        None,
    ):
        assert client.put("review/a/labels", json=body).status_code == 400
    assert directory.read_clip("a") == labeled
    assert client.put("review/a/labels", json={"present": None}).json()["labels"] is None


def test_stale_revision_is_409_for_save_and_delete(client, directory):
    revision = client.get("review/a").json()["revision"]
    saved = client.put("review/a/labels", json={"present": [], "revision": revision}).json()
    assert client.put("review/a/labels", json={"present": None, "revision": revision}).status_code == 409
    assert client.delete("review/a", params={"revision": revision}).status_code == 409
    assert directory.read_clip("a").labels == saved["labels"]
    assert client.delete("review/a", params={"revision": saved["revision"]}).status_code == 204


def test_opted_out_clip_is_withheld(client, directory):
    assert client.get("review").json()["waiting"] == ["a", "b"]
    directory.set_labels("c", [])
    assert client.get("review").json()["labelled"] == client.get("review/labelled").json()["clips"] == []
    for path in ("", "/audio", "/spectrogram"):
        assert client.get(f"review/c{path}").status_code == 404
    assert client.put("review/c/labels", json={"present": None}).status_code == 404


def test_held_out_clip_has_no_model_output_in_any_response(client, directory):
    add_clip(directory, "blind", recorded_at=HELD_OUT_AT, reason="uncertain", uncertain_tag="coarse.engine")
    responses = [
        client.get("review/blind").json(),
        client.put("review/blind/labels", json={"present": []}).json(),
    ]
    for clip in (*responses, *client.get("review/labelled").json()["clips"]):
        assert (clip["blind"], clip["probabilities"], clip["suggested"], clip["doubt"]) == (
            True,
            {},
            [],
            None,
        )
    assert directory.read_clip("blind").suggested == ("coarse.engine",)
    assert client.get("review/a").json()["suggested"] == ["coarse.engine"]


def test_excerpts_are_listed_by_range_played_withheld_and_deleted(client, directory):
    store = ExcerptStore(directory.path)
    for sensor_id, at in [("a", 10_000), ("a", 50_000), ("c", 10_000)]:
        store.add_excerpt(make_engine_entry(sensor_id, at=at, identity=str(at)), make_tone_audio(0, 500))
    (excerpt,) = client.get("review/excerpts", params={"sensor_id": "a", "from": 15_000, "to": 50_000}).json()
    assert (
        soundfile.info(io.BytesIO(client.get(f"review/excerpts/{excerpt['name']}/audio").content)).duration
        == 0.5
    )
    assert client.get("review/excerpts", params={"sensor_id": "c"}).json() == []
    assert client.get(f"review/excerpts/{store.list_excerpts('c')[0].name}/audio").status_code == 404
    assert client.delete(f"review/excerpts/{excerpt['name']}").status_code == 204
    assert [each.recorded_at for each in store.list_excerpts("a")] == [50_000]


def test_claim_expires(monkeypatch):
    claims = ClipClaims()
    assert [claims.claim_clip(reviewer, ["a"], None) for reviewer in "xyx"] == ["a", None, "a"]
    monkeypatch.setattr("sensord.web.review_claims.LEASE_S", -1)
    assert [claims.claim_clip(reviewer, ["a"], None) for reviewer in "xy"] == ["a", "a"]
