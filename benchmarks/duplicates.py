"""Precision and recall of `duplicates`, after adding 200 altered copies to a copy of SOURCE."""

import random
import shutil
import tempfile
from itertools import combinations
from pathlib import Path

from PIL import Image

import serupa
from benchmarks.measuring import list_jpeg_files, print_result, run_benchmark

COPY_COUNT = 200
RESAMPLING_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def transform_randomly(image: Image.Image, rng: random.Random) -> Image.Image:
    """Resize `image` to 40 to 150%, and apply one of the eight rotations and reflections."""
    scale, resampling = rng.uniform(0.4, 1.5), rng.choice(RESAMPLING_FILTERS)
    image = image.resize((round(image.width * scale), round(image.height * scale)), resampling)
    transpose = rng.choice([None, *Image.Transpose])
    return image if transpose is None else image.transpose(transpose)


def write_dataset(source_directory: Path, output_directory: Path) -> set[frozenset[str]]:
    """Write the originals and the altered copies, and return the file names of each pair."""
    rng, files = random.Random(0), list_jpeg_files(source_directory)
    names_by_file = {file: f"{file.parent.name}-{file.name}" for file in files}
    output_directory.mkdir()
    for file, name in names_by_file.items():
        shutil.copyfile(file, output_directory / name)
    pairs = set()
    for file in rng.sample(files, COPY_COUNT):
        copy_name = f"copy of {names_by_file[file]}"
        altered_image = transform_randomly(Image.open(file), rng)
        altered_image.save(output_directory / copy_name, quality=rng.randint(30, 95))
        pairs.add(frozenset((names_by_file[file], copy_name)))
    return pairs


def main(source: Path):
    with tempfile.TemporaryDirectory() as work_directory:
        image_directory = Path(work_directory, "images")
        expected_pairs = write_dataset(source, image_directory)
        with serupa.Collection(Path(work_directory, "collection")) as collection:
            collection.index(image_directory, encoder="lbp")
            groups = collection.duplicates()
    reported_pairs = {
        frozenset((first.path, second.path))
        for group in groups
        for first, second in combinations(group, 2)
    }
    true_positive_count = len(reported_pairs & expected_pairs)
    precision = true_positive_count / len(reported_pairs)
    recall = true_positive_count / len(expected_pairs)
    print_result(f"precision {precision:.3f}, recall {recall:.3f}")
    print_result(f"False positives: {sorted(map(sorted, reported_pairs - expected_pairs))}")


if __name__ == "__main__":
    run_benchmark(main)
