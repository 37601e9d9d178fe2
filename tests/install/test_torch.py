"""The choice of torch, with real pip and an index on loopback."""

import os
import re
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness.images import write_files
from harness.programs import PROJECT_ROOT, find_free_port

pytestmark = pytest.mark.install

VERSION = (
    re.search(r"(?m)^torch==(\S+)", (PROJECT_ROOT / "constraints.txt").read_text())[1] + "+cpu"
)


@pytest.fixture
def index_url(tmp_path):
    (directory := tmp_path / "index/torch").mkdir(parents=True)
    with zipfile.ZipFile(directory / f"torch-{VERSION}-py3-none-any.whl", "w") as wheel:
        for name, text in {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {VERSION}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"torch-{VERSION}.dist-info/{name}", text)
    handler = partial(SimpleHTTPRequestHandler, directory=directory.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, the usual build has no CUDA.")
@pytest.mark.parametrize(("has_gpu", "is_reachable"), [(False, True), (True, True), (False, False)])
def test_the_cpu_build_is_installed_only_without_a_gpu_and_with_a_reachable_index(
    index_url, tmp_path, has_gpu, is_reachable
):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "v"], check=True)
    write_files(
        tmp_path, {"nvidia-smi": b"#!/bin/sh\n" + (b"echo GPU 0: one" if has_gpu else b"exit 9")}
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    result = subprocess.run(
        ["sh", PROJECT_ROOT / "scripts/cpu-torch.sh", tmp_path / "v/bin/python"],
        env={
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "TORCH_INDEX": index_url if is_reachable else f"http://127.0.0.1:{find_free_port()}",
        },
        capture_output=True,
        text=True,
        check=True,
    )
    assert any(tmp_path.glob("v/lib/*/site-packages/torch-*")) == (is_reachable and not has_gpu)
    assert ("default build" in result.stderr) == (not is_reachable)
