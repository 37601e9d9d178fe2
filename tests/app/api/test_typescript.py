"""Compiles the TypeScript client of docs/clients.md, and runs it against the service."""

import re
import shutil
import subprocess

import pytest

from harness.programs import PROJECT_ROOT, start_server
from tests.support.programs import require_program


@pytest.mark.programs
def test_generated_client_compiles_and_uploads(collection_copy, query_file, tmp_path):
    require_program("npm")
    documentation = (PROJECT_ROOT / "docs/clients.md").read_text()
    [script] = re.findall(r"```sh\n(npm .*?)```", documentation, re.DOTALL)
    shutil.copy(query_file, tmp_path / "cloth.jpg")
    with start_server(collection_copy, api_key="k") as service:
        for name, code in re.findall(r"```[jt]s\n// (\S+)\n(.*?)```", documentation, re.DOTALL):
            (tmp_path / name).write_text(code.replace("http://localhost:8000", service.url))
        result = subprocess.run(
            [
                "sh",
                "-ec",
                f"export SERUPA_API_KEY=k npm_config_audit=false npm_config_fund=false\n{script}",
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert service.get("/images/by-key/007").json()["metadata"] == {"price": "11.9"}
    assert result.stdout.endswith("parang/generated-soga-1.jpg\n")
