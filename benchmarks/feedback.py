"""The gain from confirmed results, and the calibration of `confidence`.

Feedback comes from groceries/feedback, and the queries are groceries/snapshots. SCRATCH is the same
cache as for benchmarks.accuracy.
"""

import hashlib
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np

import serupa
from benchmarks.instances import load_instance_dataset
from benchmarks.labelled import embed_files
from benchmarks.measuring import list_jpeg_files, print_result, run_benchmark
from serupa.concurrency import map_in_threads
from serupa.indexer.embedding.embedder import Embedder, ViewEmbeddings
from serupa.indexer.evaluation.confidence import score_confidences

DRAW_COUNT = 5


@contextmanager
def use_cached_embeddings(file_lists: list[list[Path]], scratch: Path):
    """Embed each query file once, instead of in every experiment."""
    embeddings = {}
    for files in file_lists:
        for file, vector, descriptors in zip(
            files, *embed_files("semantic", files, scratch), strict=True
        ):
            digest = hashlib.sha256(file.read_bytes()).digest()
            embeddings[digest] = ViewEmbeddings(vector[None], descriptors)

    def embed_query(self, image, *_):
        return embeddings[hashlib.sha256(image).digest()]

    with mock.patch.object(Embedder, "embed_query", embed_query):
        yield


def tune_on(collection: serupa.Collection, answers: dict[Path, dict]) -> serupa.TuningReport:
    collection.clear_feedback()
    for file, answer in answers.items():
        collection.add_feedback(file, **answer)
    return collection.tune_ranking()


def search_first(collection: serupa.Collection, queries: list[Path]) -> list[serupa.Hit]:
    return list(map_in_threads(lambda query: collection.search(query, k=1)[0], queries))


def format_confidence_scores(hits: list[serupa.Hit], is_right: np.ndarray) -> str:
    scores = score_confidences(np.array([hit.confidence for hit in hits]), is_right)
    return (
        f"calibration error {scores.calibration_error:.3f}; at 0.9 or more "
        f"{scores.confident_fraction:.3f}, of which right {scores.confident_accuracy or 0:.3f}"
    )


def benchmark_groceries(root: Path, collection: serupa.Collection):
    files, queries = (list_jpeg_files(root / name) for name in ("feedback", "snapshots"))
    labels = sorted({file.parent.name for file in files})
    rng = np.random.default_rng(0)

    def run_experiment(name: str, feedback_files, wrong_fraction=0.0, test_files=queries):
        answers = {
            file: {
                "label": rng.choice(labels) if rng.random() < wrong_fraction else file.parent.name
            }
            for file in feedback_files
        }
        report = tune_on(collection, answers)
        # An inactive adapter leaves the order as it is.
        if not (report.active or report.calibrated or name == "untuned"):
            return print_result(f"{name}: as untuned")
        hits = search_first(collection, test_files)
        is_right = np.array(
            [hit.label == file.parent.name for hit, file in zip(hits, test_files, strict=True)]
        )
        is_odd = np.isin([file.parent.name for file in test_files], labels[1::2])
        return print_result(
            f"{name}: {is_right.mean():.3f} (even products {is_right[~is_odd].mean():.3f}, odd "
            f"{is_right[is_odd].mean():.3f}); {report.accuracy}"
            + (f"; {format_confidence_scores(hits, is_right)}" if report.calibrated else "")
        )

    run_experiment("untuned", [])
    run_experiment(f"all {len(files)}", files)
    absent_hits = [
        collection.search(file, where=f"label!={file.parent.name}")[0] for file in queries
    ]
    absent_fraction = np.mean([hit.confidence >= 0.9 for hit in absent_hits])
    print_result(f"  with the right product filtered out, at 0.9 or more: {absent_fraction:.3f}")
    wrong_hits = [
        collection.search(file, label=labels[labels.index(file.parent.name) - 1])[0]
        for file in queries
    ]
    wrong_fraction = np.mean([hit.confidence >= 0.9 for hit in wrong_hits])
    print_result(
        f"  filtered to the previous product by name, at 0.9 or more: {wrong_fraction:.3f}"
    )
    for parity, name in enumerate(("even", "odd")):
        subset = [file for file in files if file.parent.name in labels[parity::2]]
        run_experiment(f"{name} products only", subset)
    run_experiment("10% wrong", files, 0.1)
    for count in (1, 5, 20, 81, 162):
        for _ in range(DRAW_COUNT):
            run_experiment(f"{count}", rng.choice(files, count, replace=False))
    indexed_files = rng.choice(queries, 20, replace=False)
    for file in indexed_files:
        collection.add(file, label=file.parent.name)
    others = [file for file in queries if file not in indexed_files]
    run_experiment("untuned", [], test_files=others)
    run_experiment("with 20 snapshots indexed", files, test_files=others)


def benchmark_paintings(dataset, collection: serupa.Collection):
    """Tune on two thirds of the queries at a time, including those of absent paintings."""
    ids = {dataset.catalogue_directory / image.path: image.id for image in collection.images()}
    queries = sorted(dataset.answers)
    answers = {query: {ids[file] for file in dataset.answers[query]} for query in queries}

    def score_hits(hits):
        return np.array(
            [hit.id in answers[query] for hit, query in zip(hits, queries, strict=True)]
        )

    before, hits_by_query = score_hits(search_first(collection, queries)), {}
    for fold in range(3):
        test_queries = queries[fold::3]
        feedback = {
            query: {"image_id": min(answers[query], default=None)}
            for query in queries
            if query not in test_queries
        }
        print_result(f"  {tune_on(collection, feedback)}")
        hits_by_query.update(zip(test_queries, search_first(collection, test_queries), strict=True))
    hits = [hits_by_query[query] for query in queries]
    print_result(
        f"paintings: {before.sum()} right before, {score_hits(hits).sum()} after, of "
        f"{sum(map(bool, answers.values()))}; {format_confidence_scores(hits, score_hits(hits))}"
    )


@contextmanager
def open_fresh_copy(image_directory: Path, name: str, scratch: Path):
    """Yield a collection of `image_directory` that the caller may change."""
    shutil.rmtree(scratch / "feedback", ignore_errors=True)
    with (
        serupa.Collection(scratch / f"{name} semantic") as original,
        serupa.Collection(scratch / "feedback") as copy,
    ):
        original.index(image_directory)
        original.copy_to(copy)
        yield copy


def main(data: Path, scratch: Path, only: Literal["groceries", "paintings"] | None = None):
    if only in (None, "groceries"):
        root = data / "groceries"
        file_lists = [list_jpeg_files(root / name) for name in ("feedback", "snapshots")]
        with (
            use_cached_embeddings(file_lists, scratch),
            open_fresh_copy(root / "catalogue", "groceries", scratch) as collection,
        ):
            benchmark_groceries(root, collection)
    if only in (None, "paintings"):
        dataset = load_instance_dataset(data, "paintings")
        with (
            use_cached_embeddings([sorted(dataset.answers)], scratch),
            open_fresh_copy(dataset.catalogue_directory, "paintings", scratch) as collection,
        ):
            benchmark_paintings(dataset, collection)


if __name__ == "__main__":
    run_benchmark(main)
