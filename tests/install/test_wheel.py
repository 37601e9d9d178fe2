"""What a user gets: the wheel of a Windows-style checkout, in an environment of its own."""

import json
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from harness.images import write_files
from harness.programs import PROJECT_ROOT, find_free_port, make_environment, wait_until

pytestmark = pytest.mark.install

USER_MODULES = {
    "models.py": b"MINE = True\n",
    **{f"{name}.py": b"raise SystemExit('not Serupa')\n" for name in ("app", "indexer")},
    "migrations/first.py": b"MINE = True\n",
}


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkout")
    run_command(
        "git",
        "-c",
        "core.autocrlf=true",
        "checkout-index",
        "-a",
        f"--prefix={directory}/",
        cwd=PROJECT_ROOT,
    )
    return directory


@pytest.fixture(scope="module")
def wheel(checkout):
    run_command(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=checkout
    )
    [wheel_path] = checkout.glob("dist/*.whl")
    return wheel_path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The variables of an environment with a plain install of the wheel, and empty caches."""
    directory = tmp_path_factory.mktemp("environment")
    run_command(sys.executable, "-m", "venv", directory)
    run_command("sh", PROJECT_ROOT / "scripts/cpu-torch.sh", directory / "bin/python")
    run_command(directory / "bin/pip", "install", wheel)
    variables = make_environment(cache=directory / "cache") | {"HF_HOME": str(directory / "hub")}
    return variables | {"PATH": f"{directory}/bin:{variables['PATH']}"}


def test_the_wheel_holds_all_of_serupa_and_nothing_else(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = run_command(
        "git", "ls-files", "serupa", "app", "indexer", "migrations", "models", cwd=PROJECT_ROOT
    )
    assert names == {f"serupa/{name.removeprefix('serupa/')}" for name in tracked.split()}


def test_indexing_and_searching_work_next_to_user_modules_of_the_same_names(
    installed, sample, tmp_path
):
    process_options = {
        "cwd": write_files(tmp_path, USER_MODULES),
        "env": installed | {"PYTHONPATH": "."},
    }
    query = sample / "parang/generated-soga-1.jpg"
    assert run_command("serupa", "index", sample, **process_options).startswith("48 added")
    assert json.loads(run_command("serupa", "status", "--json", **process_options))["images"] == 48
    script = f"""
import migrations.first, models, serupa
assert models.MINE and migrations.first.MINE and "site-packages" in serupa.__file__
with serupa.Collection("collection") as collection:
    print(collection.search({str(query)!r})[0].path)
"""
    assert run_command("python", "-c", script, **process_options) == "parang/generated-soga-1.jpg\n"


def test_python_started_in_a_checkout_finds_all_of_serupa(installed, checkout):
    script = "import serupa; print(serupa.Collection())"
    assert "serupa.Collection" in run_command("python", "-c", script, cwd=checkout, env=installed)


def test_the_container_entry_point_indexes_serves_and_runs_commands(
    installed, checkout, sample, tmp_path
):
    port = find_free_port()
    settings = {"IMAGES_MOUNT": str(sample), "LISTEN_HOST": "127.0.0.1", "LISTEN_PORT": str(port)}
    script = Path(checkout, "docker/entrypoint.sh")
    script.chmod(0o755)

    def is_fully_indexed():
        assert container.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/collection").json()["images"] == 48

    with (
        subprocess.Popen([script], cwd=tmp_path, env=installed | settings) as container,
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as client,
    ):
        try:
            wait_until(is_fully_indexed, 120)
            query = (sample / "parang/generated-soga-1.jpg").read_bytes()
            assert client.post("/search", content=query).json()["results"][0]["distance"] == 0
            assert client.get("/static/main.js").is_success
        finally:
            container.terminate()
    assert container.returncode == 0
    assert "48" in run_command(script, "status", cwd=tmp_path, env=installed)
