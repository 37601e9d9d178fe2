"""Synthetic vectors, and attributes for the images that store them."""

import numpy as np

from serupa.indexer.metadata.fields import ImageAttributes


def make_clustered_vectors(seed, count, dimension=30):
    """Return positive vectors around 40 centers, which are the same for every `seed`."""
    centers = np.random.default_rng(0).gamma(1, size=(40, dimension))
    rng = np.random.default_rng(seed)
    return np.float32(rng.choice(centers, count) * rng.lognormal(0, 0.3, (count, dimension)))


def make_image_attributes(row):
    """Return one of 5 directories, one of 3 common labels or a rare one, and an SKU per 7 rows."""
    label = "rare" if row % 170 == 0 else f"common {row % 3}"
    return ImageAttributes(f"folder{row % 5}/{row}", label, {"SKU": f"{row // 7:04}"})


def get_rows(hits):
    """Return the row of each hit's vector, in a collection that `store_vectors` filled."""
    return [hit.id - 1 for hit in hits]
