"""Pins the OpenAPI document and the Prometheus metrics."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.images import make_png, write_files
from harness.programs import run_cli, start_server

PROSE_KEYS = {"description", "summary"}
ROUTES_OUTSIDE_OPENAPI = ["/", "/static/main.js", "/docs", "/openapi.json", "/no-such-route"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    directory = write_files(tmp_path_factory.mktemp("http"), {"images/1.png": 1})
    run_cli("index", "images", "--encoder", "lbp", cwd=directory)
    with start_server(directory / "collection", api_key="k", public=True) as client:
        yield client


def strip_prose(node):
    """Remove the help texts, which may be reworded. A property of the same name is an object."""
    if isinstance(node, list):
        return [strip_prose(item) for item in node]
    if isinstance(node, dict):
        return {
            key: strip_prose(value)
            for key, value in node.items()
            if not (key in PROSE_KEYS and isinstance(value, str))
        }
    return node


def test_openapi_document_matches_snapshot(client, assert_snapshot):
    document = strip_prose(client.get("/openapi.json").json())
    del document["info"]["version"]
    for operations in document["paths"].values():
        for operation in operations.values():
            operation.get("parameters", []).sort(key=lambda parameter: parameter["name"])
    assert_snapshot("openapi.json", json.dumps(document, indent=1, sort_keys=True).splitlines())


def test_metric_names_and_labels_match_snapshot(client, assert_snapshot):
    client.search(make_png(1))
    for path in ROUTES_OUTSIDE_OPENAPI:
        client.get(path)
    for path, operations in client.get("/openapi.json").json()["paths"].items():
        for method in operations:
            client.request(method, re.sub(r"\{\w+\}", "999", path))

    lines = set()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        if family.name.startswith("serupa_") and not family.name.endswith("_created"):
            for sample in family.samples:
                lines.add(f"{family.name} {family.type}: {sample.name} {sorted(sample.labels)}")
                lines |= {
                    f"{family.name} label: {name}={value}"
                    for name, value in sample.labels.items()
                    if name != "status"
                }
    assert_snapshot("metrics.txt", sorted(lines))
