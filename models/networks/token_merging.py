"""Token merging: combines similar tokens of a transformer, so that later blocks run faster.

Merged tokens use proportional attention, as in ToMe (Bolya et al., 2023). Unlike ToMe's bipartite
matching, the grouping selects important tokens as cluster centers.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

type TokenMergeSchedule = Mapping[int, int]
"""Maps a 1-based block number to the `keep_count` of the merge after that block's attention."""


class Tokens(NamedTuple):
    """A sequence of tokens, each of which may represent several original tokens."""

    values: Tensor
    """Shape (batch, token, channel)."""
    sizes: Tensor | None = None
    """The number of original tokens in each, with shape (batch, 1, token); None before a merge."""

    def apply_layer(self, layer: nn.Module) -> Tokens:
        return self._replace(values=layer(self.values))

    def compute_attention(self, scores: Tensor) -> Tensor:
        """Return the softmax of `scores`, of shape (batch, ..., token), weighted by `sizes`."""
        if self.sizes is not None:
            bias = self.sizes.log()
            scores = scores + (bias[:, None] if scores.ndim == 4 else bias)
        return scores.softmax(-1)

    def compute_mean(self, start: int = 0) -> Tensor:
        """Return the mean of the tokens from index `start` onward, weighted by `sizes`."""
        if self.sizes is None:
            return self.values[:, start:].mean(1)
        sizes = self.sizes[..., start:]
        return (sizes / sizes.sum(2, keepdim=True) @ self.values[:, start:])[:, 0]

    def merge(self, importance: Tensor, keep_count: int, protected_count: int = 0) -> Tokens:
        """Merge the tokens after the first `protected_count` into `keep_count` tokens.

        `importance` has the shape (batch, token).
        """
        sizes = torch.ones_like(importance)[:, None] if self.sizes is None else self.sizes
        values, weights = self.values[:, protected_count:], sizes[..., protected_count:]
        weights = weights * _assign_clusters(values, importance[:, protected_count:], keep_count)
        merged_sizes = weights.sum(2, keepdim=True)
        weights = weights / merged_sizes
        # Averaging shrinks the norm, which would amplify later residual updates; so restore it.
        directions = functional.normalize(weights @ values, dim=2)
        mean_norms = (weights * values.norm(dim=2)[:, None]).sum(2, keepdim=True)
        return Tokens(
            torch.cat([self.values[:, :protected_count], directions * mean_norms], 1),
            torch.cat([sizes[..., :protected_count], merged_sizes.transpose(1, 2)], 2),
        )


def _assign_clusters(values: Tensor, importance: Tensor, cluster_count: int) -> Tensor:
    """Return a boolean mask of shape (batch, cluster, token): each token's nearest center."""
    unit_vectors = functional.normalize(values, dim=2)
    token_indices = torch.arange(values.shape[1])
    similarity = unit_vectors @ unit_vectors.transpose(1, 2)
    # As in density-peak clustering, a center is important and far from any more important token.
    is_less_important = importance[:, :, None] < importance[:, None]
    separation = 1 - torch.where(is_less_important, similarity, -1).amax(2)
    center_indices = (separation * importance.sqrt()).topk(cluster_count).indices
    is_center = (center_indices[..., None] == token_indices).float()
    # Adding `is_center` keeps each center in its own cluster, even if two centers are equal.
    nearest_cluster = (is_center @ similarity + is_center).argmax(1, keepdim=True)
    return nearest_cluster == torch.arange(cluster_count)[:, None]
