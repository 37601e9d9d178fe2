"""Tests the responses of the search, image, media and metrics routes."""

import base64
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from harness.images import compute_mean_difference, encode_image, make_png
from harness.programs import start_server


def assert_problem(response, status):
    """Assert that `response` is a problem document with `status`, and return the document."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()


def assert_invalid_field(response, field):
    assert [error["field"] for error in assert_problem(response, 422)["errors"]] == [field]


def test_indexed_image_is_its_own_first_result(service, query):
    document = service.post("/search", files={"file": query}).json()
    assert (document["encoder"], document["metric"]) == ("ltp", "manhattan")
    first = document["results"][0]
    assert first["path"] == "parang/generated-soga-1.jpg"
    assert (first["label"], first["distance"]) == ("parang", 0)
    assert first["metadata"] == {"SKU": "<b>002</b>", "cost": "secret-cost"}
    assert [result["rank"] for result in document["results"]] == list(range(1, 17))
    assert service.search(query) == document["results"]
    assert len(service.search(query, k=100)) == 48


def test_search_applies_filters_and_grouping(service, query):
    def search_labels(**parameters):
        return [result["label"] for result in service.search(query, **parameters)]

    assert search_labels(label="tumpal") == search_labels(folder="tumpal") == ["tumpal"] * 8
    assert search_labels(where="sku:001") == ["kawung"] * 8
    assert set(search_labels(label=["tumpal", "ceplok"])) == {"tumpal", "ceplok"}
    assert search_labels(group_by="label") == list(dict.fromkeys(search_labels(k=48)))
    assert search_labels(group_by="SKU", k=48).count("parang") == 1
    assert search_labels(max_distance=0) == ["parang"]


def test_offset_skips_results_and_keeps_their_ranks(service, query):
    assert service.search(query, offset=3, k=13) == service.search(query)[3:]


def test_box_crops_the_query(service, query):
    canvas = Image.new("RGB", (300, 200), "grey")
    canvas.paste(Image.open(BytesIO(query)), (150, 40))
    assert service.search(encode_image(canvas), box="150,40,96,96") == service.search(query)


def test_embed_vector_similar_and_batch_agree_with_search(service, query):
    expected = service.search(query)
    vector = service.post("/embed", content=query).json()["vector"]
    assert service.post("/search/vector", json={"vector": vector}).json()["results"] == expected
    similar = service.get(f"/images/{expected[0]['id']}/similar?k=15").json()["results"]
    assert [result["id"] for result in similar] == [result["id"] for result in expected[1:]]
    files = [("file", ("invalid.jpg", b"text")), ("file", ("valid.jpg", query))]
    invalid, valid = service.post("/search/batch", files=files).json()["items"]
    assert (invalid["filename"], invalid["error"]["status"]) == ("invalid.jpg", 415)
    assert valid["result"]["results"] == expected


def test_classify_weights_neighbors_by_similarity(service, query):
    query = encode_image(Image.open(BytesIO(query)).crop((0, 0, 70, 70)))
    votes = {}
    for result in service.search(query):
        votes[result["label"]] = votes.get(result["label"], 0) + result["distance"] ** -8
    document = service.post("/classify?k=9", content=query).json()
    assert (document["source"], document["labels"][0]["label"]) == ("neighbours", "parang")
    expected_scores = {label: vote / sum(votes.values()) for label, vote in votes.items()}
    assert {item["label"]: item["score"] for item in document["labels"]} == pytest.approx(
        expected_scores
    )


def test_pagination_lists_each_image_once(service):
    ids, url = [], "/images?limit=5&label=kawung&label=parang"
    while url:
        page = service.get(url).json()
        ids += [image["id"] for image in page["images"]]
        url = page["next_url"]
    assert ids == sorted(set(ids))
    assert len(ids) == 16
    assert service.get(f"/images/{ids[-1]}").json() == page["images"][-1]
    info = service.get("/collection").json()
    assert (info["images"], info["labels"]["kawung"], info["dimension"]) == (48, 8, 118)


@pytest.mark.parametrize("rendition", ["thumbnail", "preview", "file"])
def test_rendition_has_the_expected_content_and_etag(service, query, rendition):
    url = service.search(query)[0][f"{rendition}_url"]
    response = service.get(url)
    assert response.headers["content-type"] == "image/jpeg"
    actual, expected = Image.open(BytesIO(response.content)), Image.open(BytesIO(query))
    assert compute_mean_difference(actual, expected) < 9
    assert (response.content == query) == (rendition == "file")
    assert service.get(url, headers={"If-None-Match": response.headers["etag"]}).status_code == 304
    assert response.headers["x-content-type-options"] == "nosniff"
    assert service.head(url).headers["etag"] == response.headers["etag"]
    assert_problem(service.get(f"/images/999/{rendition}"), 404)


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        ("k", 0),
        ("k", "many"),
        ("box", "1,2,3"),
        ("box", "0,0,500,5"),
        ("max_distance", "nan"),
        ("where", "x"),
        ("lable", "x"),
    ],
)
def test_validation_error_names_the_parameter(service, query, parameter, value):
    response = service.post("/search", content=query, params={parameter: value})
    assert_invalid_field(response, parameter)


def test_invalid_bodies_are_rejected(service, query):
    assert (
        "not an image" in assert_problem(service.post("/search", content=b"hello"), 415)["detail"]
    )
    assert (
        "truncated" in assert_problem(service.post("/search", content=query[:1500]), 422)["detail"]
    )
    for request in (
        {},
        {"files": {"image": query}},
        {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}},
    ):
        assert_invalid_field(service.post("/search", **request), "file")
    for body in (b"{", b'{"vector": [1, 2]}', b'{"vector": [NaN]}'):
        assert_invalid_field(service.post("/search/vector", content=body), "vector")


def test_unknown_route_gives_404(service):
    assert_problem(service.get("/no-such-route"), 404)


@pytest.mark.slow
def test_upload_and_delete(collection_copy, query_file):
    tiff, name = encode_image(Image.open(BytesIO(make_png(1))), "TIFF"), "../../<é>.tif"
    with start_server(collection_copy, api_key="k") as service:
        fields = {"label": "new", "metadata": '{"sku": "007", "price": 1.50}'}
        added = service.post("/images", files={"file": (name, tiff)}, data=fields)
        image = added.json()
        assert (added.status_code, added.headers["location"]) == (201, "/images/49")
        assert (image["path"], image["metadata"]) == ("<é>.tif", {"sku": "007", "price": "1.50"})
        assert service.search(tiff, where="sku:007")[0]["distance"] == 0
        assert service.get(image["file_url"]).content == tiff
        assert Image.open(BytesIO(service.get(image["preview_url"]).content)).format == "JPEG"
        for field, value in (
            ("metadata", "[1]"),
            ("metadata", '{"a": "\\ud800"}'),
            ("label", "x" * 501),
        ):
            response = service.post("/images", files={"file": tiff}, data={field: value})
            assert_invalid_field(response, field)

        indexed_id = service.search(query_file.read_bytes())[0]["id"]
        for image_id in (49, indexed_id):
            assert service.delete(f"/images/{image_id}").status_code == 204
            assert_problem(service.delete(f"/images/{image_id}"), 404)
        assert query_file.exists()
        assert len(service.search(tiff, k=100)) == 47
        assert service.post("/images", content=tiff).json()["id"] == 50


def test_search_is_recorded_in_metrics_and_access_log(service, query):
    service.search(query, k=3)
    families = {
        family.name: family
        for family in text_string_to_metric_families(service.get("/metrics").text)
    }
    stage_seconds = {
        sample.labels["stage"]: sample.value
        for sample in families["serupa_stage_seconds"].samples
        if sample.name.endswith("_sum")
    }
    assert stage_seconds.keys() == {"decode", "embed", "search"}
    assert min(stage_seconds.values()) > 0
    assert {"route": "search", "status": "200"} in [
        sample.labels for sample in families["serupa_requests"].samples
    ]
    assert "POST /search 200" in service.log_path.read_text()


@pytest.mark.slow
def test_responses_conform_to_the_openapi_document(collection_copy, tmp_path):
    with start_server(collection_copy, api_key="k") as service:
        executable = Path(sys.executable).with_name("schemathesis")
        result = subprocess.run(
            [
                *(executable, "run", f"{service.url}/openapi.json"),
                *("--header", "Authorization: Bearer k", "--seed", "1", "--max-examples", "15"),
                # The schema can't express valid image bytes or the vector dimension.
                *("--checks", "all", "--exclude-checks", "positive_data_acceptance"),
                *("--phases", "coverage,fuzzing"),
            ],
            capture_output=True,
            text=True,
            cwd=tmp_path,
        )
    assert result.returncode == 0, result.stdout


def test_query_parameter_in_the_body_is_rejected(service, query):
    in_form = service.post("/search", files={"file": query}, data={"k": "3"})
    in_json = service.post("/search/vector", json={"vector": [0] * 118, "k": 3})
    assert_invalid_field(in_form, "k")
    assert_invalid_field(in_json, "k")


def test_base64_image_is_rejected_with_a_hint(service, query):
    text = base64.b64encode(query)
    for request in (
        {"content": text},
        {"json": {"image": f"data:image/jpeg;base64,{text.decode()}"}},
        {"files": {"file": ("a.jpg", text)}},
        {"files": {"file": (None, text)}},
        {"files": {"file": (None, text * 50)}},
    ):
        assert "send the bytes" in service.post("/search", **request).json()["detail"]
