"""Input scaling, convolution blocks and pooling that several networks share."""

import torch
from torch import Tensor, nn

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def to_unit_range(pixels: Tensor) -> Tensor:
    """Convert uint8 (batch, height, width, 3) to float (batch, 3, height, width) in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def normalize_imagenet(pixels: Tensor) -> Tensor:
    """Standardize channels-first `pixels` in [0, 1] with the ImageNet statistics."""
    mean, std = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD]).view(2, 3, 1, 1)
    return (pixels - mean.to(pixels.device)) / std.to(pixels.device)


def make_conv_block(
    in_channels: int, out_channels: int, *, batch_norm: bool, pool: bool
) -> nn.Sequential:
    """Return a 3 x 3 convolution, optional batch normalization and max pooling, and a ReLU.

    Max pooling commutes with ReLU, and pooling first is cheaper.
    """
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=not batch_norm)
    layers: list[nn.Module] = [convolution]
    if batch_norm:
        layers.append(nn.BatchNorm2d(out_channels))
    if pool:
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.ReLU(inplace=True))


def compute_channel_statistics(feature_maps: Tensor) -> Tensor:
    """Return the square roots of each channel's spatial mean and standard deviation.

    The result has the shape (batch, 2 * channels), and describes texture regardless of position.
    """
    feature_maps = feature_maps.float()
    mean = feature_maps.mean((2, 3))
    centered = feature_maps - mean[:, :, None, None]
    variance = (centered * centered).mean((2, 3))
    # Clamping keeps a dead channel's gradient finite. The exporter would drop an added epsilon.
    return torch.cat([mean, variance.clamp(min=1e-8).sqrt()], dim=1).clamp(min=1e-6).sqrt()
