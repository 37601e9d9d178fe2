"""Whether a clean image finds its own scan, which has a dark ground and a color bar.

The collection has 20 scans, and 80 other cloths without a border.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import list_jpeg_files, print_result, run_benchmark
from harness.scenes import make_scan
from serupa.concurrency import map_in_threads
from serupa.models.encoders.encoder import compute_decode_min_edge, create_encoder
from serupa.models.encoders.registry import load_model
from serupa.models.imaging import Decoder
from serupa.models.pretrained import PRETRAINED_ENCODERS

SCAN_COUNT, CLEAN_COUNT, NEIGHBOR_COUNT = 20, 80, 5


def compute_vectors(model, images: list[bytes]) -> np.ndarray:
    encoder, min_edge = create_encoder(model), compute_decode_min_edge(model.config.input_size)
    decoded_images = (Decoder().decode(image, min_edge).pixels for image in images)
    vectors = np.array([result.vector for result in map_in_threads(encoder.infer, decoded_images)])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main(data: Path):
    files, rng = list_jpeg_files(data / "fragments/cloths")[1::2], np.random.default_rng(1)
    scans = [make_scan(Image.open(file), rng) for file in files[:SCAN_COUNT]]
    clean_images = [file.read_bytes() for file in files[: SCAN_COUNT + CLEAN_COUNT]]
    for name in PRETRAINED_ENCODERS:
        model = load_model(name)
        queries, others = np.split(compute_vectors(model, clean_images), [SCAN_COUNT])
        for trims_border in (False, True):
            config = model.config.model_copy(update={"trims_border": trims_border})
            scan_vectors = compute_vectors(replace(model, config=config), scans)
            gallery = np.vstack([scan_vectors, others])
            found_count = ((queries @ gallery.T).argmax(axis=1) == np.arange(SCAN_COUNT)).sum()
            neighbors = np.argsort(-scan_vectors @ gallery.T)[:, 1 : NEIGHBOR_COUNT + 1]
            print_result(
                f"{name:9} trimmed={trims_border!s:6} found {found_count} of {SCAN_COUNT}; "
                f"scans among a scan's neighbors {(neighbors < SCAN_COUNT).mean():.2f}"
            )


if __name__ == "__main__":
    run_benchmark(main)
