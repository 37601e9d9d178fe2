"""Exports a PyTorch module as an ONNX graph.

The attribute names of submodules, parameters and buffers become the graph's initializer names, and
so are part of `Model.fingerprint`. Renaming one in a pretrained network requires a new
`PretrainedSpec.version`, and an update of the layer paths in `pretrained/semantic.py`.
"""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from serupa.models.encoders.model import PIXELS_INPUT, VECTOR_OUTPUT
from serupa.models.export.onnx_graph import ONNX_OPSET, suppress_exporter_warnings


def make_example_input(size: int) -> dict[str, Tensor]:
    """Return the `example_inputs` for a module that takes one uint8 image of `size` x `size`."""
    return {PIXELS_INPUT: torch.zeros(1, size, size, 3, dtype=torch.uint8)}


def export_onnx_graph(
    module: nn.Module,
    example_inputs: dict[str, Tensor],
    output_names: Sequence[str] = (VECTOR_OUTPUT,),
) -> onnx.ModelProto:
    """Trace `module` in evaluation mode. The keys of `example_inputs` become the input names."""
    with suppress_exporter_warnings():
        program = torch.onnx.export(
            module.eval(),
            tuple(example_inputs.values()),
            input_names=list(example_inputs),
            output_names=list(output_names),
            opset_version=ONNX_OPSET,
            verbose=False,
        )
    assert program is not None
    model_proto: onnx.ModelProto = program.model_proto
    # The exporter's metadata contains stack traces, with paths on the user's machine.
    graph = model_proto.graph
    for element in (graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
        element.ClearField("metadata_props")
    graph.ClearField("value_info")
    return model_proto
