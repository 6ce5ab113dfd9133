"""Authentication, CSRF and DNS rebinding protection, and security headers."""

import base64
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sensord.settings import is_loopback

HEALTH_CHECK_PATHS = ("/healthz", "/readyz")
AUTHORIZED_KEY = "sensord.is_authorized"  # In the ASGI scope of a health check.
CHALLENGE_HEADERS = {"WWW-Authenticate": 'Basic realm="sensord", charset="UTF-8"'}


@dataclass(frozen=True)
class AccessControlMiddleware:
    """Rejects unauthenticated and cross-site requests, and adds security headers to every response."""

    app: ASGIApp
    token: SecretStr | None
    is_bound_to_loopback: bool
    map_tiles: str | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in build_security_headers(self.map_tiles).items():
                    headers.setdefault(name, value)
            await send(message)

        denial = self._check_access(scope)
        if scope["path"] in HEALTH_CHECK_PATHS:  # Anyone gets the status, but not its reason.
            scope[AUTHORIZED_KEY], denial = denial is None, None
        await (denial or self.app)(scope, receive, send_with_headers)

    def _check_access(self, scope: Scope) -> Response | None:
        """Return an error response, or None if the request is allowed."""
        headers = Headers(scope=scope)
        if _is_cross_site_request(scope, headers):
            return JSONResponse({"detail": "Cross-site requests are not allowed."}, 403)
        if self.token:
            if any(is_valid_token(candidate, self.token) for candidate in _parse_authorization(headers)):
                return None
            detail = "Send http_token as a bearer token, or as the HTTP Basic password."
            return JSONResponse({"detail": detail}, 401, CHALLENGE_HEADERS)
        if not self.is_bound_to_loopback:
            return JSONResponse({"detail": "Set http_token to serve a non-loopback address."}, 403)
        # DNS rebinding can resolve another site's name to 127.0.0.1, but cannot change the Host header.
        if not _is_loopback_host(headers.get("host", "")):
            return JSONResponse({"detail": "Set http_token to use a host name other than localhost."}, 403)
        return None


def is_valid_token(candidate: bytes, token: SecretStr) -> bool:
    """Compare `candidate` with `token` in constant time."""
    return secrets.compare_digest(candidate, token.get_secret_value().encode())


def build_security_headers(map_tiles: str | None) -> dict[str, str]:
    """Return headers that allow only same-origin resources, and images from the `map_tiles` origin."""
    tile_url = urlsplit(map_tiles or "")
    image_sources = f"'self' {tile_url.scheme}://{tile_url.netloc}" if tile_url.netloc else "'self'"
    return {
        "Content-Security-Policy": (
            "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
            f"img-src {image_sources}; media-src blob:; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'; require-trusted-types-for 'script'"
        ),
        "Cross-Origin-Resource-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "strict-origin",  # Public tile servers reject requests without a Referer.
        "Cache-Control": "no-store",
    }


def _is_cross_site_request(scope: Scope, headers: Headers) -> bool:
    """Return whether a page of another origin made the request. Navigation to the dashboard is exempt."""
    if site := headers.get("sec-fetch-site"):
        is_dashboard_navigation = (scope["method"], scope["path"]) == ("GET", "/")
        return site not in {"same-origin", "none"} and not is_dashboard_navigation
    # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def _parse_authorization(headers: Headers) -> list[bytes]:
    """Return the bearer token, or both the HTTP Basic user name and password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return [value.strip().encode("latin-1")]
    try:
        return base64.b64decode(value).split(b":", 1)
    except ValueError:
        return []


def _is_loopback_host(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
