"""Compares the descriptors with direct implementations of their definitions."""

import numpy as np
import pytest
from PIL import Image

from harness.images import make_noise_image
from serupa.models.descriptors import DESCRIPTORS, gabor, odbtc, patterns
from serupa.models.descriptors.sift import compute_pooled_sift
from serupa.models.encoders.encoder import create_encoder
from serupa.models.encoders.registry import load_model

GRAY = np.random.default_rng(0).integers(100, 130, (12, 14))
PIXELS = np.dstack([GRAY] * 3).astype(np.uint8)
NEIGHBOR_OFFSETS = [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1)]
UNIFORM_CODES = [
    code
    for code in range(256)
    if sum((code >> bit & 1) != (code >> (bit + 1) % 8 & 1) for bit in range(8)) <= 2
]


def compute_reference_histogram(values, is_bit_set):
    counts = np.zeros(59)
    for y in range(1, len(values) - 1):
        for x in range(1, len(values[0]) - 1):
            code = sum(
                int(is_bit_set(values[y][x], values[y + dy][x + dx])) << bit
                for bit, (dy, dx) in enumerate(NEIGHBOR_OFFSETS)
            )
            counts[UNIFORM_CODES.index(code) if code in UNIFORM_CODES else 58] += 1
    return counts / counts.sum()


def concatenate_histograms(*histograms):
    return np.concatenate(histograms) / len(histograms)


def test_lbp_matches_reference():
    expected = compute_reference_histogram(GRAY, lambda center, neighbor: neighbor >= center)
    assert patterns.compute_lbp(PIXELS) == pytest.approx(expected)


def test_ltp_matches_reference():
    upper = compute_reference_histogram(GRAY, lambda center, neighbor: neighbor >= center + 5)
    lower = compute_reference_histogram(GRAY, lambda center, neighbor: neighbor <= center - 5)
    assert patterns.compute_ltp(PIXELS) == pytest.approx(concatenate_histograms(upper, lower))


def test_clbp_matches_reference():
    differences = [
        abs(GRAY[y + dy, x + dx] - GRAY[y, x])
        for y in range(1, 11)
        for x in range(1, 13)
        for dy, dx in NEIGHBOR_OFFSETS
    ]
    sign = compute_reference_histogram(GRAY, lambda center, neighbor: neighbor >= center)
    magnitude = compute_reference_histogram(
        GRAY, lambda center, neighbor: abs(neighbor - center) >= np.mean(differences)
    )
    assert patterns.compute_clbp(PIXELS) == pytest.approx(concatenate_histograms(sign, magnitude))


def test_ldp_matches_reference():
    derivatives = [
        [[GRAY[y, x] - GRAY[y + dy, x + dx] for x in range(1, 13)] for y in range(1, 11)]
        for dy, dx in [(0, 1), (-1, 1), (-1, 0), (-1, -1)]
    ]
    histograms = [
        compute_reference_histogram(derivative, lambda center, neighbor: center * neighbor <= 0)
        for derivative in derivatives
    ]
    assert patterns.compute_ldp(PIXELS) == pytest.approx(concatenate_histograms(*histograms))


def test_gabor_response_peaks_at_channel_frequency_and_orientation_of_grating():
    pixels = np.full((80, 80, 3), 128.0)
    pixels[..., 1] += 102 * np.sin(2 * np.pi * 0.1 * np.arange(80))[:, None]
    means = gabor.compute_gabor_features(pixels.round().astype(np.uint8))[:72].reshape(3, 4, 6)
    assert np.unravel_index(means.argmax(), means.shape) == (1, 2, 3)
    assert means.max() == pytest.approx(102 / 255 / 2, rel=0.01)


def test_odbtc_matches_reference():
    pixels = np.asarray(make_noise_image(0, (18, 13)))
    codebooks, weights = odbtc.load_odbtc_parameters()
    bayer_matrix = np.array([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]])
    expected = np.zeros((3, 128))
    for row, column in np.ndindex(3, 4):
        block = pixels[4 * row : 4 * row + 4, 4 * column : 4 * column + 4].astype(int)
        intensities = block.sum(axis=2)
        bitmap = 15 * (intensities - intensities.min()) >= bayer_matrix * np.ptp(intensities)
        codes = block.min(axis=(0, 1)), block.max(axis=(0, 1)), bitmap.ravel()
        for index, code in enumerate(codes):
            nearest = np.linalg.norm(codebooks[index] - code, axis=1).argmin()
            expected[index, nearest] += weights[index] / 12
    assert odbtc.compute_odbtc_features(pixels) == pytest.approx(expected.ravel())


def test_pooled_sift_is_zero_without_keypoints():
    assert not compute_pooled_sift(np.zeros((64, 64, 3), np.uint8)).any()
    assert compute_pooled_sift(np.asarray(make_noise_image(1, (128, 128)))).any()


@pytest.mark.parametrize("descriptor_name", DESCRIPTORS)
@pytest.mark.parametrize("size", [(1, 1), (900, 2), (300, 200)])
def test_vector_is_finite_and_has_configured_dimension(descriptor_name, size):
    model = load_model(descriptor_name)
    vector = create_encoder(model).infer(Image.new("RGB", size)).vector
    assert vector.shape == (model.config.dimension,)
    assert np.isfinite(vector).all()
