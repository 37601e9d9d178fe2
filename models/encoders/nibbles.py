"""Values of 4 bits, two to a byte. The stored descriptors and vocabularies depend on this."""

import numpy as np

_LEVEL_COUNT = 16
_VALUES_BY_BYTE = np.stack(np.divmod(np.arange(256), _LEVEL_COUNT), axis=1).astype(np.float32) - 7.5


def pack_nibbles(values: np.ndarray) -> np.ndarray:
    """Round `values` to the 16 levels from -7.5 to 7.5, and pack each pair into a byte."""
    levels = (np.floor(values) + _LEVEL_COUNT // 2).clip(0, _LEVEL_COUNT - 1).astype(np.uint8)
    return levels[..., 0::2] * _LEVEL_COUNT + levels[..., 1::2]


def unpack_nibbles(data: np.ndarray) -> np.ndarray:
    """Reverse `pack_nibbles`."""
    return _VALUES_BY_BYTE.take(data, axis=0).reshape(*data.shape[:-1], -1)
