"""Exits with 0 while the service in this container is ready."""

import os
from http.client import HTTPConnection

allowed = os.environ.get("SERUPA_ALLOWED_HOSTS") or "localhost"
connection = HTTPConnection("127.0.0.1", int(os.environ.get("LISTEN_PORT") or 8000), timeout=8)
connection.request(
    "GET", "/readyz", headers={"Host": allowed.split(",")[0].strip().replace("*", "x")}
)
raise SystemExit(connection.getresponse().status != 200)
