"""Metric-learning losses. Each takes tensors, and is independent of the network."""

import torch
from torch import Tensor
from torch.nn import functional

_PAIR_MARGIN = 0.05


def compute_pair_loss(embeddings: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """Return the pairwise hinge loss J2 of DPML (Babu, Kumar and Suneetha, 2025).

    It penalizes squared distances above `threshold` within a class, and below it across classes.
    Positive and negative pairs are averaged separately, so that they have equal weight.
    """
    squared_norms = embeddings.square().sum(1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * embeddings @ embeddings.T
    is_same_class = labels[:, None] == labels
    signs = torch.where(is_same_class, 1, -1)
    hinge = (_PAIR_MARGIN - signs * (threshold - squared_distances)).relu()
    is_off_diagonal = ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    positive_loss = _compute_masked_mean(hinge, is_same_class & is_off_diagonal)
    negative_loss = _compute_masked_mean(hinge, ~is_same_class)
    return (positive_loss + negative_loss) / 2


def compute_diversity_prior(weights: Tensor) -> Tensor:
    """Return the mean squared cosine between distinct rows of `weights`; 0 if orthogonal."""
    rows = functional.normalize(weights)
    is_off_diagonal = ~torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    return _compute_masked_mean((rows @ rows.T).square(), is_off_diagonal)


def compute_contrastive_loss(
    first_views: Tensor, second_views: Tensor, temperature: float
) -> Tensor:
    """Return the NT-Xent loss of SimCLR (Chen et al., 2020).

    Row i of `first_views` and row i of `second_views` are a positive pair; all other rows are
    negatives.
    """
    views = functional.normalize(torch.cat([first_views, second_views]).float())
    logits = (views @ views.T).float().fill_diagonal_(-torch.inf) / temperature
    positive_indices = torch.arange(len(views), device=views.device).roll(len(first_views))
    return functional.cross_entropy(logits, positive_indices)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or 0 if it is true nowhere."""
    return (values * mask).sum() / mask.sum().clamp(min=1)
