"""DINOv2-small (Oquab et al., 2023), with LayerScale folded into the linear layers."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from serupa.models.networks.layers import normalize_imagenet
from serupa.models.networks.token_merging import TokenMergeSchedule
from serupa.models.networks.transformer import AffineParameters, TransformerBlock, forward_cls_token

DINOV2_HIDDEN_SIZE = 384
_BLOCK_COUNT = 12
_PATCH_SIZE = 14
_PRETRAINED_GRID_SIZE = 37


def _load_block(weights: Mapping[str, Tensor], prefix: str) -> TransformerBlock:
    def get_parameters(layer_name: str) -> AffineParameters:
        return AffineParameters.from_weights(weights, f"{prefix}.{layer_name}")

    qkv = AffineParameters.fuse_qkv(
        *(get_parameters(f"attention.attention.{name}") for name in ("query", "key", "value"))
    )
    attention_scale = weights[f"{prefix}.layer_scale1.lambda1"]
    mlp_scale = weights[f"{prefix}.layer_scale2.lambda1"]
    return TransformerBlock(
        nn.Sequential(get_parameters("norm1").to_layer_norm(), qkv.to_linear()),
        get_parameters("attention.output.dense").scale_output(attention_scale).to_linear(),
        nn.Sequential(
            get_parameters("norm2").to_layer_norm(),
            get_parameters("mlp.fc1").to_linear(),
            nn.GELU(),
            get_parameters("mlp.fc2").scale_output(mlp_scale).to_linear(),
        ),
    )


def _interpolate_position_embeddings(embeddings: Tensor, grid_size: int) -> Tensor:
    """Resize the patches' position embeddings to `grid_size`; return (1, patch, channel)."""
    grid = embeddings[0, 1:].T.reshape(
        1, DINOV2_HIDDEN_SIZE, _PRETRAINED_GRID_SIZE, _PRETRAINED_GRID_SIZE
    )
    grid = functional.interpolate(grid, size=grid_size, mode="bicubic")
    return grid.flatten(2).transpose(1, 2).contiguous()


class Dinov2(nn.Module):
    """Built from the weights of `facebook/dinov2-small`, for square images of `input_size`."""

    positions: Tensor
    class_token: Tensor

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        input_size: int,
        feature_layers: tuple[int, ...],
        token_merge_schedule: TokenMergeSchedule,
    ) -> None:
        super().__init__()
        self.feature_layers = feature_layers
        self.token_merge_schedule = token_merge_schedule
        self.patches = AffineParameters.from_weights(
            weights, "embeddings.patch_embeddings.projection"
        ).load_into(nn.Conv2d(3, DINOV2_HIDDEN_SIZE, _PATCH_SIZE, _PATCH_SIZE))
        positions = weights["embeddings.position_embeddings"]
        self.register_buffer(
            "positions", _interpolate_position_embeddings(positions, input_size // _PATCH_SIZE)
        )
        self.register_buffer("class_token", weights["embeddings.cls_token"] + positions[:, :1])
        self.blocks = nn.ModuleList(
            _load_block(weights, f"encoder.layer.{index}") for index in range(_BLOCK_COUNT)
        )
        self.norm = AffineParameters.from_weights(weights, "layernorm").to_layer_norm()

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the final CLS token, then the mean patch token of each of `feature_layers`.

        `feature_layers` are 1-based block numbers. Each result is L2-normalized.
        """
        patches = self.patches(normalize_imagenet(pixels)).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token, patches + self.positions], dim=1)
        cls_token, hidden_states = forward_cls_token(self.blocks, tokens, self.token_merge_schedule)
        patch_means = (
            hidden_states[block_number - 1].apply_layer(self.norm).compute_mean(start=1)
            for block_number in self.feature_layers
        )
        features = (self.norm(cls_token[:, 0]), *patch_means)
        return [functional.normalize(feature) for feature in features]
