"""The `semantic` encoder: SigLIP 2, for search by image content and by text.

Both towers use token merging, SmoothQuant and dynamic int8 quantization. They are calibrated on
synthetic images and fixed texts, so that the export is reproducible and needs no dataset.
"""

from collections.abc import Sequence
from itertools import product
from typing import cast

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, normalizers
from torch import Tensor, nn
from torch.nn import functional

from serupa.models.encoders.local_descriptors import LOCAL_DESCRIPTOR_DIMENSION
from serupa.models.encoders.model import LOCAL_DESCRIPTORS_OUTPUT, VECTOR_OUTPUT
from serupa.models.encoders.preprocessing import preprocess_image
from serupa.models.export.quantization import (
    LowRankFloatLinear,
    PerTokenScaledLinear,
    apply_smoothquant,
    collect_layer_inputs,
)
from serupa.models.networks import siglip
from serupa.models.networks.token_merging import Tokens
from serupa.models.pretrained.calibration import draw_dead_leaves, generate_pattern_images
from serupa.models.pretrained.network import PretrainedImageNetwork, PretrainedTextNetwork, Weights

_STYLE_LAYERS = (6, 10)
"""The 1-based blocks whose mean tokens form the style features."""
_STYLE_DIMENSION = 256
_STYLE_WEIGHT = 0.57
"""The norm of the style features, beside an embedding of norm 1."""
_STYLE_RIDGE = 0.02
"""Regularizes their whitening, as a fraction of the largest variance."""
_LOCAL_DESCRIPTOR_LAYER = 10
_DEAD_LEAVES_COUNT = 96
_CALIBRATION_BATCH_SIZE = 16
_TOKEN_MERGE_SCHEDULE = {7: 128, 9: 88}
"""Reduces the 196 tokens. It saves 25% of the compute, with about the error of quantization."""

# Submodule paths in `SiglipImageModel.blocks`, after SmoothQuant has inserted its scaling layers:
# `merge` is the attention's output projection, and `mlp.1` and `mlp.4` are the MLP's linear layers.
_TOKEN_OUTLIER_LAYERS = ("0.mlp.4", "5.mlp.4")
"""The layers in which a few tokens have far larger activations than the others."""
_BACKGROUND_SENSITIVE_LAYERS = ("0.merge", "0.mlp.1")
"""The layers whose quantization error would add spurious texture to a uniform background."""

_BACKGROUND_COLORS = (*product((0, 255), repeat=3), *((gray,) * 3 for gray in (64, 128, 192, 255)))
"""The corners of the RGB cube, and grays. White is the most common background, so occurs twice."""
_EMPTY_TEXT_WEIGHT = 0.5
_CALIBRATION_TEXTS = (
    "cloth",
    "shoes",
    "flowers",
    "a photo of a cat",
    "orange juice 1 litre",
    "an old wooden chair in a museum",
    "green fields seen from above, with a river and a road",
    "portrait of a woman wearing a hat, oil on canvas, 1890",
    "kain batik tulis",
    "шёлковый платок",
    "青い花瓶",
    "سجادة حمراء",
)


class _StyleHead(nn.Module):
    """Whitens the mean tokens of `_STYLE_LAYERS`, and reduces them by a random projection."""

    mean: Tensor
    deviation: Tensor
    directions: Tensor
    """Each layer's principal directions, with the shape (layer, direction, channel)."""
    transposed_directions: Tensor
    shrinkage: Tensor
    projection: Tensor

    def __init__(self, token_means: Tensor, mean: Tensor) -> None:
        """`token_means` are calibration samples of shape (image, layer, channel)."""
        super().__init__()
        deviation = token_means.std(0)
        standardized = ((token_means - token_means.mean(0)) / deviation).transpose(0, 1)
        _, singular_values, directions = torch.linalg.svd(standardized, full_matrices=False)
        relative_variances = (singular_values / singular_values[:, :1]) ** 2
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)
        self.register_buffer("directions", directions.contiguous())
        self.register_buffer("transposed_directions", directions.transpose(1, 2).contiguous())
        self.register_buffer("shrinkage", 1 - (1 + relative_variances / _STYLE_RIDGE).rsqrt())
        # An orthogonal random projection approximately preserves distances for any type of image.
        random_matrix = np.random.default_rng(0).normal(size=(mean.numel(), _STYLE_DIMENSION))
        self.register_buffer("projection", torch.tensor(np.linalg.qr(random_matrix)[0]).float())

    def forward(self, token_means: Tensor) -> Tensor:
        standardized = (token_means - self.mean) / self.deviation
        # Element-wise products stay in float32, whereas a MatMul would be quantized. Only a sum
        # over the last axis is independent of ONNX Runtime's thread count.
        coefficients = (standardized[:, :, None] * self.directions).sum(3) * self.shrinkage
        whitened = standardized - (coefficients[:, :, None] * self.transposed_directions).sum(3)
        features = functional.normalize(whitened, dim=2).flatten(1)
        return functional.normalize(features @ self.projection)


class _LocalDescriptorHead(nn.Module):
    """Reduces unit tokens to local descriptors, by PCA whitening."""

    mean: Tensor
    projection: Tensor

    def __init__(self, tokens: Tensor) -> None:
        """`tokens` are calibration samples of shape (token, channel)."""
        super().__init__()
        unit_tokens = functional.normalize(tokens)
        variances, directions = torch.linalg.eigh(unit_tokens.T.double().cov())
        projection = (directions * variances.clamp(min=1e-12).rsqrt()).float()
        self.register_buffer("mean", unit_tokens.mean(0))
        self.register_buffer("projection", projection[:, -LOCAL_DESCRIPTOR_DIMENSION:].contiguous())

    def forward(self, tokens: Tensor) -> Tensor:
        centered_tokens = functional.normalize(tokens, dim=2) - self.mean
        return functional.normalize(centered_tokens @ self.projection, dim=2)


