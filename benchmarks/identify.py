"""The accuracy and the false-positive rate of `identify`; then its latency among 10,000 images.

The thresholds were tuned with --part even. SCRATCH caches the collections between runs.
"""

import csv
import shutil
import time
from collections import defaultdict
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

import serupa
from benchmarks.instances import load_instance_dataset
from benchmarks.measuring import measure_median_ms, print_result, run_benchmark
from harness.programs import start_server
from harness.scenes import make_scene
from serupa.models.imaging.photo_simulation import simulate_photo

MIN_STRENGTHS = (11, 15, 18, 25)
"""Queries use the first; the matches are then filtered by each of the others."""
LARGE_COLLECTION_SIZE = 10_000
SUBSETS = {"even": slice(0, None, 2), "odd": slice(1, None, 2), "all": slice(None)}


def identify_leniently(collection: serupa.Collection, query, **options):
    return collection.identify(query, min_strength=MIN_STRENGTHS[0], **options)


def list_paths(matches, min_strength: float) -> list[str]:
    return [match.path for match in matches if match.strength >= min_strength]


def list_cloth_files(data_directory: Path) -> list[Path]:
    return sorted(data_directory.glob("fragments/cloths/*"))


def select_fold(files: list[Path], fold: int) -> list[Path]:
    """Return fold 0 or 1 of `files`. Each fold has half of the even and half of the odd subset."""
    return [file for index, file in enumerate(files) if index // 2 % 2 == fold]


def make_cloth_queries(data_directory: Path, subset: slice) -> dict[str, dict[str, bytes]]:
    """Return the query images by their type, and then by the file name of the cloth they show."""
    rng, backgrounds = np.random.default_rng(17), sorted(data_directory.glob("wang/*/*"))
    images = {file.name: Image.open(file) for file in list_cloth_files(data_directory)[subset]}
    return {
        "plain": {
            name: (data_directory / "fragments/queries" / name).read_bytes() for name in images
        },
        "hard": {name: simulate_photo(image, rng, hard=True) for name, image in images.items()},
        "scene": {
            name: make_scene(image, Image.open(backgrounds[rng.choice(len(backgrounds))]), rng)[0]
            for name, image in images.items()
        },
    }


def copy_files(files: list[Path], output_directory: Path) -> Path:
    output_directory.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, output_directory)
    return output_directory


def benchmark_cloths(data_directory: Path, cache_directory: Path, encoder: str, subset: slice):
    """Index each of two folds, so that each query's cloth is present once and absent once."""
    queries_by_type = make_cloth_queries(data_directory, subset)
    present, absent = defaultdict(dict), defaultdict(dict)
    for fold in range(2):
        indexed_files = select_fold(list_cloth_files(data_directory), fold)
        indexed_names = {file.name for file in indexed_files}
        image_directory = copy_files(indexed_files, cache_directory / f"half {fold}")
        with serupa.Collection(cache_directory / f"cloths {fold} {encoder}") as collection:
            collection.index(image_directory, encoder=encoder)
            for query_type, queries in queries_by_type.items():
                for name, query_image in queries.items():
                    results = present if name in indexed_names else absent
                    results[query_type][name] = identify_leniently(collection, query_image)
    for min_strength, query_type in product(MIN_STRENGTHS, queries_by_type):
        is_correct = [
            list_paths(matches, min_strength)[:1] == [name]
            for name, matches in present[query_type].items()
        ]
        errors = {
            name: paths
            for name, matches in absent[query_type].items()
            if (paths := list_paths(matches, min_strength))
        }
        print_result(
            f"{query_type} at {min_strength}: accuracy {np.mean(is_correct):.3f}; "
            f"false positives {len(errors)} of {len(absent[query_type])} {errors}"
        )


def benchmark_groceries(data_directory: Path, cache_directory: Path, encoder: str, subset: slice):
    """Query with photographs of packaged products, with and without the product filtered out."""
    root = data_directory / "groceries"
    with (root / "products.csv").open() as csv_file:
        products = [row["path"] for row in csv.DictReader(csv_file) if row["kind"] == "Packages"]
    files = [file for path in products[subset] for file in sorted(root.glob(f"snapshots/{path}/*"))]
    with serupa.Collection(cache_directory / f"groceries {encoder}") as collection:
        collection.index(root / "catalogue", encoder=encoder)
        top_matches = [
            (file.parent.name, match)
            for file in files
            for match in identify_leniently(collection, file)[:1]
        ]
        false_matches = [
            match
            for file in files
            for match in identify_leniently(collection, file, where=f"label!={file.parent.name}")[
                :1
            ]
        ]
    for min_strength in MIN_STRENGTHS:
        is_correct = [
            match.label == expected_label
            for expected_label, match in top_matches
            if match.strength >= min_strength
        ]
        false_positive_count = sum(match.strength >= min_strength for match in false_matches)
        print_result(
            f"groceries at {min_strength:g}: correct {is_correct.count(True) / len(files):.3f}, "
            f"wrong product {is_correct.count(False) / len(files):.3f}; "
            f"false positives if absent {false_positive_count / len(files):.3f}"
        )


