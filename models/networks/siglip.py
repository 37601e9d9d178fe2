"""The image and text towers of SigLIP 2 (Tschannen et al., 2025), which share one space.

Both are built from the weights of `google/siglip2-base-patch16-224`.
"""

from collections.abc import Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from serupa.models.networks.token_merging import TokenMergeSchedule, Tokens
from serupa.models.networks.transformer import AffineParameters, TransformerBlock, forward_cls_token

SIGLIP_HIDDEN_SIZE = 768
SIGLIP_INPUT_SIZE = 224
SIGLIP_SEQUENCE_LENGTH = 64
SIGLIP_VOCABULARY_KEY = "text_model.embeddings.token_embedding.weight"
_EOS_TOKEN_ID = 1
"""Padding has the id 0."""
_HEAD_COUNT = 12
_BLOCK_COUNT = 12
_PATCH_SIZE = 16
_REDUCTION_CHUNK_SIZE = 128
_TEXT_MERGE_BLOCK_NUMBER = 2
_MIN_TEXT_KEEP_COUNT = 25


def _load_mlp(weights: Mapping[str, Tensor], norm_prefix: str, mlp_prefix: str) -> nn.Sequential:
    get_parameters = partial(AffineParameters.from_weights, weights)
    return nn.Sequential(
        get_parameters(norm_prefix).to_layer_norm(),
        get_parameters(f"{mlp_prefix}.fc1").to_linear(),
        nn.GELU(approximate="tanh"),
        get_parameters(f"{mlp_prefix}.fc2").to_linear(),
    )


def _load_block(weights: Mapping[str, Tensor], prefix: str) -> TransformerBlock:
    get_parameters = partial(AffineParameters.from_weights, weights)
    qkv = AffineParameters.fuse_qkv(
        *(get_parameters(f"{prefix}.self_attn.{name}_proj") for name in "qkv")
    )
    return TransformerBlock(
        nn.Sequential(get_parameters(f"{prefix}.layer_norm1").to_layer_norm(), qkv.to_linear()),
        get_parameters(f"{prefix}.self_attn.out_proj").to_linear(),
        _load_mlp(weights, f"{prefix}.layer_norm2", f"{prefix}.mlp"),
    )


def _load_blocks(weights: Mapping[str, Tensor], tower_name: str) -> nn.ModuleList:
    return nn.ModuleList(
        _load_block(weights, f"{tower_name}.encoder.layers.{index}")
        for index in range(_BLOCK_COUNT)
    )


def extract_patches(pixels: Tensor) -> Tensor:
    """Return the patches of uint8 `pixels` as (batch, patch, value), less 128."""
    grid_size = SIGLIP_INPUT_SIZE // _PATCH_SIZE
    patch_grid = pixels.reshape(-1, grid_size, _PATCH_SIZE, grid_size, _PATCH_SIZE * 3)
    return patch_grid.transpose(2, 3).flatten(3).flatten(1, 2).float() - 128


class _AttentionPooling(nn.Module):
    """Multi-head attention pooling (MAP), whose query is a learned constant.

    The key projection is therefore folded into the query, and the value projection is applied once,
    after pooling.
    """

    probes: Tensor
    """Each head's query, multiplied by its key projection: (head, channel)."""
    values: Tensor
    """The weights of the value projection."""
    value_bias: Tensor

    def __init__(self, weights: Mapping[str, Tensor], prefix: str) -> None:
        super().__init__()
        qkv_weight = weights[f"{prefix}.attention.in_proj_weight"]
        qkv_bias = weights[f"{prefix}.attention.in_proj_bias"]
        query_weight, key_weight, value_weight = qkv_weight.view(
            3, _HEAD_COUNT, -1, SIGLIP_HIDDEN_SIZE
        )
        query_bias, _, value_bias = qkv_bias.view(3, _HEAD_COUNT, -1)
        query = query_weight @ weights[f"{prefix}.probe"].flatten() + query_bias
        probes = torch.einsum("hc,hcw->hw", query, key_weight) / query.shape[1] ** 0.5
        self.register_buffer("probes", probes)
        self.register_buffer("values", value_weight.clone())
        self.register_buffer("value_bias", value_bias.clone())
        out_proj = AffineParameters.from_weights(weights, f"{prefix}.attention.out_proj")
        self.merge = out_proj.to_linear()
        """The attention's output projection, as in `TransformerBlock`."""
        self.mlp = _load_mlp(weights, f"{prefix}.layernorm", f"{prefix}.mlp")

    def compute_attention(self, tokens: Tokens) -> Tensor:
        """Return the attention weights, with the shape (batch, head, token)."""
        # Sum in fixed chunks: ONNX Runtime splits a long reduction by its thread count, and a
        # rounding difference can change which tokens are merged.
        probes = torch.unflatten(self.probes, 1, (-1, _REDUCTION_CHUNK_SIZE)).transpose(0, 1)
        values = torch.unflatten(tokens.values, 2, (-1, _REDUCTION_CHUNK_SIZE)).permute(0, 2, 3, 1)
        return tokens.compute_attention((probes @ values).sum(1))

    def forward(self, tokens: Tokens) -> Tensor:
        context = self.compute_attention(tokens) @ tokens.values
        head_outputs = (self.values @ context[..., None])[..., 0] + self.value_bias
        pooled = self.merge(head_outputs.flatten(1)[:, None])
        return (pooled + self.mlp(pooled))[:, 0]