class SemanticNetwork(PretrainedImageNetwork):
    """Returns SigLIP's embedding followed by style features, and also local descriptors."""

    input_size = siglip.SIGLIP_INPUT_SIZE
    dimension = siglip.SIGLIP_HIDDEN_SIZE + _STYLE_DIMENSION
    uses_int8 = True
    output_names = VECTOR_OUTPUT, LOCAL_DESCRIPTORS_OUTPUT

    @torch.no_grad()
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.network = siglip.SiglipImageModel(weights, _TOKEN_MERGE_SCHEDULE)
        pattern_images = generate_pattern_images(np.random.default_rng(0), self.input_size)
        patterns = self._stack_images(pattern_images)
        pattern_means = _compute_token_means(apply_smoothquant(self.network, patterns)[1])
        self._replace_quantization_sensitive_layers(patterns)
        scene_means, scene_tokens = self._embed_dead_leaves()
        self.style = _StyleHead(torch.cat([scene_means, pattern_means]), scene_means.mean(0))
        self.local = _LocalDescriptorHead(scene_tokens)

    def _stack_images(self, images: list[Image.Image]) -> Tensor:
        return torch.tensor(np.stack([preprocess_image(item, self.input_size) for item in images]))

    def _embed_dead_leaves(self) -> tuple[Tensor, Tensor]:
        """Return the mean tokens of generated scenes, and their tokens for local descriptors."""
        rng, means, tokens = np.random.default_rng(0), [], []
        for _ in range(_DEAD_LEAVES_COUNT // _CALIBRATION_BATCH_SIZE):
            images = [
                draw_dead_leaves(rng, self.input_size) for _ in range(_CALIBRATION_BATCH_SIZE)
            ]
            _, hidden_states = self.network(self._stack_images(images))
            means.append(_compute_token_means(hidden_states))
            tokens.append(hidden_states[_LOCAL_DESCRIPTOR_LAYER - 1].values.flatten(0, 1))
        return torch.cat(means), torch.cat(tokens)

    def _replace_quantization_sensitive_layers(self, patterns: Tensor) -> None:
        blocks = self.network.blocks
        colors = torch.tensor(_BACKGROUND_COLORS, dtype=torch.uint8)
        backgrounds = colors[:, None, None].expand(-1, self.input_size, self.input_size, -1)
        layers = {
            path: cast(nn.Linear, blocks.get_submodule(path))
            for path in _BACKGROUND_SENSITIVE_LAYERS + _TOKEN_OUTLIER_LAYERS
        }
        observed_layers = [layers[path] for path in _BACKGROUND_SENSITIVE_LAYERS]
        _, layer_inputs = collect_layer_inputs(
            self.network, [backgrounds], observed_layers, lambda inputs: inputs
        )
        for path in _BACKGROUND_SENSITIVE_LAYERS:
            blocks.set_submodule(path, LowRankFloatLinear(layers[path], layer_inputs[layers[path]]))
        for path in _TOKEN_OUTLIER_LAYERS:
            blocks.set_submodule(path, PerTokenScaledLinear(layers[path]))
        # The rounding errors of these weights would be multiplied by each patch's mean color.
        patch_embedding = cast(nn.Linear, self.network.patches)
        patches = siglip.extract_patches(patterns).flatten(0, 1)
        self.network.patches = LowRankFloatLinear(patch_embedding, patches)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        pooled_output, hidden_states = self.network(pixels)
        style_features = _STYLE_WEIGHT * self.style(_compute_token_means(hidden_states))
        embedding = functional.normalize(torch.cat([pooled_output, style_features], dim=1))
        return embedding, self.local(hidden_states[_LOCAL_DESCRIPTOR_LAYER - 1].values)


class SemanticTextNetwork(PretrainedTextNetwork):
    """SigLIP's text embedding, padded with zeros for the style features.

    A part of the empty text's embedding is subtracted, which demotes the images that are near to
    every text, as distribution normalization does (Zhou et al., 2023). The result isn't normalized
    again, so that a text's weight beside a query image doesn't depend on its length.
    """

    sequence_length = siglip.SIGLIP_SEQUENCE_LENGTH
    offset: Tensor

    @torch.no_grad()
    def __init__(self, weights: Weights, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.network = siglip.SiglipTextModel(weights)
        self.vocabulary = weights[siglip.SIGLIP_VOCABULARY_KEY].numpy()
        self.tokenizer = tokenizer  # It pads to `sequence_length`.
        # Turkish İ would become an i with a combining dot.
        case_folding = normalizers.Replace("İ", "i"), normalizers.Lowercase()
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.NFKC(), *case_folding, tokenizer.normalizer]
        )
        apply_smoothquant(self.network, *self._make_inputs(_CALIBRATION_TEXTS))
        self.register_buffer("offset", _EMPTY_TEXT_WEIGHT * self.network(*self._make_inputs([""])))

    def _make_inputs(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        token_ids = np.array([self.tokenizer.encode(text).ids for text in texts])
        return torch.tensor(token_ids), torch.tensor(self.vocabulary[token_ids])

    def forward(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        embedding = self.network(token_ids, embeddings) - self.offset
        return functional.pad(embedding, (0, _STYLE_DIMENSION))


def _compute_token_means(hidden_states: list[Tokens]) -> Tensor:
    """Return the mean token of each style layer, with the shape (batch, layer, channel)."""
    return torch.stack([hidden_states[number - 1].compute_mean() for number in _STYLE_LAYERS], 1)
