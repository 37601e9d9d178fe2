"""How often a real photograph's own instance comes first: groceries, paintings and places.

SCRATCH is the same cache as for benchmarks.accuracy.
"""

import csv
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer
from PIL import Image

from benchmarks import peers
from benchmarks.labelled import embed_files
from benchmarks.measuring import list_jpeg_files, print_result, run_benchmark
from serupa.indexer.evaluation.retrieval import GalleryRanker, RankingConfig

PERTURBATION_COUNT = 5


class InstanceDataset(NamedTuple):
    catalogue_directory: Path
    query_directory: Path
    answers: dict[Path, set[Path]]
    """The catalogue files that each query shows. It is empty for an absent object."""


def load_instance_dataset(data_directory: Path, name: str) -> InstanceDataset:
    root = data_directory / name
    catalogue, queries = (
        root / "catalogue",
        root / ("snapshots" if name == "groceries" else "queries"),
    )
    if name == "paintings":
        with (root / "ground_truth.csv").open() as file:
            names = {row["query"]: row["catalogue_images"] for row in csv.DictReader(file)}
        files = list_jpeg_files(catalogue)
        answers = {
            queries / query: {file for file in files if file.name in answer}
            for query, answer in names.items()
        }
    else:
        answers = {
            file: set(catalogue.glob(f"{file.parent.name}/*" if name == "groceries" else file.name))
            for file in list_jpeg_files(queries)
        }
    return InstanceDataset(catalogue, queries, answers)


def write_perturbed_copies(files: list[Path], output_directory: Path, seed: int) -> list[Path]:
    """Flip the last bit of a thousandth of the values, which changes the rounding in int8."""
    rng, copies = np.random.default_rng(seed), []
    for file in files:
        pixels = np.array(Image.open(file).convert("RGB"))
        copies.append(output_directory / file.parent.name / f"{file.stem}.png")
        copies[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels ^ (rng.random(pixels.shape) < 0.001)).save(copies[-1])
    return copies


def score_dataset(dataset: InstanceDataset, catalogues, encoder: str, scratch: Path) -> str:
    """Return the accuracy of each ranking, averaged over the versions in `catalogues`."""
    files, queries = list_jpeg_files(dataset.catalogue_directory), sorted(dataset.answers)
    query_vectors, query_descriptors = embed_files(encoder, queries, scratch)
    is_answer = np.array([[file in dataset.answers[query] for file in files] for query in queries])
    is_present = is_answer.any(axis=1)
    is_odd = np.unique(is_answer[is_present].argmax(axis=1), return_inverse=True)[1] % 2 == 1
    summaries = []
    for ranking in ("plain",) if encoder in peers.NAMES else ("context", "plain"):
        runs = []
        for catalogue in catalogues:
            vectors, descriptors = embed_files(encoder, catalogue, scratch)
            ranker = GalleryRanker(
                np.vstack([vectors, query_vectors]),
                descriptors + query_descriptors,
                len(files),
                RankingConfig("cosine", ranking),
            )
            first_rows = [
                rows[0] for rows in ranker.rank_rows(len(files) + np.arange(len(queries)))
            ]
            runs.append(is_answer[np.arange(len(queries)), first_rows][is_present])
        scores = np.mean(runs, axis=0)
        summaries.append(
            f"{ranking} {scores.mean():.3f} "
            f"(even {scores[~is_odd].mean():.3f}, odd {scores[is_odd].mean():.3f})"
        )
    return "; ".join(summaries)


def main(data: Path, scratch: Path, encoder: Annotated[list[str] | None, typer.Option()] = None):
    scratch.mkdir(exist_ok=True)
    for encoder_name in encoder or ("semantic", "general", *peers.NAMES):
        for name in ("groceries", "paintings", "places"):
            dataset = load_instance_dataset(data, name)
            catalogues = [files := list_jpeg_files(dataset.catalogue_directory)]
            # With only 81 images to find, the luck of rounding shows.
            if name == "groceries" and encoder_name not in peers.NAMES:
                catalogues = [
                    write_perturbed_copies(files, scratch / f"perturbed {seed}", seed)
                    for seed in range(PERTURBATION_COUNT)
                ]
            summary = score_dataset(dataset, catalogues, encoder_name, scratch)
            print_result(f"{name:10}{encoder_name:9}{summary}")


if __name__ == "__main__":
    run_benchmark(main)
