"""A web server on loopback, which serves images and can simulate faults."""

import hashlib
import select
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockWebServer(ThreadingHTTPServer):
    """Each value of `routes` is bytes, or a function that answers the request handler."""

    daemon_threads = True

    def __init__(self, host="127.0.0.1", tls=None):
        super().__init__((host, 0), _RequestHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://{host}:{self.server_port}"
        self.routes, self.request_log, self.delay_seconds, self.has_etags = {}, [], 0, True
        self.active_requests, self.peak_concurrency = set(), 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore a client that disconnects, which some tests intend."""


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        server.active_requests.add(self)
        server.peak_concurrency = max(server.peak_concurrency, len(server.active_requests))
        time.sleep(server.delay_seconds)
        server.active_requests.discard(self)
        route = server.routes.get(self.path)
        with suppress(OSError):
            if route is None:
                self.send_reply(404)
            elif callable(route):
                route(self)
            elif not server.has_etags:
                self.send_reply(200, route)
            elif (etag := f'"{hashlib.sha1(route).hexdigest()}"') == self.headers["If-None-Match"]:
                self.send_reply(304)
            else:
                self.send_reply(200, route, ETag=etag)

    do_HEAD = do_GET  # noqa: N815

    def send_reply(self, status, body=b"", **headers):
        self.server.request_log.append((self.path, status))
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class MockProxy(MockWebServer):
    """A forward proxy that takes every host for `target`, a server on loopback."""

    def __init__(self, target):
        super().__init__()
        self.RequestHandlerClass, self.target_address = _ProxyHandler, target.server_address


class _ProxyHandler(_RequestHandler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self._relay(b"")

    def do_GET(self):
        path = "/" + self.path.split("/", 3)[3]
        self._relay(f"GET {path} HTTP/1.1\r\nConnection: close\r\n\r\n".encode())

    def _relay(self, first_bytes):
        self.server.request_log.append((self.path, self.headers["Proxy-Authorization"]))
        self.close_connection = True
        with socket.create_connection(self.server.target_address) as target, suppress(OSError):
            target.sendall(first_bytes)
            peers = {target: self.connection, self.connection: target}
            while data := (source := select.select(peers, [], [])[0][0]).recv(1 << 16):
                peers[source].sendall(data)
