"""Pytest plugin that keeps the tests which import torch apart from those which import faiss.

Each library bundles an OpenMP runtime, so no process may import both. If a command selects tests
of both groups, it runs one session for each group, in a child process with the same options.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_TORCH_DIRECTORIES = ("tests/models", "tests/indexer/evaluation")
_GROUP_VARIABLE = "PYTEST_IMPORT_GROUP"
"""The only group, `torch` or `faiss`, that a child session and its xdist workers collect."""


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    options = config.option
    if _GROUP_VARIABLE in os.environ or options.help or options.version or options.markers:
        return None
    groups_by_argument = {
        argument: _find_groups(config, config.invocation_params.dir / argument.partition("::")[0])
        for argument in config.args
    }
    groups = set().union(*groups_by_argument.values())
    if len(groups) < 2:
        return None
    return _combine_exit_statuses(
        [_run_session(config, group, groups_by_argument) for group in sorted(groups)]
    )


def pytest_ignore_collect(collection_path, config):
    """Skip the other group's directories too, since their conftest.py may import its library."""
    group = os.environ.get(_GROUP_VARIABLE)
    return True if group and group not in _find_groups(config, collection_path) else None


def pytest_collection_finish():
    if {"torch", "faiss"} <= sys.modules.keys():
        raise pytest.UsageError("The collected tests and conftest.py files import torch and faiss.")


def _find_groups(config, path):
    """Return the groups of the test files at or below `path`."""
    torch_directories = [(config.rootpath / name).resolve() for name in _TORCH_DIRECTORIES]
    path = Path(path).resolve()
    return {
        "torch" if any(map(file.is_relative_to, torch_directories)) else "faiss"
        for file in (path.rglob("test_*.py") if path.is_dir() else [path])
    }


def _run_session(config, group, groups_by_argument):
    """Run pytest without the paths that have no test of `group`, and return its exit status."""
    arguments = [
        argument
        for argument in config.invocation_params.args
        if group in groups_by_argument.get(argument, {group})
    ]
    command = [sys.executable, "-m", "pytest", *arguments]
    return subprocess.call(command, env=os.environ | {_GROUP_VARIABLE: group})


def _combine_exit_statuses(statuses):
    """Return the first failure. A session without tests fails only if no session has any."""
    executed = [status for status in statuses if status != pytest.ExitCode.NO_TESTS_COLLECTED]
    if not executed:
        return pytest.ExitCode.NO_TESTS_COLLECTED
    return next((status for status in executed if status != pytest.ExitCode.OK), pytest.ExitCode.OK)
