"""Feedback and tuning through the command line and HTTP."""

import json

import pytest

from harness.programs import run_cli, start_server
from serupa import Collection
from tests.support.feedback import index_catalogue, make_photograph, write_photographs

QUERY = make_photograph(7, 50)


@pytest.fixture
def collection_directory(tmp_path):
    with Collection(tmp_path / "collection") as collection:
        return index_catalogue(collection, tmp_path).directory


def test_commands_tune_a_running_service(collection_directory, tmp_path):
    def run_command(*arguments):
        return run_cli(*arguments, collection=collection_directory).stdout

    query_path = tmp_path / "query.png"
    query_path.write_bytes(QUERY)
    assert "not in the collection" in run_command("feedback", "add", query_path)
    assert "needs 50 more" in run_command("tune")
    run_command("feedback", "add", write_photographs(tmp_path / "feedback", range(4)))
    with start_server(collection_directory) as client:
        untuned_results = client.search(QUERY)
        assert "The adapter is active" in run_command("tune")
        [first, *_] = client.search(QUERY)
        assert f"confidence {first['confidence']:.2f}" in run_command("search", query_path)
        listed = json.loads(run_command("feedback", "list", "--json"))["feedback"]
        assert len(listed) == 161
        assert "erased: 1." in run_command("feedback", "clear", listed[0]["id"])
        assert "erased: 160." in run_command("feedback", "clear")
        run_command("tune", "--reset")
        assert client.search(QUERY) == untuned_results


def test_routes_need_the_api_key(collection_directory):
    settings = {"api_key": "w" * 32, "read_key": "r" * 32, "public": True}
    with start_server(collection_directory, **settings) as client:
        client.headers["Authorization"] = f"Bearer {settings['api_key']}"
        ids_by_label = {
            item["label"]: item["id"] for item in client.get("/images").json()["images"]
        }
        for seed in range(2):
            for label, image_id in ids_by_label.items():
                photograph = make_photograph(int(label), seed)
                response = client.post(f"/feedback?image_id={image_id}", content=photograph)
                assert (response.status_code, response.json()["label"]) == (201, label)
        assert client.post("/feedback?image_id=999", content=QUERY).status_code == 404
        assert client.post("/feedback?imageid=1", content=QUERY).status_code == 422
        assert client.delete("/feedback?label=3").status_code == 422
        assert client.post("/search?min_confidence=0.5", content=QUERY).status_code == 422
        assert client.post("/tune").json()["calibrated"]
        page = client.get("/feedback?limit=50").json()
        assert len(page["feedback"] + client.get(page["next_url"]).json()["feedback"]) == 80
        assert client.get("/feedback/1/photograph").headers["content-type"] == "image/jpeg"
        assert client.delete("/feedback/2").status_code == 204

        client.headers["Authorization"] = f"Bearer {settings['read_key']}"
        assert client.get("/feedback/1/photograph").status_code == 403
        del client.headers["Authorization"]
        for path in ("/feedback", "/feedback/1/photograph"):
            assert client.get(path).status_code == 401
        results = client.search(QUERY, min_confidence=0.01)
        assert results == [item for item in client.search(QUERY) if item["confidence"] >= 0.01]
        assert results


def test_evaluate_scores_the_confidence_of_separate_queries(collection_directory, tmp_path):
    queries = write_photographs(tmp_path / "queries", range(5))
    arguments = "--queries", queries, "--encoder", tmp_path / "pixels.onnx", "--json"
    output = run_cli(
        "evaluate", tmp_path / "catalogue", *arguments, "--report", tmp_path / "r.html"
    )
    [result] = json.loads(output.stdout)["encoders"]
    scores = result["confidence"]
    assert scores["accuracy"] > result["protocols"]["apart"]["context"]["p@1"] + 0.2
    assert scores["calibration_error"] < 0.15
    assert sum(item["query_count"] for item in scores["bins"]) == 200
    assert (tmp_path / "r.html").read_text().count("<circle") == len(scores["bins"])
