"""Each benchmark starts without the test code."""

import subprocess
import sys

import pytest

from harness.programs import PROJECT_ROOT

SOURCES = {file.stem: file.read_text() for file in (PROJECT_ROOT / "benchmarks").glob("*.py")}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(name for name in SOURCES if "__main__" in SOURCES[name]))
def test_benchmark_prints_help_without_importing_test_code(name):
    script = (
        "import runpy, sys; sys.modules['tests'] = sys.modules['pytest'] = None; "
        f"runpy.run_module('benchmarks.{name}', run_name='__main__')"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, "--help"], cwd=PROJECT_ROOT, text=True
    )
    assert "usage:" in output.lower()
