"""CNN-SLT: a two-stream CNN over an image's pixels and its slantlet sub-bands.

From Al-Tamimi, "Combining convolutional neural networks and slantlet transform for an effective
image retrieval scheme" (2019).
"""

import torch
from torch import Tensor, nn

from serupa.models.networks.layers import make_conv_block
from serupa.models.networks.slantlet import SlantletBands

CNN_SLT_INPUT_SIZE = 48
_NOISE_THRESHOLD = 0.02


def _make_conv_stream(in_channels: int) -> nn.Sequential:
    return nn.Sequential(
        make_conv_block(in_channels, 32, batch_norm=True, pool=False),
        make_conv_block(32, 32, batch_norm=True, pool=True),
        make_conv_block(32, 64, batch_norm=True, pool=False),
        make_conv_block(64, 64, batch_norm=True, pool=True),
        nn.Flatten(),
    )


class CnnSlt(nn.Module):
    """Concatenates the streams before the dense layers. `slantlet` enables the second stream."""

    def __init__(self, class_count: int, *, slantlet: bool) -> None:
        super().__init__()
        self.streams = nn.ModuleList([_make_conv_stream(3)])
        feature_count = 64 * (CNN_SLT_INPUT_SIZE // 4) ** 2
        if slantlet:
            bands = SlantletBands(3, _NOISE_THRESHOLD)
            self.streams.append(nn.Sequential(bands, nn.BatchNorm2d(12), _make_conv_stream(12)))
            feature_count += 64 * (CNN_SLT_INPUT_SIZE // 8) ** 2
        self.dense = nn.Sequential(
            nn.Linear(feature_count, 256),
            nn.BatchNorm1d(256),
            nn.ReLU(),
            nn.Linear(256, 128),
            nn.ReLU(),
        )
        self.classifier = nn.Sequential(nn.Dropout(0.5), nn.Linear(128, class_count))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits and the last hidden layer."""
        hidden = self.dense(torch.cat([stream(pixels - 0.5) for stream in self.streams], dim=1))
        return self.classifier(hidden), hidden
