"""Retrieval and classification measures, and `serupa evaluate`."""

import json
import re
import shutil
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn import metrics

from harness.images import write_files
from harness.programs import run_cli
from serupa.indexer.evaluation import evaluate
from serupa.indexer.evaluation.classification import score_classifier
from serupa.indexer.evaluation.dataset import Example, read_dataset, select_holdout_digests
from serupa.indexer.evaluation.retrieval import RankingConfig, score_queries
from serupa.indexer.evaluation.table import iter_score_notes
from serupa.models.imaging import Decoder
from serupa.progress import ignore_progress


@pytest.mark.slow
@given(st.integers(0, 1000))
def test_retrieval_metrics_match_definitions(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat([0, 1, 2], [3, 12, 25]))
    vectors = np.float32(rng.normal(size=(40, 4)) + labels[:, None])
    scores = score_queries(vectors, labels, np.arange(40), RankingConfig("euclidean"), (1, 16))
    for index, distances in enumerate(cdist(vectors, vectors)):
        relevance_with_query = labels[np.argsort(distances)] == labels[index]
        relevance, class_size = relevance_with_query[1:], relevance_with_query.sum()
        assert scores.average_precision[index] == pytest.approx(
            metrics.average_precision_score(relevance, -np.sort(distances)[1:])
        )
        assert scores.precision[1][index] == relevance[0]
        assert scores.precision[16][index] == pytest.approx(
            relevance[: min(16, class_size - 1)].mean()
        )
        assert scores.precision_including_query[16][index] == pytest.approx(
            relevance_with_query[: min(16, class_size)].mean()
        )
        assert scores.recall_including_query[index] == pytest.approx(
            relevance_with_query[:class_size].sum() / class_size
        )
        assert scores.precision_recall_curve[index, -1] == pytest.approx(
            (class_size - 1) / (np.flatnonzero(relevance)[-1] + 1)
        )


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abce")), max_size=40))
def test_classification_metrics_match_sklearn(label_pairs):
    true_labels, predictions = zip(*label_pairs, ("a", "a"), ("b", "a"), strict=True)
    assert astuple(score_classifier(true_labels, predictions)) == pytest.approx(
        (
            metrics.accuracy_score(true_labels, predictions),
            metrics.cohen_kappa_score(true_labels, predictions),
            metrics.precision_score(true_labels, predictions, average="macro", zero_division=0),
            metrics.f1_score(true_labels, predictions, average="macro"),
        )
    )


def test_holdout_is_stratified_and_depends_only_on_digests_and_seed():
    labels = "a" * 16 + "b" * 8 + "c"
    examples = [Example(b"%d" % index, label, b"%d" % index) for index, label in enumerate(labels)]
    holdout_digests = select_holdout_digests(examples, 0.25, seed=0)
    holdout_labels = [example.label for example in examples if example.digest in holdout_digests]
    assert holdout_labels == list("aaaabb")
    renamed = [example._replace(path=b"x" + example.path) for example in reversed(examples)]
    assert select_holdout_digests(renamed + examples[:5], 0.25, seed=0) == holdout_digests
    assert select_holdout_digests(examples, 0.25, seed=1) != holdout_digests


def test_query_sampling_is_reported_in_notes(sample, monkeypatch):
    monkeypatch.setattr(evaluate, "_MAX_QUERY_COUNT", 10)
    dataset = read_dataset(sample, None, Decoder(), ignore_progress)
    evaluations = evaluate.compare_encoders(dataset, ["lbp"], ignore_progress)
    assert "The 10 queries are a random sample of 48." in iter_score_notes(evaluations)


@pytest.mark.slow
def test_command_compares_encoders_and_writes_escaped_report(images, tmp_path):
    (images / "kawung").rename(images / "<img src=x>")
    write_files(images, {"unlabeled.png": 1})
    report_path = tmp_path / "report.html"
    encoder_flags = "--encoder", "lbp", "--encoder", "ltp"
    process = run_cli("evaluate", images, *encoder_flags, "--json", "--report", report_path)
    output = json.loads(process.stdout)
    map_by_encoder = {
        entry["encoder"]: entry["protocols"]["all"]["metrics"]["manhattan"]["map"]
        for entry in output["encoders"]
    }
    assert output["best"] == max(map_by_encoder, key=map_by_encoder.get)
    assert [entry["images"] for entry in output["encoders"]] == [48, 48]
    html = report_path.read_text()
    assert "&lt;img src=x&gt;" in html
    assert set(re.findall(r'(?:src|href)="(\w+)', html)) == {"data"}
    for section_marker in ("<polyline", "<h3>Confusion matrix", "Worst queries"):
        assert html.count(section_marker) == 2


@pytest.mark.slow
def test_unlabeled_directory_is_rejected(sample):
    message = run_cli("evaluate", sample / "kawung", expect_success=False).stderr
    assert re.search("two classes.*--metadata", message)


@pytest.mark.pretrained
def test_scores_of_query_directory_match_search_results(images, tmp_path):
    query_directory, collection_directory = tmp_path / "queries", tmp_path / "collection"
    for path in sorted(images.glob("*/*"))[::3]:
        (query_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(query_directory / path.parent.name / path.name)
    duplicate_path = shutil.copy(next(images.glob("kawung/*")), images / "parang/copy.jpg")
    query_paths = sorted(query_directory.glob("*/*"))
    invalid_queries = {"not sold/1.png": 1, "parang/duplicate.jpg": duplicate_path.read_bytes()}
    write_files(query_directory, invalid_queries)
    arguments = images, "--encoder", "texture"
    report_flags = "--report", tmp_path / "report.html"
    process = run_cli("evaluate", *arguments, "--queries", query_directory, "--json", *report_flags)
    assert re.findall("Skipped query (.*?):", process.stderr) == list(invalid_queries)
    [entry] = json.loads(process.stdout)["encoders"]
    scores = entry["protocols"]["apart"]
    assert (entry["ranking"], entry["images"], scores["queries"]) == ("context", 33, 16)

    def compute_search_map(*flags):
        output = run_cli(
            "search", *query_paths, "-k", 33, "--json", *flags, collection=collection_directory
        ).stdout
        average_precisions = []
        for path, line in zip(query_paths, output.splitlines(), strict=True):
            labels = np.array([result["label"] for result in json.loads(line)["results"]])
            relevance = labels == path.parent.name
            average_precisions.append(metrics.average_precision_score(relevance, -np.arange(33)))
        return np.mean(average_precisions)

    run_cli("index", *arguments, collection=collection_directory)
    context_map, plain_map = compute_search_map(), compute_search_map("--ranking", "plain")
    assert context_map != plain_map
    assert scores["default"]["map"] == pytest.approx(context_map)
    assert scores["metrics"]["cosine"]["map"] == pytest.approx(plain_map)


@pytest.mark.slow
def test_query_directory_without_labels_is_rejected(sample, tmp_path):
    query_directory = write_files(tmp_path, {"1.png": 1})
    message = run_cli("evaluate", sample, "--queries", query_directory, expect_success=False).stderr
    assert re.search("--queries.*subdirectory", message)