def benchmark_paintings(data_directory: Path, cache_directory: Path, encoder: str):
    """Query with visitors' photographs, which show one painting, several, or an absent one."""
    dataset = load_instance_dataset(data_directory, "paintings")
    with (data_directory / "paintings/ground_truth.csv").open() as csv_file:
        counts = {row["query"]: int(row["painting_count"]) for row in csv.DictReader(csv_file)}
    with serupa.Collection(cache_directory / f"paintings {encoder}") as collection:
        collection.index(dataset.catalogue_directory, encoder=encoder)
        results = {query: identify_leniently(collection, query) for query in dataset.answers}
    for min_strength in MIN_STRENGTHS:
        is_found, false_matches = defaultdict(list), []
        for query, answers in dataset.answers.items():
            paths = list_paths(results[query], min_strength)
            files = {dataset.catalogue_directory / path for path in paths}
            is_found[counts[query.name] > 1] += [answer in files for answer in answers]
            false_matches += [(query.name, file.name) for file in files - answers]
        print_result(
            f"paintings at {min_strength}: found alone {np.mean(is_found[False]):.3f} of "
            f"{len(is_found[False])}, among several {np.mean(is_found[True]):.3f} of "
            f"{len(is_found[True])}; false {false_matches}"
        )


def write_distractors(data_directory: Path, output_directory: Path, count: int):
    """Write `count` unrelated images. Once the sources run out, they are reused mirrored."""
    files = sorted([*data_directory.glob("ucmerced/*/*"), *data_directory.glob("caltech101/*/*")])
    files += sorted(data_directory.glob("motifs/*/*"))[::2]
    for index in range(count):
        image = Image.open(files[index % len(files)]).convert("RGB")
        if index >= len(files):
            image = ImageOps.mirror(image)
        image.save(output_directory / f"x{index}.jpg")


def benchmark_large_collection(
    data_directory: Path, cache_directory: Path, encoder: str, subset: slice
):
    """Query one fold of the cloths among distractors, over HTTP."""
    size_text = f"{LARGE_COLLECTION_SIZE:,}"
    image_directory = cache_directory / size_text
    collection_directory = cache_directory / f"{size_text} {encoder}"
    indexed_files = select_fold(list_cloth_files(data_directory), 0)
    indexed_names = {file.name for file in indexed_files}
    if not image_directory.exists():
        copy_files(indexed_files, image_directory)
        write_distractors(
            data_directory, image_directory, LARGE_COLLECTION_SIZE - len(indexed_files)
        )
    with serupa.Collection(collection_directory) as collection:
        collection.index(image_directory, encoder=encoder)
    with start_server(collection_directory) as client:
        present_ms, absent_ms = [], []
        for query_type, queries in make_cloth_queries(data_directory, subset).items():
            is_correct, false_positive_count = [], 0
            for name, query_image in queries.items():
                start_time = time.perf_counter()
                response = client.post("/identify", files={"file": BytesIO(query_image)}).json()
                duration_ms = 1000 * (time.perf_counter() - start_time)
                matched_paths = [match["path"] for match in response["matches"]]
                if name in indexed_names:
                    present_ms.append(duration_ms)
                    is_correct.append(matched_paths[:1] == [name])
                else:
                    absent_ms.append(duration_ms)
                    false_positive_count += bool(matched_paths)
            print_result(
                f"among {size_text}, {query_type}: accuracy {np.mean(is_correct):.3f}; "
                f"false positives {false_positive_count}"
            )
        # These queries have few candidates in common, so most miss the cache of local features.
        photographs = [file.read_bytes() for file in sorted(data_directory.glob("wang/*/*"))[::10]]
        false_matches = []
        cold_cache_ms = measure_median_ms(
            lambda image: false_matches.extend(
                client.post("/identify", content=image).json()["matches"][:1]
            ),
            photographs,
        )
    print_result(
        f"{len(photographs)} absent photographs: {len(false_matches)} false positives; "
        f"{cold_cache_ms:.0f} ms"
    )
    all_ms = present_ms + absent_ms
    print_result(
        f"median {np.median(all_ms):.0f} ms: {np.median(present_ms):.0f} if present, "
        f"{np.median(absent_ms):.0f} if absent; maximum {max(all_ms):.0f}"
    )


def main(
    data: Path,
    scratch: Path,
    encoder: str = "semantic",
    part: Literal["even", "odd", "all"] = "odd",
    only: Literal["cloths", "groceries", "paintings", "time"] | None = None,
):
    if only in (None, "cloths"):
        benchmark_cloths(data, scratch, encoder, SUBSETS[part])
    if only in (None, "groceries"):
        benchmark_groceries(data, scratch, encoder, SUBSETS[part])
    if only in (None, "paintings"):
        benchmark_paintings(data, scratch, encoder)
    if only in (None, "time"):
        benchmark_large_collection(data, scratch, encoder, SUBSETS[part])


if __name__ == "__main__":
    run_benchmark(main)
