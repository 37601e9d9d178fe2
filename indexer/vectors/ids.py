"""Maps content ids to vector ids. Each content has a range, whose first is its global vector."""

from dataclasses import dataclass

import numpy as np

MAX_REGIONS = 128


def is_in_dense(ids: np.ndarray, member_ids: np.ndarray) -> np.ndarray:
    """Return `np.isin(ids, member_ids)`, by a faster lookup table for small, non-negative ids."""
    mask = np.zeros(member_ids.max(initial=0) + 2, bool)
    mask[member_ids] = True
    return mask.take(ids, mode="clip")


@dataclass(frozen=True)
class VectorIdMapper:
    """A vector's id is `content_id * ids_per_content + region_index`."""

    regions: bool

    @property
    def ids_per_content(self) -> int:
        return MAX_REGIONS if self.regions else 1

    def get_first_vector_id[Ids](self, content_ids: Ids) -> Ids:
        """Return the global vector's id, for an integer, an array or an SQL column."""
        return content_ids * self.ids_per_content  # type: ignore[operator, return-value]

    def get_vector_id_range(self, content_id: int) -> range:
        return range(self.get_first_vector_id(content_id), self.get_first_vector_id(content_id + 1))

    def to_vector_ids(self, content_ids: np.ndarray) -> np.ndarray:
        """Return every id in the ranges of `content_ids`, including those that have no vector."""
        first_ids = self.get_first_vector_id(content_ids)
        return (first_ids[:, None] + np.arange(self.ids_per_content)).ravel()

    def to_content_ids(self, vector_ids: np.ndarray) -> np.ndarray:
        return vector_ids // self.ids_per_content

    def build_bitmap(self, content_ids: np.ndarray) -> np.ndarray:
        """Return the vector ids of `content_ids` as a bitmap for `faiss.IDSelectorBitmap`."""
        mask = np.zeros(content_ids.max() + 1, bool)
        mask[content_ids] = True
        if self.regions:
            return np.repeat(np.where(mask, np.uint8(0xFF), np.uint8(0)), MAX_REGIONS // 8)
        return np.packbits(mask, bitorder="little")
