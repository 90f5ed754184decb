"""What the environment says about reaching an address: its proxy, and whom to trust. The SDK reads the same."""

import contextlib
import ipaddress
import os
import socket
import ssl
import sys
import urllib.request
from functools import cache
from typing import Any, Literal

from yarl import URL

from ..errors import DefinitionError

_OWN_STORE = sys.platform in ("darwin", "win32")
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}


def proxy_for(url: URL) -> URL | None:
    proxies = urllib.request.getproxies()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or _exempt(url, proxies.get("no", "")):
        return None
    text, proxy = proxies[scheme], URL()
    with contextlib.suppress(ValueError):  # Its message could hold the password.
        proxy = URL(text if "://" in text else f"http://{text}")
    is_http = proxy.scheme in ("http", "https")
    if is_local(url) and not (is_http and is_local(proxy)):  # Another machine's loopback is not ours.
        return None
    name = f"{scheme.upper()}_PROXY"
    if not proxy.host or "@" in proxy.path_qs + proxy.fragment:
        raise DefinitionError(f"{name} is not an address; percent-encode any / ? # in its password.")
    if not is_http:
        raise DefinitionError(f"{name} is not an HTTP proxy. For SOCKS, install httpx2[socks] and pass an SDK client=.")
    return proxy


def _exempt(url: URL, no_proxy: str) -> bool:
    entries, address = [entry.strip().rpartition("://")[2] for entry in no_proxy.split(",")], f"{url.host}:{url.port}"
    names = {"no": ",".join(entry.lstrip("*") for entry in entries)}
    return (
        "*" in entries
        or any(_within(url, entry) for entry in entries)
        or urllib.request.proxy_bypass_environment(address, names)  # type: ignore[attr-defined]
        or bool(urllib.request.proxy_bypass(address))  # The system's settings, on macOS and Windows.
    )


def is_local(url: URL) -> bool:
    return url.host == "localhost" or _within(url, "127.0.0.0/8") or _within(url, "::1")


def _within(url: URL, network: str) -> bool:
    try:
        return ipaddress.ip_address(url.host or "") in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def trust() -> ssl.SSLContext | Literal[True]:
    """aiohttp's own context, which is True, dates from its import and knows only OpenSSL's store."""
    file, folder = os.environ.get("SSL_CERT_FILE") or None, os.environ.get("SSL_CERT_DIR") or None
    try:
        return _context(file, folder)
    except OSError as error:
        raise DefinitionError(f"SSL_CERT_FILE must name a file of PEM certificates, not {file!r} ({error}).") from None


@cache
def _context(file: str | None, folder: str | None) -> ssl.SSLContext | Literal[True]:
    if file or folder:
        return ssl.create_default_context(cafile=file, capath=folder)
    if not _OWN_STORE and ssl.get_default_verify_paths().cafile:
        return True
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def open_socket(address: tuple[Any, ...]) -> socket.socket:
    """With keep-alive probes: some networks drop a connection that is silent while the model works."""
    opened = socket.socket(*address[:3])
    with contextlib.suppress(OSError):
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name in _KEEPALIVE.keys() & vars(socket).keys():
            opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
    return opened
