"""The head of DPML-CNN, which takes the features of a pretrained backbone.

From Babu, Kumar and Suneetha, "Land scene classification using diversity promoting metric
learning-convolutional neural network" (2025).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HIDDEN_SIZE = 512
_EMBEDDING_SIZE = 128
_LOGIT_SCALE = 10


class DpmlHead(nn.Module):
    """Standardizes the features with `mean` and `deviation`, then embeds and classifies them."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, in_features: int, class_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(in_features))
        self.register_buffer("deviation", torch.ones(in_features))
        self.hidden = nn.Sequential(
            nn.Dropout(0.3), nn.Linear(in_features, _HIDDEN_SIZE), nn.GELU(), nn.Dropout(0.3)
        )
        self.metric = nn.Linear(_HIDDEN_SIZE, _EMBEDDING_SIZE)
        self.classifier = nn.Linear(_EMBEDDING_SIZE, class_count)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits and the L2-normalized embedding (the paper's layer O)."""
        hidden = self.hidden((features - self.mean) / self.deviation)
        embedding = functional.normalize(self.metric(hidden).float())
        return self.classifier(embedding).float() * _LOGIT_SCALE, embedding
