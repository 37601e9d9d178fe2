"""A pre-norm transformer block with a fused QKV projection, and the loading of its weights."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from serupa.models.networks.token_merging import TokenMergeSchedule, Tokens

_HEAD_DIM = 64


class AffineParameters(NamedTuple):
    """The weight and the bias of a linear, convolution or normalization layer."""

    weight: Tensor
    bias: Tensor

    @staticmethod
    def from_weights(weights: Mapping[str, Tensor], prefix: str) -> AffineParameters:
        return AffineParameters(weights[f"{prefix}.weight"], weights[f"{prefix}.bias"])

    @staticmethod
    def fuse_qkv(
        query: AffineParameters, key: AffineParameters, value: AffineParameters
    ) -> AffineParameters:
        """Concatenate the three projections, with the attention scale folded into `query`."""
        query = query.scale_output(torch.full_like(query.bias, _HEAD_DIM**-0.5))
        return AffineParameters(*map(torch.cat, zip(query, key, value, strict=True)))

    def scale_output(self, scale: Tensor) -> AffineParameters:
        return AffineParameters(self.weight * scale[:, None], self.bias * scale)

    def load_into[Layer: nn.Module](self, layer: Layer) -> Layer:
        layer.load_state_dict(self._asdict())
        return layer

    def to_linear(self) -> nn.Linear:
        out_features, in_features = self.weight.shape
        layer = nn.utils.skip_init(nn.Linear, in_features, out_features)  # type: ignore[no-untyped-call]
        return self.load_into(layer)

    def to_layer_norm(self) -> nn.LayerNorm:
        return self.load_into(nn.LayerNorm(len(self.weight), eps=1e-6))


class TransformerBlock(nn.Module):
    """Self-attention and an MLP. `qkv` and `mlp` each begin with their layer normalization."""

    def __init__(self, qkv: nn.Sequential, out_proj: nn.Module, mlp: nn.Sequential) -> None:
        super().__init__()
        self.qkv = qkv
        self.merge = out_proj
        """The attention's output projection, which merges the heads. Unrelated to token merging."""
        self.mlp = mlp

    def apply_attention(
        self, tokens: Tokens, cls_token_only: bool = False
    ) -> tuple[Tokens, Tensor]:
        """Return the updated tokens, and the attention weights as (batch, head, query, key).

        With `cls_token_only`, only the first token is updated and returned.
        """
        values = tokens.values
        query, key, value = self.qkv(values).unflatten(2, (3, -1, _HEAD_DIM)).permute(2, 0, 3, 1, 4)
        if cls_token_only:
            values, query = values[:, :1], query[:, :, :1]
        attention = tokens.compute_attention(query @ key.transpose(2, 3))
        values = values + self.merge((attention @ value).transpose(1, 2).flatten(2))
        return tokens._replace(values=values), attention

    def apply_mlp(self, tokens: Tokens) -> Tokens:
        return tokens._replace(values=tokens.values + self.mlp(tokens.values))


def forward_cls_token(
    blocks: nn.ModuleList, embeddings: Tensor, token_merge_schedule: TokenMergeSchedule
) -> tuple[Tensor, list[Tokens]]:
    """Run `blocks`; return the final CLS token and the hidden states of all but the last block.

    The CLS token is the first of `embeddings`. It is never merged, and the last block computes no
    other token.
    """
    *earlier_blocks, last_block = cast(list[TransformerBlock], blocks)
    tokens, hidden_states = Tokens(embeddings), []
    for block_number, block in enumerate(earlier_blocks, start=1):
        tokens, attention = block.apply_attention(tokens)
        if block_number in token_merge_schedule:
            importance = attention.sum(2).sum(1)
            tokens = tokens.merge(importance, token_merge_schedule[block_number], protected_count=1)
        tokens = block.apply_mlp(tokens)
        hidden_states.append(tokens)
    cls_token, _ = last_block.apply_attention(tokens, cls_token_only=True)
    return last_block.apply_mlp(cls_token).values, hidden_states
