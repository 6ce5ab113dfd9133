"""Validation of the broker and Redis URLs, and extraction of their credentials."""

import ipaddress
import re
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

URL_SCHEMES = {"mqtt": ("mqtt", "mqtts"), "redis": ("redis", "rediss", "unix")}


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split_address(address: str) -> tuple[str, int]:
    """Return the host and the port of HOST:PORT."""
    if not (match := re.fullmatch(r"(\S+):([0-9]{1,5})", address)) or int(match[2]) > 65535:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:8080")
    return match[1].strip("[]"), int(match[2])


def split_credentials(service: str, url: str) -> dict[str, str]:
    """Return SERVICE_url without anything that can be secret, and the settings for the removed parts.

    Those are SERVICE_username, SERVICE_password and, for the rest of the query, redis_options.
    """
    error = ValueError(
        f"{service}_url: expected {service}://HOST:PORT or {service}s://HOST:PORT, "
        "with any special characters in a password percent-encoded"
    )
    try:
        parts = urlsplit(url.strip())
        _ = parts.port
    except ValueError:
        raise error from None
    has_unescaped_password = "@" in parts.path + parts.query + parts.fragment and parts.scheme != "unix"
    address = parts.path if parts.scheme == "unix" else parts.hostname
    if parts.scheme not in URL_SCHEMES[service] or not address or has_unescaped_password:
        raise error
    query = dict(parse_qsl(parts.query))
    values = {k: query.pop(k, "") or unquote(getattr(parts, k) or "") for k in ("username", "password")}
    values["url"] = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if service == "redis":
        values["url"] += f"?db={query.pop('db')}" if query.get("db", "").isdecimal() else ""
        values["options"] = urlencode(query)
    return {f"{service}_{key}": value for key, value in values.items() if value}
