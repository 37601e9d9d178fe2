"""The first stages of ResNet-50 (He et al., 2016), which respond to texture rather than objects."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from serupa.models.networks.layers import normalize_imagenet

RESNET_STEM_CHANNELS = 512
_BLOCK_COUNTS_BY_STAGE = (3, 2)
_BATCH_NORM_EPSILON = 1e-5


def _load_fused_conv(weights: Mapping[str, Tensor], prefix: str, stride: int = 1) -> nn.Conv2d:
    """Return the convolution at `prefix`, with its batch normalization folded in."""
    kernel = weights[f"{prefix}.convolution.weight"]
    scale, shift, mean, variance = (
        weights[f"{prefix}.normalization.{name}"]
        for name in ("weight", "bias", "running_mean", "running_var")
    )
    gain = scale / torch.sqrt(variance + _BATCH_NORM_EPSILON)
    out_channels, in_channels, kernel_size, _ = kernel.shape
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    layer.load_state_dict({"weight": kernel * gain.view(-1, 1, 1, 1), "bias": shift - mean * gain})
    return layer


class _Bottleneck(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], prefix: str, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _load_fused_conv(weights, f"{prefix}.layer.0"),
            nn.ReLU(),
            _load_fused_conv(weights, f"{prefix}.layer.1", stride),
            nn.ReLU(),
            _load_fused_conv(weights, f"{prefix}.layer.2"),
        )
        self.shortcut = (
            _load_fused_conv(weights, f"{prefix}.shortcut", stride)
            if f"{prefix}.shortcut.convolution.weight" in weights
            else nn.Identity()
        )

    def forward(self, feature_maps: Tensor) -> Tensor:
        return functional.relu(self.residual(feature_maps) + self.shortcut(feature_maps))


class ResNetStem(nn.Module):
    """Built from the weights of `microsoft/resnet-50`, truncated after block 2 of stage 2."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        first_conv = _load_fused_conv(weights, "resnet.embedder.embedder", stride=2)
        blocks = (
            _Bottleneck(
                weights,
                f"resnet.encoder.stages.{stage_index}.layers.{block_index}",
                stride=2 if stage_index > 0 and block_index == 0 else 1,
            )
            for stage_index, block_count in enumerate(_BLOCK_COUNTS_BY_STAGE)
            for block_index in range(block_count)
        )
        self.layers = nn.Sequential(first_conv, nn.ReLU(), nn.MaxPool2d(3, 2, padding=1), *blocks)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(normalize_imagenet(pixels))
