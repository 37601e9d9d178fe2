"""The `serupa` command's output, exit statuses and error messages."""

import json
import shutil
import subprocess
import sys

import pytest

from harness.images import make_png, write_files
from harness.programs import run_cli, start_server
from tests.support.programs import require_program


def test_search_prints_what_the_api_returns(indexed, service, query_file, tmp_path):
    result = run_cli(
        "search",
        query_file,
        tmp_path / "absent.jpg",
        query_file,
        "-k",
        3,
        "--json",
        expect_success=False,
        collection=indexed,
    )
    first, missing, third = map(json.loads, result.stdout.splitlines())
    assert first["results"] == third["results"] == service.search(query_file.read_bytes(), k=3)
    assert "absent.jpg" in missing["error"]
    assert (
        "0.0000  parang/generated-soga-1.jpg"
        in run_cli("search", query_file, "--collection", indexed).stdout
    )


@pytest.fixture(scope="module")
def indexed_with_faults(tmp_path_factory):
    """The working directory and the result of indexing a duplicate and a truncated file."""
    directory = tmp_path_factory.mktemp("faults")
    files = {"a/1.png": 1, "a/[red]\x1b[2J.png": 1, "b/2.png": 2, "b/broken.jpg": make_png(3)[:999]}
    write_files(directory / "images", files)
    result = run_cli("index", "images", "--encoder", "lbp", "--metric", "cosine", cwd=directory)
    return directory, result


def test_index_prints_a_summary_and_each_skipped_file(indexed_with_faults):
    _, result = indexed_with_faults
    summary = "3 added, 0 changed, 0 moved, 0 removed, 1 skipped; 3 in the collection.\n"
    assert result.stdout == summary
    assert result.stderr.startswith("Skipped b/broken.jpg: The image is truncated")


@pytest.mark.slow
def test_status_lists_the_skipped_files(indexed_with_faults):
    directory, _ = indexed_with_faults
    status = json.loads(run_cli("status", "--json", cwd=directory).stdout)
    assert (status["images"], status["metric"]) == (3, "cosine")
    assert status["skipped"][0]["path"] == "b/broken.jpg"
    assert "b/broken.jpg: The image is truncated" in run_cli("status", cwd=directory).stdout


@pytest.mark.slow
def test_duplicates_escapes_control_characters_and_gives_file_sizes(indexed_with_faults):
    directory, _ = indexed_with_faults
    assert "a/[red]\\x1b[2J.png" in run_cli("duplicates", cwd=directory).stdout
    [group] = json.loads(run_cli("duplicates", "--json", cwd=directory).stdout)["groups"]
    assert [copy["bytes"] for copy in group] == [len(make_png(1))] * 2


@pytest.mark.slow
def test_a_blocked_removal_exits_with_status_3_and_names_prune(indexed_with_faults, tmp_path):
    directory = shutil.copytree(indexed_with_faults[0], tmp_path / "copy")
    run_cli("index", "images", cwd=directory)
    for file in (directory / "images/a").iterdir():
        file.unlink()
    result = run_cli("index", "images", expect_success=False, cwd=directory)
    assert result.returncode == 3
    assert "--prune" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        ("status", "serupa index IMAGES"),
        ("serve", "serupa index IMAGES"),
        ("index nowhere", "not a directory"),
        ("index . --encoder resnet", "general, texture, lbp"),
        ("index . --encoder cnn", "serupa train"),
        ("index . --encoder notes.txt", "not a Serupa model"),
        ("index . --encoder lbp", "No readable image"),
        ("index . --encoder lbp --metadata absent.csv", "absent.csv"),
    ],
)
def test_a_failure_prints_one_line_with_the_remedy(tmp_path, command, remedy):
    write_files(tmp_path, {"notes.txt": b"text"})
    [message] = run_cli(*command.split(), expect_success=False, cwd=tmp_path).stderr.splitlines()
    assert remedy in message


def test_an_invalid_setting_is_named():
    assert (
        "SERUPA_MAX_MEGAPIXELS"
        in run_cli("status", expect_success=False, max_megapixels="x").stderr
    )


@pytest.mark.slow
def test_a_port_in_use_names_the_flag(indexed, service):
    arguments = "serve", "--port", service.base_url.port
    assert "--port" in run_cli(*arguments, expect_success=False, collection=indexed).stderr


@pytest.mark.slow
def test_without_a_network_the_offline_encoders_are_named(sample, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    message = run_cli("index", sample, expect_success=False, cwd=tmp_path, cache=tmp_path).stderr
    assert "works offline: lbp, ltp, clbp, ldp, gabor" in message


@pytest.mark.programs
def test_the_curl_line_that_serve_prints_works(tmp_path):
    require_program("curl")
    directory = write_files(tmp_path / "it's, a; $(folder)", {"1.png": 1})
    run_cli("index", directory, "--encoder", "lbp", collection=tmp_path / "c")
    with start_server(tmp_path / "c") as service:
        curl_command = service.log_path.read_text().partition("Try: ")[2].splitlines()[0]
        response_body = subprocess.run(
            curl_command, shell=True, capture_output=True, check=True
        ).stdout
    assert [result["distance"] for result in json.loads(response_body)["results"]] == [0]


def test_help_imports_no_heavy_library():
    script = "import sys, serupa.app.cli.main; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not modules & {"numpy", "pydantic", "sqlalchemy", "fastapi"}


@pytest.mark.slow
def test_telemetry_is_off_before_the_libraries_that_send_it_load(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    script = """
import os, sys
def watch(event, arguments):
    if event == "import" and arguments[0] in ("onnxruntime", "huggingface_hub"):
        print(os.environ["ORT_DISABLE_TELEMETRY"], os.environ["HF_HUB_DISABLE_TELEMETRY"])
sys.addaudithook(watch)
import serupa.app.api.server, huggingface_hub
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1"] * 4


@pytest.mark.slow
def test_text_that_standard_output_cannot_hold_is_escaped(tmp_path, monkeypatch):
    directory = write_files(tmp_path / "images", {"東京/1.png": 1, "東京/2.png": 1})
    origin = "Шёлковый платок ручной работы из коллекции городского музея"
    write_files(tmp_path, {"m.csv": f"path,origin\n1,{origin}\n".encode("cp1251")})
    summary = run_cli("index", directory, "--encoder", "lbp", "--metadata", "m.csv", cwd=tmp_path)
    assert "cp1251, so line 2 has" in summary.stdout
    assert "if that is wrong, give its --encoding." in summary.stdout
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    for command in (["search", directory / "東京/1.png"], ["duplicates"]):
        assert "\\u6771\\u4eac/2.png" in run_cli(*command, cwd=tmp_path).stdout


@pytest.mark.pretrained
def test_an_unusable_download_cache_gives_its_cause(sample, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(write_files(tmp_path, {"file": b""}) / "file/cache"))
    message = run_cli("index", sample, expect_success=False, cwd=tmp_path, cache=tmp_path).stderr
    assert "Not a directory" in message


@pytest.mark.slow
def test_a_failed_download_gives_its_cause(sample, tmp_path, monkeypatch, other_origin):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", other_origin.replace("//", "//user:hunter2@"))
    message = run_cli("index", sample, expect_success=False, cwd=tmp_path, cache=tmp_path).stderr
    assert "404" in message
    assert "hunter2" not in message
