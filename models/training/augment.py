"""Data augmentation: random affine transforms and color jitter, applied to a whole batch."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from serupa.models.networks.layers import to_unit_range


def _sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


@dataclass(frozen=True)
class Augmentation:
    """The ranges of the random transforms. Areas outside the image use reflection padding."""

    output_size: int
    crop_scale: tuple[float, float] = (1.0, 1.0)
    """The range of the crop's edge length, as a fraction of the image's."""
    max_shift: float = 0.0
    """How far the crop may extend outside the image, as a fraction of its edge length."""
    max_rotation_degrees: float = 0.0
    horizontal_flip: bool = False
    brightness_contrast_jitter: float = 0.0
    color_jitter: float = 0.0

    def __call__(self, pixels: Tensor) -> Tensor:
        """Augment uint8 (batch, height, width, 3); return channels-first floats in [0, 1]."""
        images = self._apply_color_jitter(self._apply_random_affine(to_unit_range(pixels)))
        return images.contiguous(memory_format=torch.channels_last)

    def _apply_random_affine(self, images: Tensor) -> Tensor:
        count = len(images)
        scale = _sample_uniform(*self.crop_scale, count)
        angle = _sample_uniform(-1, 1, count) * math.radians(self.max_rotation_degrees)
        flip = _sample_uniform(-1, 1, count).sign() if self.horizontal_flip else torch.ones(count)
        x, y = _sample_uniform(-1, 1, 2, count) * ((1 - scale).relu() + 2 * self.max_shift)
        cos, sin = scale * angle.cos(), scale * angle.sin()
        affine = torch.stack([cos * flip, -sin, x, sin * flip, cos, y], dim=1).view(count, 2, 3)
        output_shape = [count, 3, self.output_size, self.output_size]
        grid = functional.affine_grid(affine.to(images.device), output_shape, align_corners=False)
        return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    def _apply_color_jitter(self, images: Tensor) -> Tensor:
        def sample_factors(jitter: float, *shape: int) -> Tensor:
            return _sample_uniform(1 - jitter, 1 + jitter, *shape).to(images.device)

        count = len(images)
        brightness, contrast = sample_factors(self.brightness_contrast_jitter, 2, count, 1, 1, 1)
        channel_gains = sample_factors(self.color_jitter, count, 3, 1, 1)
        mean = images.mean((1, 2, 3), keepdim=True)
        return (torch.lerp(mean, images, contrast) * (brightness * channel_gains)).clamp_(0, 1)
