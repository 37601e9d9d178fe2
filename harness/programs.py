"""Runs the `serupa` command and its server as subprocesses, as users do."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

PROJECT_ROOT = Path(__file__).parents[1]
SERUPA_EXECUTABLE = str(Path(sys.executable).with_name("serupa"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def make_environment(**settings):
    """Return the environment, with a SERUPA_* variable for each setting that isn't None."""
    return os.environ | {
        f"SERUPA_{name.upper()}": str(value)
        for name, value in settings.items()
        if value is not None
    }


def run_cli(*arguments, expect_success=True, cwd=None, **settings):
    """Run `serupa`, and assert the expected outcome and the absence of a traceback."""
    command = [SERUPA_EXECUTABLE, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=make_environment(**settings)
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == expect_success, result.stderr
    return result


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` until it returns a true value, and return that."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"the condition is still false after {timeout_seconds} s"
        )
        time.sleep(0.02)
    return result


class ServerClient(httpx.Client):
    """A client of a real `serupa serve`."""

    process: subprocess.Popen
    log_path: Path

    @property
    def url(self):
        return str(self.base_url).rstrip("/")

    def search(self, image, **parameters):
        response = self.post("/search", content=image, params=parameters)
        assert response.status_code == 200, response.text
        return response.json()["results"]

    def get_metric(self, name):
        """Return the sum of the samples whose line begins with `name`."""
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextmanager
def start_server(collection, *arguments, env=(), process_options=None, timeouts=None, **settings):
    """Run `serupa serve`, and yield a client. `timeouts` overrides fields of `ClientTimeouts`."""
    launcher = [
        sys.executable,
        "-P",
        PROJECT_ROOT / "harness/custom_server.py",
        json.dumps(timeouts),
    ]
    program = launcher if timeouts else [SERUPA_EXECUTABLE]
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log")
        with log_path.open("w") as stderr:
            command = [*program, "serve", "--port", "0", "--collection", collection, *arguments]
            process = subprocess.Popen(
                command,
                stderr=stderr,
                env=make_environment(**settings) | dict(env),
                **process_options or {},
            )
        try:
            wait_until(lambda: "Try: " in log_path.read_text() or process.poll() is not None, 120)
            assert process.poll() is None, log_path.read_text()
            address = re.search(r"Serving on (http://[^/]+)", log_path.read_text())[1]
            headers = (
                {"Authorization": f"Bearer {key}".encode()}
                if (key := settings.get("api_key"))
                else {}
            )
            with ServerClient(base_url=address, headers=headers, timeout=60) as client:
                client.process, client.log_path = process, log_path
                yield client
        finally:
            process.terminate()
            process.wait(60)


def send_raw_request(service, request, *, small_window=False):
    """Return a socket that has sent `request`. `small_window` shrinks its receive buffer."""
    client = socket.socket()
    if small_window:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect((service.base_url.host, service.base_url.port))
    client.sendall(request)
    return client


def build_request_head(request_line, **headers):
    lines = [f"{request_line} HTTP/1.1", "Host: localhost"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return ("\r\n".join(lines) + "\r\n\r\n").encode()
