"""Scale-invariant feature transform (SIFT) descriptors, pooled into one vector."""

import cv2
import numpy as np

_DESCRIPTOR_DIMENSION = 128
_DESCRIPTOR_NORM = 512
"""The L2 norm to which OpenCV scales each descriptor."""


def compute_pooled_sift(pixels: np.ndarray) -> np.ndarray:
    """Return the mean and standard deviation of the descriptors, or zeros without keypoints."""
    grayscale = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    _, descriptors = cv2.SIFT.create().detectAndCompute(grayscale, None)
    if descriptors is None or len(descriptors) == 0:
        return np.zeros(2 * _DESCRIPTOR_DIMENSION)
    statistics = [np.mean(descriptors, axis=0), np.std(descriptors, axis=0)]
    return np.concatenate(statistics) / _DESCRIPTOR_NORM
