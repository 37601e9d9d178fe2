"""The linters see the four packages only through links, so an error is injected into every file."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.programs import PROJECT_ROOT

pytestmark = pytest.mark.install

PACKAGES = ("app", "indexer", "migrations", "models")


@pytest.fixture
def modules(tmp_path):
    """The files of a copy of the source, by their modules' names."""
    for package in (*PACKAGES, "serupa"):
        shutil.copytree(
            PROJECT_ROOT / package,
            tmp_path / package,
            ignore=shutil.ignore_patterns(*PACKAGES, "__pycache__"),
        )
    for file in ("Makefile", "pyproject.toml"):
        shutil.copy(PROJECT_ROOT / file, tmp_path)
    files = list(tmp_path.rglob("*.py"))
    assert len(files) > 100
    subprocess.run(["make", "links"], cwd=tmp_path, check=True)
    names = (".".join(file.relative_to(tmp_path).with_suffix("").parts) for file in files)
    return {
        f"serupa.{name.removeprefix('serupa.')}": file
        for name, file in zip(names, files, strict=True)
    }


def run_linter(tmp_path, program, *arguments):
    command = [Path(sys.executable).with_name(program), *arguments]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout


def test_mypy_checks_every_file(modules, tmp_path):
    for file in modules.values():
        file.write_text(file.read_text() + '\ninjected: bytearray = "text"\n')
    report = run_linter(tmp_path, "mypy", "--no-site-packages")
    reported = re.findall(r'^(.*)\.py:.*variable has type "bytearray"', report, re.MULTILINE)
    assert {path.replace("/", ".") for path in reported} == modules.keys()


def test_the_import_linter_checks_every_file(modules, tmp_path):
    with (tmp_path / "pyproject.toml").open("a") as settings:
        settings.write(
            '\n[[tool.importlinter.contracts]]\nname = "Injected"\ntype = "forbidden"\n'
            'source_modules = ["serupa"]\nforbidden_modules = ["injected"]\n'
        )
    for file in modules.values():
        file.write_text("import injected, torch, faiss\n")
    reported = re.findall(
        r"(\S+)\s+->\s+injected", run_linter(tmp_path, "lint-imports", "--no-cache")
    )
    assert set(reported) == {name.removesuffix(".__init__") for name in modules}
