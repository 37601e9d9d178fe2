"""Linear discriminant analysis (LDA) with shrinkage, as a layer that is fitted in closed form."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class LinearDiscriminant(nn.Module):
    """Whitens the within-class covariance, then keeps the top principal components of the result.

    Unlike a softmax, the projection generalizes to unseen classes. `shrinkage` regularizes the
    within-class covariance, as a multiple of its mean eigenvalue. `center` subtracts the mean of
    the training features before the projection.
    """

    mean: Tensor
    projection: Tensor

    def __init__(
        self, in_features: int, out_features: int, shrinkage: float, *, center: bool = True
    ) -> None:
        super().__init__()
        self.shrinkage = shrinkage
        self.center = center
        self.register_buffer("mean", torch.zeros(in_features))
        self.register_buffer("projection", torch.zeros(in_features, out_features))

    def fit(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fit in one pass. Each batch is (features, the class mean of each row of features)."""
        in_features, out_features = self.projection.shape
        sample_count, feature_sum = 0, torch.zeros(in_features, dtype=torch.float64)
        within_scatter, total_scatter = torch.zeros(
            2, in_features, in_features, dtype=torch.float64
        )
        for features, class_means in batches:
            samples, residuals = features.double(), (features - class_means).double()
            sample_count += len(samples)
            feature_sum += samples.sum(0)
            within_scatter += residuals.T @ residuals
            total_scatter += samples.T @ samples
        mean = feature_sum / sample_count
        total_covariance = total_scatter / sample_count - mean.outer(mean)

        eigenvalues, eigenvectors = torch.linalg.eigh(within_scatter / sample_count)
        regularization = self.shrinkage * eigenvalues.mean() + 1e-10
        whitening = eigenvectors / (eigenvalues.relu() + regularization).sqrt()
        _, components = torch.linalg.eigh(whitening.T @ total_covariance @ whitening)
        if self.center:
            self.mean = mean.float()
        self.projection = (whitening @ components.flip(1)[:, :out_features]).float()

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ self.projection
