"""Tests uploading, editing, deleting and exporting records, over HTTP and on the command line."""

import csv
import json
from functools import partial
from io import BytesIO, StringIO

import httpx
import pytest
from pyarrow import parquet

import serupa
from harness.images import make_png, write_files
from harness.programs import run_cli, start_server
from serupa.schemas import get_file_name


@pytest.fixture
def empty_collection(tmp_path):
    (tmp_path / "empty").mkdir()
    run_cli("index", tmp_path / "empty", "--encoder", "lbp", collection=tmp_path / "collection")
    return tmp_path / "collection"


def put_image(client, key, seed, label="cloth", **fields):
    form = {"label": label, "metadata": json.dumps(fields)}
    return client.put(f"/images/by-key/{key}", files={"file": make_png(seed)}, data=form)


def test_record_lifecycle_over_http(empty_collection):
    with start_server(empty_collection, api_key="k") as service:
        # The first PUT creates a record, and the second keeps its id.
        for expected_status in (201, 200):
            for n in range(5):
                response = put_image(service, f"1950/{n}/file", n, price=n + 0.125, sizes=["S", n])
                assert (response.status_code, response.json()["id"]) == (expected_status, n + 1)

        # Edit, filter and revert.
        patch = b'{"label": null, "metadata": {"price": 11.90, "sizes": null}}'
        record = service.patch("/images/by-key/1950/0/file", content=patch).json()
        assert (record["label"], record["metadata"]) == (None, {"price": "11.90"})
        assert record["edited"] == ["label", "price", "sizes"]
        assert service.get("/images/by-key/1950/0/file").json()["edited"] == record["edited"]
        assert [result["id"] for result in service.search(make_png(1), where="price=11.9")] == [1]
        assert service.get("/fields/sizes?limit=2&where=price>2").json() == {
            "values": [{"value": "S", "count": 3}, {"value": "2", "count": 1}],
            "more": True,
        }
        assert service.delete("/images/1/edits?field=label").json()["label"] == "cloth"
        for invalid_patch in (
            b"[]",
            b"{",
            b'{"path": "x"}',
            b'{"metadata": {"a": {"b": 1}}}',
            b'{"label": []}',
        ):
            assert service.patch("/images/1", content=invalid_patch).status_code == 422

        # Delete.
        unconfirmed = service.delete("/images?where=price<3")
        assert unconfirmed.status_code == 409
        assert unconfirmed.json()["detail"].startswith("The filter matches 2")
        assert service.delete("/images?where=price<3&confirm=2").json() == {"deleted": 2}
        assert service.delete("/images/by-key/1950/4/file").status_code == 204

        # Export.
        response = service.get("/export?format=parquet&neighbours=1")
        table = parquet.read_table(BytesIO(response.content), columns=["id", "neighbours"])
        assert table.to_pydict() == {"id": [1, 4], "neighbours": [[4], [1]]}
        assert service.get("/export").text.count("\r\n") == 3


@pytest.mark.slow
def test_field_visibility_for_anonymous_client_and_read_key(empty_collection):
    settings = {"api_key": "k", "read_key": "r", "public": True, "public_fields": "price"}
    with (
        start_server(empty_collection, **settings) as writer,
        httpx.Client(base_url=writer.url) as anonymous,
        httpx.Client(base_url=writer.url, headers={"Authorization": "Bearer r"}) as reader,
    ):
        for n in range(4):
            put_image(writer, f"secret-{n}", n, "common" if n else "rare", price=n, secret="1.234")
        writer.patch("/images/1", json={"metadata": {"secret": "2.345"}})

        paths = "/collection", "/images", "/images/1/similar", "/fields/price", "/images?where=x:1"
        for path in paths:
            assert "secret" not in anonymous.get(path).text
        for path in (
            "/fields/secret",
            "/fields/absent",
            "/images/by-key/secret-1",
            "/images/by-key/x",
        ):
            assert anonymous.get(path).status_code == 403

        info = writer.get("/collection").json()
        assert info["access"] == "change"
        assert "serupa notation" in info["fields"][1]["ambiguity"]
        assert "--" not in info["fields"][1]["ambiguity"]
        assert reader.get("/collection").json() == info | {"access": "read"}
        [issue] = reader.get("/doubts?limit=1").json()["doubts"]
        assert (issue["key"], issue["likelier"], issue["doubt"]) == ("secret-0", "common", 1)
        assert put_image(reader, "new", 9).status_code == 403


