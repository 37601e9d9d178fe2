"""Quantizes, combines and serializes ONNX graphs. Never imports torch."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from serupa.models.encoders.model import (
    MODEL_CONFIG_KEY,
    PIXELS_INPUT,
    VECTOR_OUTPUT,
    Model,
    ModelConfig,
)

ONNX_OPSET = 20
MAX_UNQUANTIZED_DIM = 16
"""A weight matrix with at most this many rows or columns is cheap, so it stays in float32."""
_ENSEMBLE_GRAPH_NAME = "side by side"
"""Stored in model files, so it is part of `Model.fingerprint`."""


@contextmanager
def suppress_exporter_warnings() -> Iterator[None]:
    """Silence the exporter's and the quantizer's warnings, which concern only their internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


def quantize_matmuls(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Apply dynamic int8 quantization to the matrix multiplications of `graph`.

    Weights are quantized per channel, and activations per tensor at run time. Weight matrices
    within `MAX_UNQUANTIZED_DIM` are excluded.
    """
    narrow_weight_names = {
        initializer.name
        for initializer in graph.graph.initializer
        if len(initializer.dims) == 2 and min(initializer.dims) <= MAX_UNQUANTIZED_DIM
    }
    excluded_nodes = [node.name for node in graph.graph.node if narrow_weight_names & {*node.input}]
    with suppress_exporter_warnings(), tempfile.TemporaryDirectory() as temporary_directory:
        output_path = Path(temporary_directory, "int8.onnx")
        quantization.quantize_dynamic(
            graph,
            output_path,
            op_types_to_quantize=["MatMul"],
            # The quantizer first rewrites each Gemm as a MatMul, with a suffix on its name.
            nodes_to_exclude=[*excluded_nodes, *(f"{name}_MatMul" for name in excluded_nodes)],
            per_channel=True,
            # 7-bit weights: with 8 bits, the accumulator saturates on AVX2 CPUs without VNNI.
            reduce_range=True,
        )
        return onnx.load(output_path)


def serialize_with_metadata_property(graph: onnx.ModelProto, key: str, value: str) -> bytes:
    """Replace the metadata properties of `graph` with `key` and `value`, and serialize it."""
    helper.set_model_props(graph, {key: value})
    return graph.SerializeToString()


def serialize_with_model_config(graph: onnx.ModelProto, config: ModelConfig) -> bytes:
    return serialize_with_metadata_property(graph, MODEL_CONFIG_KEY, config.model_dump_json())


def make_constant_node(name: str, values: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))


def make_pixels_input(size: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(PIXELS_INPUT, TensorProto.UINT8, (1, size, size, 3))


def build_ensemble_graph(models: Mapping[str, Model], output_name: str) -> onnx.ModelProto:
    """Return a graph that concatenates the vectors of `models` into `output_name`.

    Its input has the largest of their input sizes, and is downscaled for the other models.
    """
    input_size = max(model.config.input_size for model in models.values())
    nodes, initializers = [], list[TensorProto]()
    for name, model in models.items():
        subgraph = onnx.compose.add_prefix(onnx.load_from_string(model.graph or b""), f"{name}/")
        nodes += _make_resize_nodes(f"{name}/{PIXELS_INPUT}", input_size, model.config.input_size)
        nodes += subgraph.graph.node
        initializers += subgraph.graph.initializer
    vector_names = [f"{name}/{VECTOR_OUTPUT}" for name in models]
    nodes.append(helper.make_node("Concat", vector_names, [output_name], axis=1))
    output_shape = 1, sum(model.config.dimension for model in models.values())
    output = helper.make_tensor_value_info(output_name, TensorProto.FLOAT, output_shape)
    inputs = [make_pixels_input(input_size)]
    ensemble = helper.make_model(
        helper.make_graph(nodes, _ENSEMBLE_GRAPH_NAME, inputs, [output], initializers),
        opset_imports=[helper.make_opsetid("", ONNX_OPSET)],
        ir_version=subgraph.ir_version,
    )
    # This drops the nodes of the models' other outputs, such as local descriptors.
    return onnx.utils.Extractor(ensemble).extract_model([PIXELS_INPUT], [output_name])


def _make_resize_nodes(output_name: str, input_size: int, output_size: int) -> list[onnx.NodeProto]:
    """Return the nodes that resize `PIXELS_INPUT` to `output_size`, as `output_name`."""
    if input_size == output_size:
        return [helper.make_node("Identity", [PIXELS_INPUT], [output_name])]
    shape_name = f"{output_name}/shape"
    return [
        make_constant_node(shape_name, np.array([1, output_size, output_size, 3], np.int64)),
        helper.make_node(
            "Resize", [PIXELS_INPUT, "", "", shape_name], [output_name], mode="linear", antialias=1
        ),
    ]
