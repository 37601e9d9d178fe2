"""Each type of encoder, from training to a search over HTTP."""

import json
import shutil

import pytest

from harness.images import make_png, write_files
from harness.programs import run_cli, start_server


def check_service(collection_directory, query_file):
    # Python lists every import on standard error.
    with start_server(collection_directory, env={"PYTHONPROFILEIMPORTTIME": "1"}) as service:
        results = service.search(query_file.read_bytes())
        classes = service.post("/classify?k=9", content=query_file.read_bytes()).json()
        imported = {
            line.rpartition("|")[2].strip() for line in service.log_path.read_text().splitlines()
        }
    assert (results[0]["path"], results[0]["distance"], len(results)) == (
        "parang/generated-soga-1.jpg",
        0,
        16,
    )
    assert "onnxruntime" in imported
    assert "torch" not in imported
    assert sum(item["score"] for item in classes["labels"]) == pytest.approx(1)
    return results, classes


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["semantic", "general", "texture"])
def test_a_pretrained_encoder_indexes_and_serves_without_torch(name, sample, query_file, tmp_path):
    collection_directory = tmp_path / "c"
    run_cli(
        "index",
        sample,
        *(["--encoder", name] if name != "semantic" else []),
        collection=collection_directory,
    )
    # The collection has its own copy, and needs neither the cache nor a download.
    assert (
        run_cli(
            "index",
            sample,
            "--encoder",
            name,
            collection=collection_directory,
            cache=tmp_path / "none",
        ).stderr
        == ""
    )
    results, classes = check_service(collection_directory, query_file)
    assert results[1]["label"] == classes["labels"][0]["label"] == "parang"


@pytest.mark.parametrize(
    "architecture",
    [
        "cnn",
        pytest.param("cae", marks=pytest.mark.slow),
        pytest.param("cnn-slt", marks=pytest.mark.slow),
        pytest.param("dpml", marks=pytest.mark.pretrained),
    ],
)
def test_a_trained_encoder_indexes_and_serves_without_torch(
    architecture, sample, query_file, tmp_path
):
    model, collection_directory = tmp_path / "model.onnx", tmp_path / "c"
    extra_options = ["--recipe", "paper", "--holdout", "0.75"] if architecture == "dpml" else []
    trained = run_cli(
        "train", sample, "--encoder", architecture, "--out", model, "--epochs", 3, *extra_options
    )
    assert "held-out (" in trained.stdout
    assert "leaked" not in trained.stderr
    run_cli("index", sample, "--encoder", model, collection=collection_directory)
    _, classes = check_service(collection_directory, query_file)
    assert classes["source"] == ("neighbours" if architecture == "cae" else "model")


@pytest.mark.slow
def test_a_model_recognises_its_training_images_and_retraining_needs_reembed(sample, tmp_path):
    model, collection_directory = tmp_path / "model.onnx", tmp_path / "c"
    run_cli("train", sample, "--encoder", "cnn", "--out", model, "--epochs", 3)
    renamed = shutil.copytree(sample, tmp_path / "renamed")
    for number, file in enumerate(list(renamed.glob("*/*"))):
        file.rename(file.with_name(f"{number}.jpg"))
    [scores] = json.loads(run_cli("evaluate", renamed, "--encoder", model, "--json").stdout)[
        "encoders"
    ]
    assert [(name, protocol["queries"]) for name, protocol in scores["protocols"].items()] == [
        ("held-out", 12),
        ("paper", 48),
    ]
    assert scores["classifier"].keys() == {"accuracy", "kappa", "precision", "f1"}

    for summary in ("48 added", "0 added"):
        result = run_cli("index", sample, "--encoder", model, collection=collection_directory)
        assert result.stdout.startswith(summary)
    run_cli("train", sample, "--encoder", "cnn", "--out", model, "--epochs", 1)
    assert (
        "--reembed"
        in run_cli(
            "index",
            sample,
            "--encoder",
            model,
            expect_success=False,
            collection=collection_directory,
        ).stderr
    )


@pytest.mark.slow
def test_a_warning_from_the_training_subprocess_names_the_setting(images, tmp_path):
    write_files(images, {"kawung/large.png": make_png(1, (1100, 1000))})
    arguments = "train", images, "--encoder", "cnn", "--epochs", 1, "--out", tmp_path / "m.onnx"
    assert "SERUPA_MAX_MEGAPIXELS" in run_cli(*arguments, max_megapixels=1).stderr