@pytest.mark.slow
def test_record_lifecycle_on_the_command_line(tmp_path):
    run_command = partial(run_cli, cwd=tmp_path)
    run_failing_command = partial(run_command, expect_success=False)
    metadata = (
        b"Inventory\n\nScan;No;Made;Materials\n"
        b"1.png;0042;03/04/1950;silk, gold\n"
        b"2.png;7;05/06/1950;=silk\n"
    )
    write_files(tmp_path, {"images/1.png": 1, "images/2.png": 2, "3.png": 3, "m.csv": metadata})

    # Create and index.
    run_command("create", "--encoder", "lbp")
    assert "already" in run_failing_command("create").stderr
    index_arguments = "index", "images", "--metadata", "m.csv"
    message = run_failing_command(*index_arguments).stderr
    assert "'Scan'" in message
    assert "--path-column" in message
    column_flags = "--path-column", "Scan", "--key-column", "No", "--list-column", "Materials"
    assert "serupa notation --date-order" in run_command(*index_arguments, *column_flags).stderr
    run_command("notation", "--date-order", "day-first")
    assert run_command(*index_arguments).stderr == ""

    # Add, edit and revert.
    result = run_command("add", "3.png", "--key", "9", "--set", "a=1", "--set", "a=2")
    record = json.loads(result.stdout)
    assert (record["id"], record["metadata"]) == (3, {"a": ["1", "2"]})
    result = run_command("edit", "--key", "0042", "--label", "x", "--unset", "No")
    assert json.loads(result.stdout)["label"] == "x"
    assert json.loads(run_command("revert", 1).stdout)["metadata"]["No"] == "0042"

    # Query.
    value_counts = run_command("fields", "materials").stdout.split()
    assert value_counts == ["1", "=silk", "1", "gold", "1", "silk"]
    assert "Made date (day-first) 2 values" in " ".join(run_command("fields").stdout.split())
    result = run_command("search", "3.png", "--where", "made>1950-05", "--csv")
    [row] = csv.DictReader(StringIO(result.stdout))
    assert row.items() >= {"query": "3.png", "rank": "1", "key": "7", "Materials": "'=silk"}.items()

    # Delete and export.
    assert "--confirm" in run_failing_command("delete", "--where", "made=1950").stderr
    assert run_command("delete", "--where", "made=1950", "--confirm", 2).stdout == "2 deleted.\n"
    assert run_command("export", "out.csv").stdout == "Wrote 1 images to out.csv.\n"
    assert run_command("doubts").stderr == "No label is in doubt.\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("public_name", "expected"), [("source", {}), ("metadata.source", {"Source": "secret"})]
)
def test_anonymous_readers_see_no_own_source_column_and_no_client_path(
    empty_collection, public_name, expected
):
    with serupa.Collection(empty_collection) as collection:
        collection.add(make_png(1), name="C:\\Users\\ana\\1.png", metadata={"Source": "secret"})
    with (
        start_server(
            empty_collection, api_key="k", public=True, public_fields=public_name
        ) as writer,
        httpx.Client(base_url=writer.url) as anonymous,
    ):
        upload = writer.post("/images", files={"file": ("/home/ana/2.png", make_png(2))}).json()
        assert upload["path"] == "2.png"
        record = anonymous.get("/images/1").json()
        assert (record["path"], record["metadata"]) == ("1.png", expected)
        assert anonymous.get("/images?name=ana").json()["images"] == []
        for url in ("/images?where=source:secret", "/fields/source"):
            assert anonymous.get(url).status_code == (200 if expected else 403)
        assert ("Source" in anonymous.get("/collection").text) == bool(expected)


@pytest.mark.parametrize(
    "url_path",
    [
        "a%20b.png;jsessionid=secret",
        "a%20b.png;sig=x/secret",
        "x;jsessionid=secret/a%20b.png#secret",
        "a%20b.png%3Fsig%3Dsecret%2Fsecret",
        "a%20b.png&sig=secret",
        "https%3A%2F%2Forigin.example%2Fsecret%2Fa%2520b.png%253Fsig%253Dsecret",
    ],
)
def test_a_urls_file_name_has_no_parameter(url_path):
    url = f"https://cdn.example/{url_path}"
    assert (
        get_file_name(serupa.Record(1, url, None, {}, 1, 1, False, None, "feed", ())) == "a b.png"
    )
