"""docker-compose.yml, as `docker compose config` resolves it. That command needs no engine."""

import json
import os
import subprocess

import pytest

from harness.programs import PROJECT_ROOT
from tests.support.programs import require_program

pytestmark = pytest.mark.programs


def resolve_services(**variables):
    """Return the services of every profile, with only `variables` in the environment."""
    command = [require_program("docker-compose"), "--env-file", os.devnull, "--profile", "*"]
    result = subprocess.run(
        [*command, "config", "--format", "json"],
        cwd=PROJECT_ROOT,
        env={"HOME": "/home/user", **variables},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def find_mounts(services, target):
    return {
        name: volume
        for name, service in services.items()
        for volume in service["volumes"]
        if volume["target"] == target
    }


def test_without_images_the_file_resolves_but_mounts_nothing_by_accident():
    """`exec`, `logs` and `down` resolve the file, and `up` must not serve some other directory."""
    mounts = find_mounts(resolve_services(), "/images")
    assert mounts.keys() == {"serupa", "train", "indexer", "replica-1", "replica-2"}
    for mount in mounts.values():
        assert "set-IMAGES" in mount["source"]
        assert not os.path.exists(mount["source"])
        assert mount["bind"]["create_host_path"] is False


@pytest.mark.parametrize(("variable", "target"), [("IMAGES", "/images"), ("MODELS", "/models")])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("mymodels", f"{PROJECT_ROOT}/mymodels"),
        ("./a b", f"{PROJECT_ROOT}/a b"),
        ("~/files", "/home/user/files"),
        ("/srv/2024:03", "/srv/2024:03"),
    ],
)
def test_a_directory_variable_is_always_a_bind_mount(variable, target, value, expected):
    mounts = find_mounts(resolve_services(**{variable: value}), target)
    assert {(mount["type"], mount["source"]) for mount in mounts.values()} == {("bind", expected)}


def test_only_training_writes_to_the_host():
    services = resolve_services(IMAGES="images")
    writable = [
        (name, target)
        for target in ("/images", "/models")
        for name, mount in find_mounts(services, target).items()
        if not mount.get("read_only")
    ]
    assert writable == [("train", "/models")]


def test_every_port_is_published_on_loopback_only():
    services = resolve_services(PORT="9000")
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert sorted((port["host_ip"], port["published"]) for port in ports) == [
        ("127.0.0.1", published) for published in ("8001", "8002", "9000")
    ]
