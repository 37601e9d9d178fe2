"""Compares each loss with its formula, computed in plain loops."""

from itertools import permutations
from math import exp, log
from statistics import fmean

import pytest
import torch
from torch.nn import functional

from serupa.models.training.losses import (
    compute_contrastive_loss,
    compute_diversity_prior,
    compute_pair_loss,
)

EMBEDDINGS = functional.normalize(torch.randn(6, 3, generator=torch.Generator().manual_seed(0)) + 1)
INDEX_PAIRS = list(permutations(range(6), 2))


def test_pair_loss_matches_formula():
    labels, hinges_by_sign = [0, 0, 1, 1, 1, 2], {1: [], -1: []}
    for i, j in INDEX_PAIRS:
        sign = 1 if labels[i] == labels[j] else -1
        squared_distance = float((EMBEDDINGS[i] - EMBEDDINGS[j]).square().sum())
        hinges_by_sign[sign].append(max(0, 0.05 - sign * (0.44 - squared_distance)))
    mean_hinges = [fmean(hinges) for hinges in hinges_by_sign.values()]
    assert min(mean_hinges) > 0
    actual = compute_pair_loss(EMBEDDINGS, torch.tensor(labels), 0.44).item()
    assert actual == pytest.approx(fmean(mean_hinges), rel=1e-5)


def test_diversity_prior_matches_formula():
    expected = fmean(float(EMBEDDINGS[i] @ EMBEDDINGS[j]) ** 2 for i, j in INDEX_PAIRS)
    assert compute_diversity_prior(3 * EMBEDDINGS).item() == pytest.approx(expected)
    assert compute_diversity_prior(torch.eye(4)) == 0


def test_contrastive_loss_matches_formula():
    weights = {(i, j): exp(EMBEDDINGS[i] @ EMBEDDINGS[j] / 0.2) for i, j in INDEX_PAIRS}
    expected = fmean(
        -log(weights[i, (i + 3) % 6] / sum(weights[i, j] for j in range(6) if j != i))
        for i in range(6)
    )
    actual = compute_contrastive_loss(EMBEDDINGS[:3], EMBEDDINGS[3:], 0.2).item()
    assert actual == pytest.approx(expected, rel=1e-5)
