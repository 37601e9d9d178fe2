"""The choice of ONNX Runtime execution providers."""

import pytest

from serupa.models.encoders.registry import load_model
from serupa.models.encoders.runtime import select_execution_providers

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.mark.pretrained
def test_cuda_is_selected_only_for_unquantized_graph():
    int8_graph, float_graph = load_model("general").graph, load_model("texture").graph
    assert select_execution_providers(int8_graph, [CUDA, CPU]) == [CPU]
    assert select_execution_providers(float_graph, [CUDA, CPU]) == [CUDA, CPU]
    assert select_execution_providers(float_graph, [CPU]) == [CPU]
