"""A simulated camera: a real RTSP server on loopback."""

import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

SYSTEM_PYTHON = "/usr/bin/python3"
PASSWORD, TONE_HZ = "hunter2+@/#", 1000
G711_PIPELINE = (
    f"audiotestsrc is-live=true freq={TONE_HZ} ! audio/x-raw,rate=8000,channels=1 ! mulawenc ! rtppcmupay"
)


class RtspServer:
    def __init__(self, audio_pipeline):
        self.port, self._audio_pipeline = 0, audio_pipeline

    @property
    def url(self):
        return f"rtsp://admin:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/camera"

    def start(self):
        script = Path(__file__).with_name("rtsp_server.py")
        command = [SYSTEM_PYTHON, "-I", script, str(self.port), PASSWORD, self._audio_pipeline]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self.port = int(self.process.stdout.readline())

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@contextmanager
def run_rtsp_server(audio_pipeline=G711_PIPELINE):
    """Yield a running server, or skip the test. An empty `audio_pipeline` gives only video."""
    elements = [part.split()[0] for part in (audio_pipeline or G711_PIPELINE).split("!") if "/" not in part]
    probe = (
        "import gi; gi.require_version('GstRtspServer', '1.0'); from gi.repository import Gst; "
        f"Gst.init(None); assert all(map(Gst.ElementFactory.find, {elements}))"
    )
    if (
        not Path(SYSTEM_PYTHON).exists()
        or subprocess.run([SYSTEM_PYTHON, "-c", probe], capture_output=True).returncode
    ):
        pytest.skip(f"needs python3-gi, gir1.2-gst-rtsp-server-1.0 and the GStreamer elements {elements}")
    server = RtspServer(audio_pipeline)
    server.start()
    try:
        yield server
    finally:
        server.stop()
