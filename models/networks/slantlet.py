"""The slantlet transform (Selesnick, 1999), and a layer that computes its four 2-D sub-bands."""

from math import sqrt

import torch
from torch import Tensor, nn
from torch.nn import functional


def _make_piecewise_linear_filter(
    half_length: int, first_half: tuple[float, float], second_half: tuple[float, float]
) -> Tensor:
    """Return a filter that is linear on each half, given each half's (intercept, slope)."""
    n = torch.arange(half_length, dtype=torch.float64)
    return torch.cat([intercept + slope * n for intercept, slope in (first_half, second_half)])


def make_slantlet_detail_filter(scale: int) -> Tensor:
    """Return the filter g_i for i = `scale`, with 2^(scale + 1) taps, in Selesnick's notation."""
    m = 2**scale
    s1 = 6 * sqrt(m / ((m * m - 1) * (4 * m * m - 1)))
    s0 = -s1 * (m - 1) / 2
    t1 = 2 * sqrt(3 / (m * (m * m - 1)))
    t0 = ((m + 1) * s1 / 3 - m * t1) * (m - 1) / (2 * m)
    return _make_piecewise_linear_filter(
        m, ((s0 + t0) / 2, (s1 + t1) / 2), ((s0 - t0) / 2, (s1 - t1) / 2)
    )


def make_slantlet_matrix(size: int) -> Tensor:
    """Return the orthogonal matrix S_N, coarsest rows first. N = `size` is a power of two."""
    n = torch.arange(size, dtype=torch.float64)
    constant = torch.full_like(n, 1 / sqrt(size))
    ramp = sqrt(3 / (size * (size * size - 1))) * (size - 1 - 2 * n)
    rows = [torch.stack([constant, ramp])]
    for scale in range(size.bit_length() - 2, 0, -1):
        detail_filter = make_slantlet_detail_filter(scale)
        shifts = torch.eye(size // len(detail_filter), dtype=torch.float64)
        rows.append(torch.kron(shifts, torch.stack([detail_filter, detail_filter.flip(0)])))
    return torch.cat(rows)


class SlantletBands(nn.Module):
    """Splits each channel into the sub-bands LL, LH, HL and HH, at half the resolution.

    A band's first letter is its vertical filter. The three detail bands are soft-thresholded at
    `noise_threshold`.
    """

    kernels: Tensor
    thresholds: Tensor

    def __init__(self, channel_count: int, noise_threshold: float = 0.0) -> None:
        super().__init__()
        constant, ramp, *detail_filters = make_slantlet_matrix(4)
        # Rotating the two coarse basis vectors by 45 degrees localizes each in half of the block.
        lowpass_filters = torch.stack([constant + ramp, constant - ramp]) / sqrt(2)
        filter_bank = torch.stack([lowpass_filters, torch.stack(detail_filters)])
        kernels = torch.einsum("aiy,bjx->abijyx", filter_bank, filter_bank).reshape(16, 1, 4, 4)
        thresholds = torch.tensor([0.0, noise_threshold, noise_threshold, noise_threshold])
        self.register_buffer("kernels", kernels.repeat(channel_count, 1, 1, 1).float())
        self.register_buffer("thresholds", thresholds.repeat(channel_count).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        coefficients = functional.conv2d(pixels, self.kernels, stride=4, groups=pixels.shape[1])
        bands = functional.pixel_shuffle(coefficients, 2)
        return bands.sign() * (bands.abs() - self.thresholds).relu()
