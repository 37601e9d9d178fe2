"""Connections for untrusted URLs: address validation, proxies, TLS and total timeouts."""

import os
import re
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Any, cast
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import truststore
import urllib3
from urllib3 import HTTPConnectionPool, HTTPResponse, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import LocationParseError, NewConnectionError
from urllib3.util import Url, parse_url
from urllib3.util.connection import create_connection

from serupa.indexer.sources.source import SourceUnavailableError
from serupa.messages import Message, OptionRef

MAX_CONNECTIONS_PER_HOST = 4
LITERAL_PERCENT = "%FF%25%FF"
"""Is sent as `%`. Given a bare one, urllib3 would encode all of a URL's escapes a second time."""

_IPV4_EMBEDDING_NETWORKS = tuple(map(IPv6Network, ("::ffff:0:0/96", "64:ff9b::/96")))
"""IPv4-mapped and NAT64 addresses, whose last four bytes are an IPv4 address."""
_GLOBAL_UNICAST_NETWORK = IPv6Network("2000::/3")
_AZURE_PLATFORM_ADDRESS = IPv4Address("168.63.129.16")
_INTERNAL_HOST_NAME = re.compile(r"([^.]*|.*\.(localhost|local|internal|lan|home|corp|arpa))\.?")
_ALLOW_PRIVATE_REMEDY = Message(
    t"if you trust the URL manifest, pass {OptionRef('allow_private', True)}"
)


def is_public_address(address_text: str) -> bool:
    """Return whether an IP address is a globally routable unicast address."""
    address = ip_address(address_text)
    if isinstance(address, IPv6Address):
        if any(address in network for network in _IPV4_EMBEDDING_NETWORKS):
            address = IPv4Address(address.packed[-4:])
        elif address not in _GLOBAL_UNICAST_NETWORK:
            return False
        else:
            address = address.sixtofour or address
    return address.is_global and not address.is_multicast and address != _AZURE_PLATFORM_ADDRESS


@contextmanager
def enforce_timeout(timeout_seconds: float, shut_down: Callable[[], object]) -> Iterator[None]:
    """Call `shut_down` if the block exceeds `timeout_seconds`, and then raise TimeoutError.

    A socket's own timeout applies to each read, so it doesn't stop a host that sends slowly.
    """
    timed_out = threading.Event()

    def handle_timeout() -> None:
        timed_out.set()
        with suppress(OSError, ValueError, RuntimeError):  # The socket may be closed already.
            shut_down()

    timer = threading.Timer(timeout_seconds, handle_timeout)
    timer.daemon = True
    timer.start()
    try:
        yield
    except Exception:
        if not timed_out.is_set():  # Otherwise the error only results from the shutdown.
            raise
    finally:
        timer.cancel()
    if timed_out.is_set():
        raise TimeoutError(f"timed out after {timeout_seconds:g} seconds")


class ConnectionManager:
    """Chooses the connection pools for a URL: direct ones, or those of the environment's proxy."""

    def __init__(self, allow_private: bool) -> None:
        self._allow_private = allow_private
        self._direct_pools = _configure_pools(urllib3.PoolManager, allow_private)
        self._get_proxy_pools = cache(_create_proxy_pools)

    def get_pools(self, url: Url) -> urllib3.PoolManager:
        proxy_url = getproxies().get(url.scheme or "")
        if not proxy_url or proxy_bypass(url.netloc or ""):
            return self._direct_pools
        if not self._allow_private:
            _validate_proxied_host(url)
        return self._get_proxy_pools(proxy_url)


def _resolve_host(host: str, port: int | None, allow_private: bool) -> list[str]:
    """Return the addresses of `host`, or an empty list if it can't be resolved."""
    try:
        address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        return []
    addresses = [str(address_info[4][0]) for address_info in address_infos]
    if not (allow_private or all(map(is_public_address, addresses))):
        raise SourceUnavailableError(t"{host} is a private address; {_ALLOW_PRIVATE_REMEDY}.")
    return addresses


def _validate_proxied_host(url: Url) -> None:
    """Where only the proxy can resolve public names, require HTTPS, which verifies the host."""
    host = (url.host or "").strip("[]")
    is_verifiable = url.scheme == "https" and not _INTERNAL_HOST_NAME.fullmatch(host)
    if not (_resolve_host(host, url.port, allow_private=False) or is_verifiable):
        raise SourceUnavailableError(
            t"{host} can't be resolved here, so it may be a private address behind the proxy; "
            t"{_ALLOW_PRIVATE_REMEDY}."
        )


def _create_proxy_pools(proxy_url: str) -> urllib3.PoolManager:
    with suppress(LocationParseError):
        url = parse_url(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if url.scheme in ("http", "https") and url.host:
            headers = urllib3.make_headers(proxy_basic_auth=unquote(url.auth) if url.auth else None)
            return _configure_pools(
                urllib3.ProxyManager,
                allow_private=True,  # These connections go to the proxy, which the user trusts.
                proxy_url=url._replace(auth=None).url,
                proxy_headers=headers,
            )
    raise SourceUnavailableError("HTTP_PROXY and HTTPS_PROXY must be http or https URLs.")


def _configure_pools(
    manager_class: type[urllib3.PoolManager], allow_private: bool, **options: Any
) -> urllib3.PoolManager:
    """Return a manager whose connections validate their addresses."""

    class ValidatingConnection(HTTPConnection):
        def _new_conn(self) -> socket.socket:
            """Connect to an address that was validated, which prevents DNS rebinding."""
            last_error = OSError(f"{self.host} can't be resolved")
            for address in _resolve_host(self.host, self.port, allow_private):
                try:
                    return create_connection(
                        (address, self.port), self.timeout, socket_options=self.socket_options
                    )
                except OSError as error:
                    last_error = error
            raise NewConnectionError(self, str(last_error)) from last_error

        def putrequest(self, method: str, url: str, *args: Any, **kwargs: Any) -> None:
            super().putrequest(method, url.replace(LITERAL_PERCENT, "%"), *args, **kwargs)

        def getresponse(self) -> HTTPResponse:  # type: ignore[override]
            sock, timeout_seconds = self.sock, cast(float, self.timeout)
            with enforce_timeout(timeout_seconds, lambda: sock.shutdown(socket.SHUT_RD)):
                return super().getresponse()

    class ValidatingTlsConnection(ValidatingConnection, HTTPSConnection):
        def connect(self) -> None:
            # A shared context would serialize the handshakes, since truststore locks it.
            self.ssl_context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if os.environ.get("SSL_CERT_FILE") and sys.platform != "linux":
                self.ssl_context.set_default_verify_paths()  # On Linux, truststore calls this.
            super().connect()

    class ValidatingPool(HTTPConnectionPool):
        ConnectionCls = ValidatingConnection

    class ValidatingTlsPool(HTTPSConnectionPool):
        ConnectionCls = ValidatingTlsConnection

    manager = manager_class(
        num_pools=64, maxsize=MAX_CONNECTIONS_PER_HOST, retries=False, **options
    )
    manager.pool_classes_by_scheme = {"http": ValidatingPool, "https": ValidatingTlsPool}
    return manager
