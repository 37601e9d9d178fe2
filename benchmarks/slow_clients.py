"""Simulates anonymous clients on loopback that are slow, stay idle or disconnect early."""

import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from harness.programs import ServerClient, build_request_head, send_raw_request

_ROUND_INTERVAL_SECONDS = 0.1


class _ClientProfile(NamedTuple):
    request: bytes
    connections_per_round: int
    max_open_connections: int
    sends_slowly: bool = False
    """Whether one of its connections sends another byte in each round."""


def run_slow_clients(
    server: ServerClient,
    stop_event: threading.Event,
    *,
    large_image_id: int,
    query_image: bytes,
    max_upload_bytes: int,
) -> int:
    """Open connections to `server` until `stop_event` is set, and return their number."""
    large_file_url = server.get(f"/images/{large_image_id}").json()["file_url"]
    search_request = (
        build_request_head("POST /search", Content_Length=len(query_image)) + query_image
    )
    upload_head = build_request_head("POST /search", Content_Length=max_upload_bytes)
    profiles = [
        _ClientProfile(b"", 4, 1100),
        _ClientProfile(b"GET /healthz HTTP/1.1\r\nX: ", 1, 100, sends_slowly=True),
        _ClientProfile(build_request_head("GET /healthz", X="x" * 100_000), 1, 0),
        _ClientProfile(upload_head + bytes(max_upload_bytes - 1000), 1, 8, sends_slowly=True),
        _ClientProfile(build_request_head(f"GET {large_file_url}"), 1, 20),
        _ClientProfile(build_request_head(f"GET /images/{large_image_id}/preview"), 1, 0),
        _ClientProfile(search_request, 2, 0),
    ]
    open_sockets: dict[_ClientProfile, deque[socket.socket]] = {
        profile: deque() for profile in profiles
    }
    connection_count = 0
    while not stop_event.wait(_ROUND_INTERVAL_SECONDS):
        for profile, sockets in open_sockets.items():
            for _ in range(profile.connections_per_round):
                with suppress(ConnectionError):
                    sockets.append(send_raw_request(server, profile.request, small_window=True))
                    connection_count += 1
        time.sleep(0.002)  # Lets the server queue the requests before their clients disconnect.
        for profile, sockets in open_sockets.items():
            while len(sockets) > profile.max_open_connections:
                sockets.popleft().close()
            if profile.sends_slowly and sockets:
                with suppress(ConnectionError):
                    sockets[connection_count % len(sockets)].send(b"x")
    for sockets in open_sockets.values():
        for client_socket in sockets:
            client_socket.close()
    return connection_count
