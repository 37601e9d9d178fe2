"""The local binary pattern (LBP) descriptor and its variants LTP, CLBP and LDP.

Each compares every grayscale pixel with its 8 neighbors, packs the results into 8-bit codes, and
returns histograms of uniform patterns.
"""

import numpy as np

UNIFORM_PATTERN_BIN_COUNT = 59
_LTP_THRESHOLD = 5
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
"""From ITU-R BT.601."""
_NEIGHBOR_OFFSETS = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))
"""(y, x), clockwise from the top left."""
_LDP_NEIGHBOR_INDICES = (3, 2, 1, 0)
"""The neighbors at 0, 45, 90 and 135 degrees."""
_BIT_WEIGHTS = (1 << np.arange(8, dtype=np.uint8)).reshape(8, 1, 1)


def _build_uniform_pattern_table() -> np.ndarray:
    """Return the histogram bin of each 8-bit code.

    The 58 uniform codes, which have at most 2 circular bit transitions, get one bin each. All
    other codes map to the last bin.
    """
    codes = np.arange(256, dtype=np.uint8)
    is_uniform = np.bitwise_count(codes ^ (codes >> 1 | codes << 7)) <= 2
    last_bin = UNIFORM_PATTERN_BIN_COUNT - 1
    return np.where(is_uniform, is_uniform.cumsum() - 1, last_bin).astype(np.uint8)


_BIN_BY_CODE = _build_uniform_pattern_table()


def _convert_to_grayscale(pixels: np.ndarray) -> np.ndarray:
    return (pixels @ _LUMA_WEIGHTS).round().astype(np.int32)


def _extract_neighborhoods(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the interior of `values`, and its 8 neighbors stacked along a new first axis."""
    height, width = values.shape
    shifted = [values[1 + y : height - 1 + y, 1 + x : width - 1 + x] for y, x in _NEIGHBOR_OFFSETS]
    return values[1:-1, 1:-1], np.stack(shifted)


def _compute_neighbor_differences(pixels: np.ndarray) -> np.ndarray:
    centers, neighbors = _extract_neighborhoods(_convert_to_grayscale(pixels))
    return neighbors - centers


def _compute_uniform_histograms(*patterns: np.ndarray) -> np.ndarray:
    """Return the concatenated histograms of `patterns`, normalized to a total of 1.

    Each pattern is a boolean array of shape (8, height, width).
    """
    histograms = []
    for bits in patterns:
        bins = _BIN_BY_CODE[(bits * _BIT_WEIGHTS).sum(0, dtype=np.uint8)]
        counts = np.bincount(bins.ravel(), minlength=UNIFORM_PATTERN_BIN_COUNT)
        histograms.append(counts / bins.size)
    return np.concatenate(histograms) / len(histograms)


def compute_lbp(pixels: np.ndarray) -> np.ndarray:
    """Return the local binary pattern (LBP) histogram: a bit is set if neighbor >= center."""
    return _compute_uniform_histograms(_compute_neighbor_differences(pixels) >= 0)


def compute_ltp(pixels: np.ndarray) -> np.ndarray:
    """Return the upper and lower histograms of the local ternary pattern (LTP)."""
    differences = _compute_neighbor_differences(pixels)
    return _compute_uniform_histograms(
        differences >= _LTP_THRESHOLD, differences <= -_LTP_THRESHOLD
    )


def compute_clbp(pixels: np.ndarray) -> np.ndarray:
    """Return the sign and magnitude histograms of the completed local binary pattern (CLBP).

    A magnitude bit is set if the absolute difference is at least its mean over the image.
    """
    differences = _compute_neighbor_differences(pixels)
    magnitudes = np.abs(differences)
    return _compute_uniform_histograms(differences >= 0, magnitudes >= magnitudes.mean())


def compute_ldp(pixels: np.ndarray) -> np.ndarray:
    """Return the histograms of the second-order local derivative pattern (LDP) in 4 directions.

    A bit is set unless the derivative has the same sign at the center and at the neighbor.
    """
    differences = _compute_neighbor_differences(pixels)
    derivatives = (_extract_neighborhoods(differences[index]) for index in _LDP_NEIGHBOR_INDICES)
    return _compute_uniform_histograms(
        *(centers * neighbors <= 0 for centers, neighbors in derivatives)
    )


def compute_lbp_grid(pixels: np.ndarray) -> np.ndarray:
    """Return an LBP histogram for each cell of a 2 x 2 grid, in row-major order."""
    rows = np.array_split(_compute_neighbor_differences(pixels) >= 0, 2, axis=1)
    cells = (cell for row in rows for cell in np.array_split(row, 2, axis=2))
    return _compute_uniform_histograms(*cells)
