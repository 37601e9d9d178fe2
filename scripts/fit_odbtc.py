"""Fits the codebooks and the weights of `odbtc` on generated cloths, and writes odbtc.json.

Stored vectors depend on that file, so a new fit needs a new descriptor name.
"""

import json
from pathlib import Path

import numpy as np

from serupa.models.descriptors import odbtc
from serupa.models.imaging.synthetic import BATIK_MOTIFS, draw_batik_pattern
from serupa.models.pretrained.calibration import draw_dead_leaves

CLOTH_COUNT, GRID_SIZE, TILE_SIZE = 96, 2, 128


def generate_tiles(rng: np.random.Generator) -> list[np.ndarray]:
    """Cut each cloth into tiles with their own exposure. Every other one has a motif."""
    tiles, size = [], GRID_SIZE * TILE_SIZE
    for index in range(CLOTH_COUNT):
        palette = rng.uniform(0, 255, (4, 1)) + rng.uniform(10, 60) * rng.normal(size=(4, 3))
        motif = rng.choice([*BATIK_MOTIFS])
        if index % 2:
            cloth = draw_dead_leaves(rng, size)
        else:
            cloth = draw_batik_pattern(motif, palette.clip(0, 255), rng, size)
        for strip in np.split(np.asarray(cloth), GRID_SIZE):
            for tile in np.split(strip, GRID_SIZE, axis=1):
                tiles.append((tile * rng.uniform(0.85, 1.15)).clip(0, 255).astype(np.uint8))
    return tiles


def fit_codebook(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Run k-means with integer centroids, so that a bitmap's codeword is a bitmap too."""
    codebook = rng.choice(np.unique(samples, axis=0), odbtc.ODBTC_CODEBOOK_SIZE, replace=False)
    for _ in range(20):
        assignments = odbtc.find_nearest_codewords(samples, codebook)
        for index in np.unique(assignments):
            codebook[index] = samples[assignments == index].mean(axis=0).round()
    return codebook


def optimize_weights(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Maximize the average precision rate under Manhattan distance, by particle swarm."""
    histograms = np.split(features, 3, axis=1)
    distances = np.array([np.abs(part[:, None] - part).sum(axis=2) for part in histograms])
    labels = np.arange(len(features)) // GRID_SIZE**2

    def score_weights(weights: np.ndarray) -> float:
        nearest = np.tensordot(weights, distances, 1).argsort(axis=1)[:, : GRID_SIZE**2]
        return (labels[nearest] == labels[:, None]).mean()

    positions, velocities = rng.uniform(0.05, 1, (20, 3)), np.zeros((20, 3))
    best_positions, best_scores = positions.copy(), np.zeros(20)
    for _ in range(30):
        scores = np.array(list(map(score_weights, positions)))
        is_better = scores > best_scores
        best_positions[is_better], best_scores[is_better] = positions[is_better], scores[is_better]
        swarm_best = best_positions[best_scores.argmax()]
        velocities = 0.7 * velocities + 1.5 * (
            rng.random((20, 3)) * (best_positions - positions)
            + rng.random((20, 3)) * (swarm_best - positions)
        )
        positions = (positions + velocities).clip(0.05, 1)
    return swarm_best / swarm_best.sum()


def main() -> None:
    rng = np.random.default_rng(0)
    tiles = generate_tiles(rng)
    samples = map(np.concatenate, zip(*map(odbtc.encode_blocks, tiles), strict=True))
    codebooks = [fit_codebook(rng.choice(rows, 30_000), rng) for rows in samples]
    unweighted = odbtc.OdbtcParameters(codebooks, np.ones(3))
    features = np.array([odbtc.compute_odbtc_features(tile, unweighted) for tile in tiles])
    document = {
        "codebooks": [codebook.astype(int).tolist() for codebook in codebooks],
        "weights": optimize_weights(features, rng).round(3).tolist(),
    }
    text = json.dumps(document, separators=(",", ":"))
    Path(odbtc.__file__).with_suffix(".json").write_text(f"{text}\n")


if __name__ == "__main__":
    main()
