"""constraints.txt locks every dependency, on every supported platform."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.programs import PROJECT_ROOT

LOCK_FILE = PROJECT_ROOT / "constraints.txt"
PYPROJECT = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())
USER_EXTRAS = ("hf", "postgres", "ray", "s3")
SUPPORTED_PLATFORMS = (
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "x86_64-pc-windows-msvc",
    "aarch64-apple-darwin",
)


def parse_requirements(text):
    """Parse each line but the comments. An option, such as --index-url, raises an error."""
    return [Requirement(line) for line in text.splitlines() if not line.startswith("#")]


def get_pin(requirement):
    [specifier] = requirement.specifier
    assert specifier.operator == "=="
    return canonicalize_name(requirement.name), specifier.version


def applies_here(requirement):
    return requirement.marker is None or requirement.marker.evaluate()


def test_the_lock_has_no_address():
    assert "://" not in LOCK_FILE.read_text()


def test_the_lock_satisfies_every_declared_requirement():
    locked = dict(map(get_pin, filter(applies_here, parse_requirements(LOCK_FILE.read_text()))))
    declared = PYPROJECT["build-system"]["requires"] + PYPROJECT["project"]["dependencies"]
    for requirements in PYPROJECT["project"]["optional-dependencies"].values():
        declared += requirements
    for requirement in filter(applies_here, map(Requirement, declared)):
        version = locked.get(canonicalize_name(requirement.name))
        assert version, f"{requirement.name} is not locked; run `make lock`."
        assert version in requirement.specifier, f"{requirement} excludes the locked {version}."


@pytest.mark.install
@pytest.mark.parametrize("platform", SUPPORTED_PLATFORMS)
def test_every_dependency_is_locked_and_has_a_wheel(platform):
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", "pyproject.toml"]
    command += ["--constraints", LOCK_FILE, "--python-platform", platform, "--only-binary=:all:"]
    command += ["--system-certs", "--no-annotate", *(f"--extra={name}" for name in USER_EXTRAS)]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "15.0"}
    result = subprocess.run(
        command, cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    resolved = set(map(get_pin, parse_requirements(result.stdout)))
    assert {"torch", "onnxruntime", "ray"} <= {name for name, _ in resolved}
    assert resolved <= set(map(get_pin, parse_requirements(LOCK_FILE.read_text())))
