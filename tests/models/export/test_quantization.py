"""The layers that limit quantization error."""

import onnxruntime
import pytest
import torch
from torch import nn

from serupa.models.export.onnx_graph import MAX_UNQUANTIZED_DIM, quantize_matmuls
from serupa.models.export.quantization import LowRankFloatLinear, PerTokenScaledLinear
from serupa.models.export.torch_export import export_onnx_graph


def is_quantized(graph):
    return any(node.op_type == "MatMulInteger" for node in graph.graph.node)


def measure_quantization_error(layer, inputs, expected):
    """Return the largest relative L2 error of any token, after int8 quantization of `layer`."""
    graph = quantize_matmuls(export_onnx_graph(layer, {"inputs": inputs}))
    assert is_quantized(graph)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    actual = torch.tensor(session.run(None, {"inputs": inputs.numpy()})[0])
    return ((actual - expected).norm(dim=2) / expected.norm(dim=2)).max()


@pytest.mark.parametrize("seed", range(5))
@torch.no_grad()
def test_rewritten_layers_match_linear_in_float(seed):
    torch.manual_seed(seed)
    linear, inputs = nn.Linear(40, 50), torch.randn(2, 9, 40)
    inputs[0, 0] = 0
    for layer in (PerTokenScaledLinear(linear), LowRankFloatLinear(linear, torch.randn(30, 40))):
        assert torch.allclose(layer(inputs), linear(inputs), atol=1e-5)


@torch.no_grad()
def test_per_token_scaling_limits_error_from_outlier_token():
    torch.manual_seed(0)
    linear, inputs = nn.Linear(40, 50), torch.randn(1, 9, 40)
    inputs[0, 0] *= 1000
    expected = linear(inputs)
    assert measure_quantization_error(linear, inputs, expected) > 0.5
    assert measure_quantization_error(PerTokenScaledLinear(linear), inputs, expected) < 0.03


@pytest.mark.slow
@torch.no_grad()
def test_low_rank_branch_is_exact_in_calibration_subspace():
    torch.manual_seed(0)
    linear, basis = nn.Linear(40, 50), torch.randn(10, 40)
    calibration_inputs, inputs = torch.randn(30, 10) @ basis, torch.randn(1, 9, 10) @ basis
    low_rank_layer, expected = LowRankFloatLinear(linear, calibration_inputs), linear(inputs)
    assert measure_quantization_error(PerTokenScaledLinear(linear), inputs, expected) > 0.003
    assert measure_quantization_error(low_rank_layer, inputs, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("input_shape", [(3, 40), (1, 3, 40)], ids=["Gemm", "MatMul"])
def test_narrow_layer_is_not_quantized(input_shape):
    layer = nn.Linear(40, MAX_UNQUANTIZED_DIM)
    graph = export_onnx_graph(layer, {"inputs": torch.ones(input_shape)})
    assert not is_quantized(quantize_matmuls(graph))
