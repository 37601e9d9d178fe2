"""Rewrites of linear layers that keep their float output and reduce their int8 quantization error.

They are applied before the export; `onnx_graph.quantize_matmuls` then quantizes the graph.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from serupa.models.export.onnx_graph import MAX_UNQUANTIZED_DIM


class PerTokenScaledLinear(nn.Module):
    """A linear layer with per-token activation scaling.

    Dynamic quantization uses one scale per tensor, so outlier tokens would otherwise leave the
    other tokens only a few quantization levels.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, inputs: Tensor) -> Tensor:
        return _apply_per_token_matmul(inputs, self.linear.weight.T) + self.linear.bias


class LowRankFloatLinear(nn.Module):
    """A linear layer split into a low-rank float32 branch and a quantized residual branch.

    The float32 branch handles the top principal directions of `calibration_inputs`, which has the
    shape (token, channel). The residual branch uses per-token scaling.
    """

    directions: Tensor
    exact_weights: Tensor
    """The weights of the float32 branch."""
    other_weights: Tensor
    """The weights of the residual branch."""
    bias: Tensor

    @torch.no_grad()
    def __init__(self, linear: nn.Linear, calibration_inputs: Tensor) -> None:
        super().__init__()
        eigenvectors = torch.linalg.eigh(calibration_inputs.T @ calibration_inputs).eigenvectors
        directions = eigenvectors[:, -MAX_UNQUANTIZED_DIM:]
        low_rank_weights = (linear.weight @ directions).T
        self.register_buffer("directions", directions.contiguous())
        self.register_buffer("exact_weights", low_rank_weights.contiguous())
        # Project the directions out, so that the input's rounding errors along them have no effect.
        self.register_buffer("other_weights", linear.weight.T - directions @ low_rank_weights)
        self.register_buffer("bias", linear.bias.detach())

    def forward(self, inputs: Tensor) -> Tensor:
        coefficients = inputs @ self.directions
        residual = inputs - coefficients @ self.directions.T
        residual_output = _apply_per_token_matmul(residual, self.other_weights)
        return residual_output + (coefficients @ self.exact_weights + self.bias)


def _apply_per_token_matmul(inputs: Tensor, weights: Tensor) -> Tensor:
    """Return `inputs @ weights`, with each token scaled to [-1, 1] for the multiplication."""
    abs_max = inputs.abs().amax(-1, keepdim=True).clamp(min=1e-6)
    return (inputs / abs_max) @ weights * abs_max


class _ChannelScale(nn.Module):
    gain: Tensor

    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.register_buffer("gain", gain)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.gain


@torch.no_grad()
def collect_layer_inputs[Summary](
    network: nn.Module,
    calibration_inputs: Sequence[Tensor],
    layers: Iterable[nn.Module],
    summarize_inputs: Callable[[Tensor], Summary],
) -> tuple[Any, dict[nn.Module, Summary]]:
    """Call `network` with `calibration_inputs`; return its output and a summary of each layer.

    `summarize_inputs` receives a layer's input, flattened to the shape (token, channel).
    """
    summaries: dict[nn.Module, Summary] = {}

    def record_inputs(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        summaries[layer] = summarize_inputs(arguments[0].flatten(0, -2))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record_inputs))
        return network(*calibration_inputs), summaries


@torch.no_grad()
def apply_smoothquant(network: nn.Module, *calibration_inputs: Tensor) -> Any:
    """Apply SmoothQuant (Xiao et al., 2023) in place; return the output for the inputs.

    It divides each input channel of a linear layer by a scale and multiplies the weights by it,
    which moves the range of outlier channels from the activations into the weights. It applies to
    every `nn.Linear` that follows another layer in an `nn.Sequential`.
    """
    targets = list(_iter_smoothing_targets(network))
    linear_layers = (linear for _, _, linear in targets)
    output, input_ranges = collect_layer_inputs(
        network, calibration_inputs, linear_layers, lambda inputs: inputs.aminmax(dim=0)
    )
    for sequential, previous_layer, linear in targets:
        minimum, maximum = input_ranges[linear]
        if isinstance(previous_layer, nn.LayerNorm):
            # Its affine parameters absorb a shift and the scale at no run-time cost.
            center = (minimum + maximum) / 2
            scale = _compute_smoothing_scale((maximum - minimum) / 2, linear)
            previous_layer.weight.div_(scale)
            previous_layer.bias.sub_(center).div_(scale)
            linear.bias.add_(linear.weight @ center)
        else:
            scale = _compute_smoothing_scale(torch.maximum(-minimum, maximum), linear)
            sequential.insert(list(sequential).index(linear), _ChannelScale(1 / scale))
        linear.weight.mul_(scale)
    return output


def _iter_smoothing_targets(
    network: nn.Module,
) -> Iterator[tuple[nn.Sequential, nn.Module, nn.Linear]]:
    """Yield (container, previous layer, linear layer) for each layer that can be smoothed."""
    for module in network.modules():
        if isinstance(module, nn.Sequential):
            for previous_layer, layer in pairwise(module):
                if isinstance(layer, nn.Linear):
                    yield module, previous_layer, layer


def _compute_smoothing_scale(activation_abs_max: Tensor, linear: nn.Linear) -> Tensor:
    """Return SmoothQuant's scale for each input channel, with a migration strength of 0.5."""
    # A channel with small activations during calibration may have large ones for other inputs.
    lower_bound = max(float(activation_abs_max.median()), 1e-3)
    return (activation_abs_max.clamp(min=lower_bound) / linear.weight.abs().amax(0)).sqrt()
