"""The `general` encoder: DINOv2-small, for objects and scenes."""

import torch
from torch import Tensor
from torch.nn import functional

from serupa.models.networks import dinov2
from serupa.models.networks.layers import to_unit_range
from serupa.models.pretrained.network import PretrainedImageNetwork, Weights

_FEATURE_LAYERS = (9, 11)
_TOKEN_MERGE_SCHEDULE = {7: 71}
"""Reduces the 121 patch tokens."""
_SCENE_WEIGHT = 0.8


class GeneralNetwork(PretrainedImageNetwork):
    """Concatenates the CLS token, for the main object, and the mean patch token, for the scene."""

    input_size = 154
    dimension = 2 * dinov2.DINOV2_HIDDEN_SIZE
    uses_int8 = True

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.network = dinov2.Dinov2(
            weights, self.input_size, _FEATURE_LAYERS, _TOKEN_MERGE_SCHEDULE
        )

    def forward(self, pixels: Tensor) -> Tensor:
        cls_token, earlier_patch_mean, later_patch_mean = self.network(to_unit_range(pixels))
        scene_features = _SCENE_WEIGHT * functional.normalize(earlier_patch_mean + later_patch_mean)
        return functional.normalize(torch.cat([cls_token, scene_features], dim=1))
