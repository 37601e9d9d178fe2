"""Ordered-dither block truncation coding (ODBTC) features, after Guo and Prasetyo (2015).

Each block is coded as its minimum color, its maximum color and a dithered bitmap. The features are
a weighted histogram of each over a codebook. `scripts/fit_odbtc.py` fits `odbtc.json`.
"""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

ODBTC_CODEBOOK_SIZE = 128
_BLOCK_SIZE = 4
_BAYER_MATRIX = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]])
_DITHER_FRACTIONS = _BAYER_MATRIX.ravel() / _BAYER_MATRIX.max()


class OdbtcParameters(NamedTuple):
    codebooks: list[np.ndarray]
    """For the minimum colors, the maximum colors and the bitmaps; a row for each codeword."""
    weights: np.ndarray


@cache
def load_odbtc_parameters() -> OdbtcParameters:
    document = json.loads((files(__package__) / "odbtc.json").read_text())
    codebooks = [np.array(codebook, np.float32) for codebook in document["codebooks"]]
    return OdbtcParameters(codebooks, np.array(document["weights"]))


def encode_blocks(pixels: np.ndarray) -> list[np.ndarray]:
    """Return the minimum colors, the maximum colors and the bitmaps, with a row for each block."""
    row_count, column_count = (edge // _BLOCK_SIZE for edge in pixels.shape[:2])
    cropped = pixels[: row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE].astype(np.float32)
    grid = cropped.reshape(row_count, _BLOCK_SIZE, column_count, _BLOCK_SIZE, 3)
    blocks = grid.transpose(1, 3, 0, 2, 4).reshape(_BLOCK_SIZE**2, -1, 3)
    intensities = blocks.sum(axis=2)
    lowest, highest = intensities.min(axis=0), intensities.max(axis=0)
    bitmaps = intensities >= lowest + _DITHER_FRACTIONS[:, None] * (highest - lowest)
    return [blocks.min(axis=0), blocks.max(axis=0), bitmaps.T.astype(np.float32)]


def find_nearest_codewords(samples: np.ndarray, codebook: np.ndarray) -> np.ndarray:
    return (np.square(codebook).sum(axis=1) - 2 * samples @ codebook.T).argmin(axis=1)


def compute_odbtc_features(
    pixels: np.ndarray, parameters: OdbtcParameters | None = None
) -> np.ndarray:
    """Return the three histograms. Each sums to its weight."""
    codebooks, weights = parameters or load_odbtc_parameters()
    histograms = [
        np.bincount(find_nearest_codewords(samples, codebook), minlength=len(codebook))
        * (weight / len(samples))
        for samples, codebook, weight in zip(encode_blocks(pixels), codebooks, weights, strict=True)
    ]
    return np.concatenate(histograms)
