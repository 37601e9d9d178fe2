"""Gabor texture features: statistics of a filter bank's responses, computed with the FFT."""

from functools import lru_cache

import numpy as np
from numpy import fft

GABOR_FREQUENCIES = (0.4, 0.2, 0.1, 0.05)
"""The center frequencies, in cycles per pixel."""
GABOR_ORIENTATION_COUNT = 6
GABOR_RELATIVE_SIGMA = 0.28
"""A filter's spectral standard deviation over its center frequency: a bandwidth of one octave."""


@lru_cache(maxsize=4)
def _build_filter_bank(height: int, width: int) -> np.ndarray:
    """Return the filters' frequency responses, with shape (filter count, height, width)."""
    y_frequencies, x_frequencies = fft.fftfreq(height)[:, None], fft.fftfreq(width)
    angles = np.arange(GABOR_ORIENTATION_COUNT) * np.pi / GABOR_ORIENTATION_COUNT
    distances = [
        np.hypot(
            x_frequencies / frequency - np.cos(angle), y_frequencies / frequency - np.sin(angle)
        )
        for frequency in GABOR_FREQUENCIES
        for angle in angles
    ]
    return np.exp(-0.5 * np.square(np.array(distances, np.float32) / GABOR_RELATIVE_SIGMA))


def compute_gabor_features(pixels: np.ndarray) -> np.ndarray:
    """Return the means, then the standard deviations, of the response magnitudes.

    Each half has 3 channels x 4 frequencies x 6 orientations.
    """
    channels = pixels.transpose(2, 0, 1).astype(np.float32) / 255
    spectra = fft.fft2(channels - channels.mean((1, 2), keepdims=True))
    magnitudes = np.abs(fft.ifft2(spectra[:, None] * _build_filter_bank(*pixels.shape[:2])))
    return np.concatenate([magnitudes.mean((2, 3)), magnitudes.std((2, 3))], axis=None)
