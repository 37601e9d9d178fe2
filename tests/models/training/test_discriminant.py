"""Linear discriminant analysis."""

import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from serupa.models.training.discriminant import LinearDiscriminant


def test_projection_without_shrinkage_matches_sklearn_lda():
    torch.manual_seed(0)
    labels = torch.arange(300) % 3
    features = (torch.randn(300, 5) + torch.randn(3, 5)[labels]) @ torch.randn(5, 5)
    class_means = torch.stack([features[labels == label].mean(0) for label in range(3)])[labels]
    discriminant = LinearDiscriminant(5, 2, shrinkage=0)
    discriminant.fit(zip(features.split(70), class_means.split(70), strict=True))
    expected = LinearDiscriminantAnalysis().fit_transform(features.double(), labels)
    assert discriminant(features).abs().numpy() == pytest.approx(abs(expected), rel=0.01, abs=0.01)
