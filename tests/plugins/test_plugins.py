"""The plugins, in real pytest sessions on a small project."""

import os
import re
import subprocess
import sys

import pytest

from harness.images import write_files
from harness.programs import PROJECT_ROOT

PASSING_TEST = "def test_passes(): assert True\n"


@pytest.fixture
def run_pytest(tmp_path):
    """Write test files, run pytest, and return its exit status and the tests that passed."""

    def run(files, *arguments):
        write_files(tmp_path, {f"tests/{path}": code.encode() for path, code in files.items()})
        (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -p tiers -p torch_isolation\n")
        environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
        environment |= {"PYTHONPATH": str(PROJECT_ROOT / "tests/plugins"), "PATH": os.defpath}
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command = [sys.executable, "-m", "pytest", "-rp", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return result.returncode, re.findall(r"PASSED \S+::(\w+)", result.stdout.decode())

    return run


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["tests/app", "tests/models/test_b.py::test_torch"]])
def test_both_groups_run_and_never_share_a_process(run_pytest, arguments):
    files = {
        "app/conftest.py": "import sys; sys.has_faiss = True",
        "app/test_a.py": "import sys\ndef test_faiss(): assert not hasattr(sys, 'has_torch')",
        "models/test_b.py": "import sys; sys.has_torch = True\n"
        "def test_torch(): assert not hasattr(sys, 'has_faiss')",
    }
    assert run_pytest(files, *arguments) == (0, ["test_faiss", "test_torch"])


@pytest.mark.slow
@pytest.mark.parametrize(("keyword", "status"), [("test", 1), ("passes", 0), ("absent", 5)])
def test_the_exit_status_covers_both_groups(run_pytest, keyword, status):
    files = {"app/test_a.py": "def test_fails(): assert False", "models/test_b.py": PASSING_TEST}
    assert run_pytest(files, "-k", keyword)[0] == status


@pytest.mark.slow
def test_the_fast_tier_has_only_unmarked_tests_and_no_other_program(run_pytest):
    code = """import pytest, shutil
@pytest.fixture
def postgres(): pass
def test_unmarked(): assert shutil.which("sh") is None
def test_with_fixture(postgres): assert shutil.which("sh")
@pytest.mark.slow
def test_marked(): assert shutil.which("sh")
"""
    assert run_pytest({"test_a.py": code}, "-m", "fast") == (0, ["test_unmarked"])
    assert run_pytest({}, "-m", "not fast") == (0, ["test_with_fixture", "test_marked"])
