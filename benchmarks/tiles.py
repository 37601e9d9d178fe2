"""Cuts each photograph into 4 x 4 tiles, to make a labeled dataset with a class per photograph."""

from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from PIL import ImageOps

from benchmarks.measuring import print_result, run_benchmark
from serupa.indexer.evaluation.dataset import read_dataset
from serupa.models.imaging import Decoder
from serupa.progress import ignore_progress

TILES_PER_EDGE = 4
TILE_SIZE = 128


def main(photographs: Path, output_directory: Annotated[Path, typer.Argument(metavar="OUT")]):
    dataset = read_dataset(photographs, None, Decoder(), ignore_progress)
    size = TILES_PER_EDGE * TILE_SIZE
    squares = dataset.map_images(
        dataset.examples, size, lambda image: ImageOps.fit(image.pixels, (size, size))
    )
    for class_index, square in enumerate(squares):
        class_directory = output_directory / f"cloth{class_index:03}"
        class_directory.mkdir(parents=True)
        for tile_index, (y, x) in enumerate(product(range(0, size, TILE_SIZE), repeat=2)):
            tile = square.crop((x, y, x + TILE_SIZE, y + TILE_SIZE))
            tile.save(class_directory / f"{tile_index:02}.jpg", quality=95)
    print_result(f"Wrote the tiles of {len(dataset.examples)} photographs to {output_directory}.")


if __name__ == "__main__":
    run_benchmark(main)
