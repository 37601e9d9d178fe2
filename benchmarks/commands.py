"""Commands, Python calls and routes on 5,000 and on 50,000 random crops of real images."""

import random
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from PIL import Image

import serupa
from benchmarks.measuring import (
    list_jpeg_files,
    measure_median_ms,
    measure_serupa,
    print_result,
    run_benchmark,
)
from harness.programs import start_server

COMMAND_TEMPLATES = """
    index {images} --encoder lbp
    index {images}
    index {images} --metadata {scratch}/m.csv --key-column sku
    status
    search {query}
    search --like 1 --where price<20 --group-by maker --csv
    identify {query}
    fields maker
    edit 1 --set note=checked
    revert 1
    delete 2
    undelete 2
    add {query} --key mine
    delete --key mine
    export {scratch}/out.csv
    export {scratch}/out.parquet --vectors --neighbours 16
    doubts
    duplicates --json
    encoders add ltp
    encoders remove ltp
    copy {collection} {scratch}/copy --replace
    sources remove images --collection {scratch}/copy
    evaluate {images} --encoder lbp
    train {scratch}/tenth --encoder cnn --epochs 1 --out {scratch}/m.onnx
"""
FAST_ROUTES = ("/images?name=77", "/images/by-key/K7", "/fields/maker", "/skipped", "/export")
SLOW_ROUTES = ("/doubts", "/duplicates")
REPETITIONS = 5


def write_crops(source_files: list[Path], output_directory: Path, indices: range):
    """Write a random 128-pixel crop for each of `indices`, labeled like its source file."""
    for index in indices:
        rng, file = random.Random(index), source_files[index * 7 % len(source_files)]
        image = Image.open(file)
        size = int(min(image.size) * rng.uniform(0.3, 0.7))
        x, y = rng.randint(0, image.width - size), rng.randint(0, image.height - size)
        crop = image.resize((128, 128), Image.Resampling.BILINEAR, (x, y, x + size, y + size))
        label_directory = output_directory / file.parent.name
        label_directory.mkdir(parents=True, exist_ok=True)
        crop.save(label_directory / f"{index}.jpg")


def write_metadata_file(path: Path, row_count: int):
    rows = (f"{n}.jpg,K{n},maker {n % 300},{n % 9973 / 10}" for n in range(row_count))
    path.write_text("\n".join(["path,sku,maker,price", *rows]))


def benchmark_commands(collection_directory: Path, work_directory: Path, query_file: Path):
    paths = {
        "collection": collection_directory,
        "scratch": work_directory,
        "images": work_directory / "images",
        "query": query_file,
    }
    for template in COMMAND_TEMPLATES.strip().splitlines():
        arguments = (argument.format(**paths) for argument in template.split())
        seconds, peak_mb = measure_serupa(*arguments, collection=collection_directory)
        print_result(f"  {template.strip()}: {seconds:.1f} s, {peak_mb:.0f} MB")


def benchmark_python_calls(collection_directory: Path, query_file: Path):
    with serupa.Collection(collection_directory) as collection:
        calls = {
            "search": lambda: collection.search(query_file),
            "search by a range": lambda: collection.search(like=1, where="price<20"),
            "identify": lambda: collection.identify(query_file),
            "classify": lambda: collection.classify(query_file),
            "add and remove": lambda: collection.remove(collection.add(query_file).id),
            "edit": lambda: collection.edit(1, metadata={"note": random.random()}),
            "get": lambda: collection.get(key="K7"),
            "values": lambda: collection.values("maker"),
            "images": lambda: list(collection.images()),
            "vectors": collection.vectors,
        }
        for name, function in calls.items():
            median_ms = measure_median_ms(lambda call: call(), [function] * REPETITIONS)
            print_result(f"  Python's {name}: {median_ms:.1f} ms")


def benchmark_routes(collection_directory: Path):
    with start_server(collection_directory) as client:
        for route in (*FAST_ROUTES, *SLOW_ROUTES):
            urls = [route] * (1 if route in SLOW_ROUTES else REPETITIONS)
            median_ms = measure_median_ms(
                lambda url: client.get(url, timeout=600).raise_for_status(), urls
            )
            print_result(f"  GET {route}: {median_ms:.1f} ms")


def main(data: Path, sizes: Annotated[list[int] | None, typer.Option("--size")] = None):
    source_files = [
        file for name in ("wang", "ucmerced", "caltech101") for file in list_jpeg_files(data / name)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory, previous_size = Path(temporary_directory), 0
        for size in sorted(sizes or (5_000, 50_000)):
            write_crops(source_files, work_directory / "images", range(previous_size, size))
            write_crops(
                source_files, work_directory / "tenth", range(previous_size // 10, size // 10)
            )
            write_metadata_file(work_directory / "m.csv", size)
            previous_size = size
            collection_directory = work_directory / f"collection{size}"
            print_result(f"{size:,} files")
            benchmark_commands(collection_directory, work_directory, source_files[0])
            benchmark_python_calls(collection_directory, source_files[0])
            benchmark_routes(collection_directory)


if __name__ == "__main__":
    run_benchmark(main)