class SiglipImageModel(nn.Module):
    """The image tower, with token merging. Takes uint8 pixels of shape (batch, 224, 224, 3)."""

    positions: Tensor

    def __init__(
        self, weights: Mapping[str, Tensor], token_merge_schedule: TokenMergeSchedule
    ) -> None:
        super().__init__()
        self.token_merge_schedule = token_merge_schedule
        get_parameters = partial(AffineParameters.from_weights, weights)
        kernel, bias = get_parameters("vision_model.embeddings.patch_embedding")
        # The input normalization is folded in. The bias corrects the offset of 128 to 127.5.
        kernel = kernel.permute(0, 2, 3, 1).flatten(1) / 127.5
        self.patches: nn.Module = AffineParameters(kernel, bias + kernel.sum(1) / 2).to_linear()
        self.register_buffer(
            "positions", weights["vision_model.embeddings.position_embedding.weight"]
        )
        self.blocks = _load_blocks(weights, "vision_model")
        self.norm = get_parameters("vision_model.post_layernorm").to_layer_norm()
        self.pooling = _AttentionPooling(weights, "vision_model.head")

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tokens]]:
        """Return the L2-normalized pooled output, and the hidden states after each block."""
        tokens = Tokens(self.patches(extract_patches(pixels)) + self.positions)
        hidden_states = []
        for block_number, block in enumerate(cast(list[TransformerBlock], self.blocks), start=1):
            tokens, _ = block.apply_attention(tokens)
            if block_number in self.token_merge_schedule:
                # The pooling head's attention at this block predicts its attention at the last.
                importance = self.pooling.compute_attention(tokens.apply_layer(self.norm)).sum(1)
                tokens = tokens.merge(importance, self.token_merge_schedule[block_number])
            tokens = block.apply_mlp(tokens)
            hidden_states.append(tokens)
        return functional.normalize(self.pooling(tokens.apply_layer(self.norm))), hidden_states


class SiglipTextModel(nn.Module):
    """The text tower. Takes 64 token ids and their embeddings, without an attention mask."""

    positions: Tensor
    special_embeddings: Tensor
    """Those of padding and of the end token, which are too sensitive to be quantized."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        get_parameters = partial(AffineParameters.from_weights, weights)
        special_embeddings = weights[SIGLIP_VOCABULARY_KEY][: _EOS_TOKEN_ID + 1]
        self.register_buffer("special_embeddings", special_embeddings.clone())
        self.register_buffer(
            "positions", weights["text_model.embeddings.position_embedding.weight"]
        )
        self.blocks = _load_blocks(weights, "text_model")
        self.norm = get_parameters("text_model.final_layer_norm").to_layer_norm()
        self.head = get_parameters("text_model.head").to_linear()

    def forward(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        is_text = token_ids > _EOS_TOKEN_ID
        special_embeddings = self.special_embeddings[token_ids.clamp(max=_EOS_TOKEN_ID)]
        embeddings = torch.where(is_text[..., None], embeddings, special_embeddings)
        # Padding tokens are largely redundant, so a shorter text keeps fewer tokens.
        text_length = is_text.sum(1).max()
        unclamped_count = _MIN_TEXT_KEEP_COUNT + text_length * 3 // 2
        keep_count = cast(int, unclamped_count.clamp(max=SIGLIP_SEQUENCE_LENGTH - 1).item())
        # The last token is pooled. Reversing the sequence gives it the position of a CLS token.
        reversed_tokens = (embeddings + self.positions).flip(1)
        pooled, _ = forward_cls_token(
            self.blocks, reversed_tokens, {_TEXT_MERGE_BLOCK_NUMBER: keep_count}
        )
        return functional.normalize(self.head(self.norm(pooled))[:, 0])
