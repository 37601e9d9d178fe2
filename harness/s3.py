"""A real S3 server on loopback, and a proxy that delays or overrides its responses."""

import json
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer

from harness.programs import find_free_port, is_listening, wait_until

ACCESS_KEY_ID, SECRET_ACCESS_KEY = "AKIASERUPATESTING", "secret-of-the-tests"


def make_aws_environment(port):
    """Return AWS variables that keep the client on loopback, away from any metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": ACCESS_KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class S3Server:
    def __init__(self, port):
        import botocore.session

        self.port = port
        self.client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            None,
            False,
            None,
            f"http://127.0.0.1:{port}",
            ACCESS_KEY_ID,
            SECRET_ACCESS_KEY,
        )

    @classmethod
    @contextmanager
    def launch(cls):
        ports = set()
        while len(ports) < 8:
            ports.add(find_free_port())
        names = [
            f"{component}.port{suffix}"
            for component in ("s3", "master", "volume", "filer")
            for suffix in ("", ".grpc")
        ]
        ports_by_option = dict(zip(names, ports, strict=True))
        keys = [{"accessKey": ACCESS_KEY_ID, "secretKey": SECRET_ACCESS_KEY}]
        users = {"identities": [{"name": "tests", "credentials": keys, "actions": ["Admin"]}]}
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "users.json").write_text(json.dumps(users))
            command = [shutil.which("weed"), "server", "-s3", "-dir=.", "-s3.config=users.json"]
            command += ["-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none"]
            command += ["-s3.port.iceberg=0", "-volume.max=200", "-master.volumeSizeLimitMB=200"]
            command += [
                f"-{component}.localSocket={component}.sock" for component in ("s3", "filer")
            ]
            command += [f"-{name}={port}" for name, port in ports_by_option.items()]
            with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as server:
                try:
                    wait_until(lambda: is_listening(ports_by_option["s3.port"]), 60)
                    s3_server = cls(ports_by_option["s3.port"])
                    s3_server.bucket = uuid.uuid4().hex
                    s3_server.client.create_bucket(Bucket=s3_server.bucket)
                    yield s3_server
                finally:
                    server.kill()

    def put_objects(self, prefix, files):
        """Upload `files` below `prefix`, and return their s3:// location."""

        def put_object(path):
            self.client.put_object(Bucket=self.bucket, Key=f"{prefix}/{path}", Body=files[path])

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(put_object, files))
        return f"s3://{self.bucket}/{prefix}"

    def delete_objects(self, prefix, *paths):
        for path in paths:
            self.client.delete_object(Bucket=self.bucket, Key=f"{prefix}/{path}")


class FaultInjectingProxy(ThreadingTCPServer):
    """Proxies requests without a body. `override_response` may answer a request line itself."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target_port, delay=0):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target_port, self.delay_seconds, self.port = target_port, delay, self.server_address[1]
        self.request_lines, self.override_response = [], lambda line: None
        self.last_request = b""
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def download_requests(self):
        return [line for line in self.request_lines if "list-type=" not in line]


class _ProxyHandler(BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", proxy.target_port)) as target,
        ):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_forward_bytes, args=[target, client], daemon=True).start()
            while request := client.recv(1 << 16):
                proxy.request_lines.append(line := request.partition(b"\r\n")[0].decode())
                proxy.last_request = request
                time.sleep(proxy.delay_seconds)
                if response := proxy.override_response(line):
                    client.sendall(response)
                    break
                target.sendall(request)
            target.shutdown(socket.SHUT_RDWR)


def _forward_bytes(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(data)
