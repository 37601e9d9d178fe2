"""Hand-crafted texture descriptors: LBP, LTP, CLBP, LDP, Gabor and ODBTC features.

Each takes a uint8 RGB array of shape (height, width, 3), and returns a feature vector.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from serupa.models.descriptors import gabor, odbtc, patterns


class Descriptor(NamedTuple):
    compute_features: Callable[[np.ndarray], np.ndarray]
    dimension: int


DESCRIPTORS = {
    "lbp": Descriptor(patterns.compute_lbp, 59),
    "ltp": Descriptor(patterns.compute_ltp, 118),
    "clbp": Descriptor(patterns.compute_clbp, 118),
    "ldp": Descriptor(patterns.compute_ldp, 236),
    "gabor": Descriptor(gabor.compute_gabor_features, 144),
    "odbtc": Descriptor(odbtc.compute_odbtc_features, 3 * odbtc.ODBTC_CODEBOOK_SIZE),
}
