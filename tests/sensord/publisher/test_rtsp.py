import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

from sensord.audio.decode import decode
from sensord.publisher.rtsp import RtspSource
from sensord.publisher.stream_clock import StreamClock
from tests.support.rtsp import TONE_HZ, run_rtsp_server


@pytest.fixture(scope="module")
def camera_without_audio():
    with run_rtsp_server(audio_pipeline="") as camera:
        yield camera


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("hunter2", "hunter20", "rejected the user name or password"),
        ("/camera", "/login?password=hunter2", "404"),
        ("", "", "no audio track"),
    ],
)
def test_rtsp_source_logs_cause_without_password(camera_without_audio, caplog, capfd, old, new, cause):
    source = RtspSource(camera_without_audio.url.replace(old, new), 1)
    assert list(source.iter_segments(StreamClock(), lambda: caplog.records)) == []
    assert cause in caplog.text
    assert "hunter2" not in caplog.text + "".join(capfd.readouterr())


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("is_trusted", [False, True])
def test_rtsp_source_sends_request_only_to_trusted_certificate(tmp_path, caplog, is_trusted):
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=camera -addext"
    subprocess.run(
        [*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")

    def read_request():
        with suppress(OSError), context.wrap_socket(server.accept()[0], server_side=True) as connection:
            return connection.recv(7)
        return b""

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as executor:
        server.settimeout(30)
        request, url = executor.submit(read_request), f"rtsps://127.0.0.1:{server.getsockname()[1]}/"
        source = RtspSource(url, 1, ca_file=tmp_path / "cert" if is_trusted else None)
        list(source.iter_segments(StreamClock(), lambda: caplog.records))
    assert request.result() == (b"OPTIONS" if is_trusted else b"")
    assert is_trusted or "--camera-ca-file" in caplog.text


def test_rtsp_source_reads_clipped_aac(caplog):
    pipeline = (
        f"audiotestsrc is-live=true freq={TONE_HZ} ! audio/x-raw,format=S16LE,rate=32000,channels=1 "
        "! volume volume=4 ! voaacenc ! rtpmp4gpay"
    )
    with run_rtsp_server(pipeline) as camera:
        segments = RtspSource(camera.url, 1).iter_segments(StreamClock(), lambda: "reconnect" in caplog.text)
        with closing(segments):
            raw = next(segments).raw
    audio = decode(raw.pcm, raw.pcm_format)
    assert (audio.duration_s, "clipped" in audio.flags) == (1, True)
    assert np.abs(np.fft.rfft(audio.samples)).argmax() == TONE_HZ
