"""GStreamer's RTSP server, with a video track and a tone. It runs on the system's Python, which has `gi`.

Usage: python3 rtsp_server.py PORT PASSWORD AUDIO_PIPELINE
"""

import sys

import gi

gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

VIDEO_PIPELINE = (
    "videotestsrc is-live=true ! video/x-raw,format=I420,width=64,height=48 ! jpegenc ! rtpjpegpay"
)

if __name__ == "__main__":
    port, password, audio_pipeline = sys.argv[1:]
    Gst.init(None)
    factory, permissions = GstRtspServer.RTSPMediaFactory(), GstRtspServer.RTSPPermissions()
    factory.set_launch(f"( {VIDEO_PIPELINE} name=pay0 {audio_pipeline and f'{audio_pipeline} name=pay1'} )")
    for permission in ("media.factory.access", "media.factory.construct"):
        permissions.add_permission_for_role("viewer", permission, True)
    factory.set_permissions(permissions)
    authentication, token = GstRtspServer.RTSPAuth(), GstRtspServer.RTSPToken()
    token.set_string("media.factory.role", "viewer")
    authentication.add_basic(GstRtspServer.RTSPAuth.make_basic("admin", password), token)
    server = GstRtspServer.RTSPServer(address="127.0.0.1", service=port)
    server.set_auth(authentication)
    server.get_mount_points().add_factory("/camera", factory)
    server.attach(None)
    print(server.get_bound_port(), flush=True)
    GLib.MainLoop().run()
