"""Pins every command's parameters and JSON keys, and the environment variables."""

import json
import shutil

import pytest
import typer.main

from harness.programs import PROJECT_ROOT, run_cli
from serupa.app.cli.main import cli
from serupa.app.settings import Settings
from tests.support.signatures import format_type


def format_parameter(parameter):
    """Return what a script depends on. An argument's internal name is not part of that."""
    is_option = parameter.param_type_name == "option"
    attributes = {
        "min": parameter.min,
        "max": parameter.max,
        "default": parameter.default,
        "required": parameter.required or None,
        "repeatable": parameter.multiple or parameter.nargs == -1 or None,
        "flag": getattr(parameter, "is_flag", False) or None,
    }
    name = "|".join(parameter.opts + parameter.secondary_opts) if is_option else "ARGUMENT"
    values = [f"{key}={value!r}" for key, value in attributes.items() if value is not None]
    return " ".join([name, format_type(parameter.type_descriptor.annotation), *values])


def iter_command_lines(name, command):
    yield name
    lines = [f"    {format_parameter(parameter)}" for parameter in command.params]
    # Arguments keep their order, and options are sorted.
    yield from sorted(lines, key=lambda line: "" if "ARGUMENT" in line else line)
    for subcommand_name, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from iter_command_lines(f"{name} {subcommand_name}", subcommand)


def test_commands_match_snapshot(assert_snapshot):
    assert_snapshot("commands.txt", iter_command_lines("serupa", typer.main.get_command(cli)))


def test_environment_variables_match_snapshot(assert_snapshot):
    prefix = Settings.model_config["env_prefix"]
    lines = (
        f"{prefix}{name.upper()} = {field.default}" for name, field in Settings.model_fields.items()
    )
    assert_snapshot("settings.txt", sorted(lines))


def iter_key_paths(node, prefix=""):
    """Yield the dotted path of each value in a JSON document."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from iter_key_paths(value, f"{prefix}.{key}")
    elif isinstance(node, list):
        for item in node:
            yield from iter_key_paths(item, f"{prefix}[]")
    else:
        yield prefix


@pytest.mark.slow
def test_json_keys_and_csv_headers_match_snapshot(tmp_path, sample, assert_snapshot):
    directory = shutil.copytree(PROJECT_ROOT / "tests/fixtures/format-2", tmp_path / "format-2")
    shutil.copytree(sample, directory / "sample")
    run_cli(
        "train", "sample", "--encoder", "cnn", "--epochs", 1, "--out", "cnn.onnx", cwd=directory
    )
    lines = []
    for command in (
        "add queries/0.jpg",
        "doubts --json",
        "duplicates --json",
        "encoders list --json",
        "evaluate sample --encoder cnn.onnx --json",
        "fields --json",
        "fields price --json",
        "identify queries/0.jpg --json",
        "search queries/0.jpg --encoder colours --json",
        "sources list --json",
        "status --json",
    ):
        document = json.loads(run_cli(*command.split(), cwd=directory).stdout)
        lines += [command, *sorted({f"    {path}" for path in iter_key_paths(document)})]

    results = run_cli("search", "queries/0.jpg", "--csv", cwd=directory).stdout
    run_cli("export", "out.csv", "--neighbours", 1, cwd=directory)
    lines += ["search --csv", results.splitlines()[0]]
    lines += ["export", (directory / "out.csv").read_text("utf-8-sig").splitlines()[0]]
    assert_snapshot("command-output.txt", lines)
