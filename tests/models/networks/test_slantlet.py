"""The slantlet transform."""

import numpy as np
import pytest
import torch

from serupa.models.networks.slantlet import (
    SlantletBands,
    make_slantlet_detail_filter,
    make_slantlet_matrix,
)


def assert_close(actual, expected):
    assert actual == pytest.approx(np.array(expected), abs=2e-6)


def test_detail_filters_match_published_coefficients():
    assert_close(
        make_slantlet_detail_filter(1).numpy(), [-0.511667, 0.827895, -0.120788, -0.195440]
    )
    assert_close(
        make_slantlet_detail_filter(2).numpy(),
        [-0.506193, -0.087406, 0.331381, 0.750168, -0.079347, -0.107774, -0.136201, -0.164628],
    )


def test_transform_of_eight_samples_matches_reference():
    assert_close(
        make_slantlet_matrix(8).numpy() @ [1, 4, -2, 0.5, 3, 3, 0, -1],
        [3.005204, 1.273003, -1.540231, 3.217282, 2.943770, -2.590216, 1.144123, -0.437016],
    )


@pytest.mark.parametrize("size", [4, 16, 256])
def test_matrix_is_orthogonal_with_two_vanishing_moments(size):
    matrix = make_slantlet_matrix(size).numpy()
    linear_signal = 3 + 2 * np.arange(size)
    assert matrix @ matrix.T == pytest.approx(np.eye(size), abs=1e-13)
    assert matrix[2:] @ linear_signal == pytest.approx(0, abs=1e-10)


def test_subbands_match_reference():
    pixels = torch.tensor([[0.0, 1, 4, 2], [2, 4, 1, 0], [1, 4, 2, 2], [4, 1, 0, 1]])
    ll, lh, hl, hh = SlantletBands(1)(pixels[None, None])[0].numpy()
    assert_close(
        np.block([[ll, lh], [hl, hh]]),
        [
            [3.009017, 4.352786, 1.665248, 1.932624],
            [5.247214, 1.890983, 0.367376, -1.465248],
            [1.600000, -1.632624, 1.832624, -0.865248],
            [-0.067376, 1.600000, 2.265248, 0.267376],
        ],
    )


@pytest.fixture
def random_pixels():
    return torch.rand(2, 3, 8, 12, generator=torch.Generator().manual_seed(0))


def test_subbands_preserve_energy_of_each_channel(random_pixels):
    energies = SlantletBands(3)(random_pixels).unflatten(1, (3, 4)).square().sum((2, 3, 4))
    assert torch.allclose(energies, random_pixels.square().sum((2, 3)))


def test_detail_coefficients_below_noise_threshold_are_zero(random_pixels):
    bands = SlantletBands(3, noise_threshold=0.05)(0.5 + random_pixels / 100)
    detail_bands = bands.unflatten(1, (3, 4))[:, :, 1:]
    assert not detail_bands.any()
