"""The manual's examples, run as they stand."""

import re
import shutil
import subprocess
import sys

import httpx
import pytest
import typer.main
from playwright.sync_api import expect

import serupa
from harness.images import make_png
from harness.programs import (
    PROJECT_ROOT,
    find_free_port,
    make_environment,
    start_server,
    wait_until,
)
from serupa.app.cli.main import cli
from serupa.app.settings import Settings
from tests.support.programs import create_self_signed_certificate, require_program


def read_examples(document, language, service):
    blocks = re.findall(
        rf"```{language}\n(.*?)```", (PROJECT_ROOT / "docs" / document).read_text(), re.DOTALL
    )
    assert blocks
    return [
        re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000", service.url, block) for block in blocks
    ]


@pytest.mark.programs
@pytest.mark.parametrize(
    ("language", "runner"), [("sh", ["sh", "-ec"]), ("python", [sys.executable, "-c"])]
)
def test_the_api_examples_succeed(collection_copy, query_file, tmp_path, language, runner):
    require_program("curl")
    shutil.copy(query_file, tmp_path / "cloth.jpg")
    with start_server(collection_copy, api_key="k") as service:
        script = "\n".join(read_examples("api.md", language, service))
        stdout = subprocess.check_output(
            [*runner, script], cwd=tmp_path, env=make_environment(api_key="k"), text=True
        )
        statuses = re.findall(r" (\d{3}) [\d.]+ ms", service.log_path.read_text())
    assert "parang/generated-soga-1.jpg" in stdout
    assert {status[0] for status in statuses} == {"2"}


@pytest.mark.pretrained
def test_the_python_example_finds_the_query_image(sample, query_file, tmp_path, service):
    shutil.copy(query_file, tmp_path / "cloth.jpg")
    shutil.copytree(sample, tmp_path / "images")
    [script] = read_examples("python.md", "python", service)
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert " parang/generated-soga-1.jpg parang 0.0\n" in stdout
    assert "(48, 512)" in stdout


def test_the_browser_example_shows_results_and_then_an_outage(
    page, indexed, other_origin, query_file
):
    with start_server(indexed, cors_origins=other_origin) as service:
        page.goto(other_origin)
        page.set_content(read_examples("api.md", "html", service)[0])
        page.locator("input").set_input_files(query_file)
        expect(page.locator("img")).to_have_count(16)
        expect(page.locator("img").first).to_have_js_property("naturalWidth", 96)
    page.locator("input").set_input_files(query_file.with_stem("generated-soga-2"))
    expect(page.locator("#results")).to_have_text("The search service can't be reached.")


@pytest.mark.programs
def test_the_nginx_example_serves_a_sub_path_over_tls(page, indexed, tmp_path, query_file):
    nginx, port = require_program("nginx", "/usr/sbin"), find_free_port()
    with start_server(indexed, root_path="/serupa/", public=True) as service:
        [location] = read_examples("deployment.md", "nginx", service)
        temp_paths = "".join(
            f"{purpose}_temp_path scratch;"
            for purpose in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        certificate, key = create_self_signed_certificate(tmp_path)
        listen = f"listen 127.0.0.1:{port} ssl; ssl_certificate {certificate};"
        listen += f"ssl_certificate_key {key};"
        (tmp_path / "nginx.conf").write_text(
            "daemon off; pid nginx.pid; events {}"
            f"http {{ access_log off; {temp_paths} server {{ {listen} {location} }} }}"
        )
        with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
            try:
                wait_until((tmp_path / "nginx.pid").exists)
                check_sub_path(page, f"https://127.0.0.1:{port}", query_file)
            finally:
                proxy.terminate()


def check_sub_path(page, site, query_file):
    page.goto(f"{site}/serupa")
    page.locator("#file").set_input_files(query_file)
    expect(page.locator(".distance").first).to_have_text("0.0000")
    expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 96)
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("/search/batch").first).to_be_visible()
    with httpx.Client(base_url=site, verify=False) as client:
        listing = client.get("/serupa/images?limit=1").json()
        urls = [
            listing["next_url"],
            *(url for name, url in listing["images"][0].items() if name.endswith("_url") and url),
        ]
        assert [client.get(url).status_code for url in urls] == [200] * 3
        assert client.get("/serupa/openapi.json").json()["servers"] == [{"url": "/serupa"}]
    # A connection each: nginx closes the one whose upload was refused.
    rejections = [
        httpx.post(f"{site}/serupa/images", content=bytes(5 << 20), verify=False) for _ in range(20)
    ]
    assert {response.status_code for response in rejections} == {403}
    large = make_png(1).ljust(5 << 20, b"\0")
    assert httpx.post(f"{site}/serupa/search", content=large, verify=False).status_code == 200


def test_every_setting_option_and_route_is_documented(service):
    manual = "".join(path.read_text() for path in (PROJECT_ROOT / "docs").glob("*.md"))
    commands = dict(typer.main.get_command(cli).commands)
    for group in ("encoders", "sources"):
        commands |= {
            f"{group} {name}": command for name, command in commands[group].commands.items()
        }
    names = [f"SERUPA_{name.upper()}" for name in Settings.model_fields]
    names += [f"serupa {name}" for name in commands]
    names += [
        flag
        for command in commands.values()
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("-")
    ]
    names += [name for name in serupa.__all__ if name[0].isupper()]
    names += [name for name in dir(serupa.Collection) if name[0] != "_"]
    names += service.get("/openapi.json").json()["paths"]
    assert [name for name in names if not is_named(name, manual)] == []


def is_named(name, text):
    """Return whether `text` has `name` as a whole word, not as part of a longer name."""
    return re.search(rf"(?<![\w/}}-]){re.escape(name)}(?![\w/-])", text) is not None


def test_a_longer_name_does_not_document_a_shorter_one():
    text = "`--without`, SERUPA_PUBLIC_FIELDS, `GET /images/{id}/file` and /search/batch"
    names = ["--with", "SERUPA_PUBLIC", "/images", "/search", "/file", "--without", "/search/batch"]
    assert [name for name in names if is_named(name, text)] == ["--without", "/search/batch"]
