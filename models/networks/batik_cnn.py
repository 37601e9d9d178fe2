"""The CNN and the convolutional autoencoder (CAE) for batik retrieval.

From Prasetyo and Akardihas, "Batik image retrieval using convolutional neural network" (2019).
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from serupa.models.networks.layers import compute_channel_statistics, make_conv_block

BATIK_CNN_INPUT_SIZE = 128


class ConvBlocks(nn.ModuleList):
    """A stack of convolution and pooling blocks that returns the feature maps of every block."""

    def __init__(self, channels: tuple[int, ...], *, batch_norm: bool, dropout: float = 0) -> None:
        super().__init__(
            make_conv_block(in_channels, out_channels, batch_norm=batch_norm, pool=True).append(
                nn.Dropout(dropout)
            )
            for in_channels, out_channels in pairwise((3, *channels))
        )
        self.statistics_size = 2 * sum(channels)
        """The width of `compute_block_statistics` over all the blocks."""

    def forward(self, pixels: Tensor) -> list[Tensor]:
        feature_maps = [pixels - 0.5]
        for block in self:
            feature_maps.append(block(feature_maps[-1]))
        return feature_maps[1:]


def compute_block_statistics(block_outputs: list[Tensor]) -> Tensor:
    """Concatenate the channel statistics of each block's feature maps."""
    return torch.cat([compute_channel_statistics(output) for output in block_outputs], dim=1)


class BatikCnn(nn.Module):
    """The classifier: six convolution blocks and two dense layers."""

    def __init__(self, class_count: int, *, batch_norm: bool) -> None:
        super().__init__()
        self.blocks = ConvBlocks((8, 16, 32, 64, 128, 256), batch_norm=batch_norm)
        self.dense = nn.Sequential(
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(1024, 256),
            nn.ReLU(),
            nn.Linear(256, class_count),
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the class logits and the output of every block."""
        block_outputs = self.blocks(pixels)
        return self.dense(block_outputs[-1]), block_outputs


class BatikAutoencoder(nn.Module):
    """The CAE: four encoder blocks, a latent code of 4 x 4 x 128, and five decoder stages."""

    def __init__(self, *, batch_norm: bool, dropout: float) -> None:
        super().__init__()
        self.blocks = ConvBlocks((32, 64, 64, 128), batch_norm=batch_norm, dropout=dropout)
        decoder_layers: list[nn.Module] = []
        for in_channels, out_channels in pairwise((128, 128, 64, 64, 32, 3)):
            deconvolution = nn.ConvTranspose2d(in_channels, out_channels, 3, padding=1)
            decoder_layers += [nn.Upsample(scale_factor=2), deconvolution, nn.ReLU()]
        self.decoder = nn.Sequential(*decoder_layers[:-1], nn.Sigmoid())

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the latent code and the output of every encoder block. Doesn't run `decoder`."""
        block_outputs = self.blocks(pixels)
        return functional.max_pool2d(block_outputs[-1], 2), block_outputs
