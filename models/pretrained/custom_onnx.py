"""Wraps a user's ONNX image network with Serupa's input, output and `ModelConfig`.

Never imports torch. The graph and tensor names here are part of `Model.fingerprint`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper
from PIL import Image

from serupa.errors import InvalidValueError, format_error_cause
from serupa.models.encoders.encoder import create_encoder
from serupa.models.encoders.model import PIXELS_INPUT, VECTOR_OUTPUT, Model, ModelConfig
from serupa.models.encoders.runtime import create_onnx_session
from serupa.models.export import onnx_graph

MODULE_INPUT_NAME = "picture"
"""The input name with which a PyTorch module is exported before it is wrapped."""
_WRAPPER_GRAPH_NAME = "own"
_NETWORK_PREFIX = "network/"
_UNFLATTENED_OUTPUT = "as given"
_MAX_DIMENSION = 16_384


@dataclass(frozen=True)
class InputNormalization:
    """The network receives (value - mean) / std for each RGB value in [0, 1]."""

    mean: Sequence[float] = (0, 0, 0)
    std: Sequence[float] = (1, 1, 1)


def make_probe_image(seed: int, width: int, height: int) -> Image.Image:
    """Return smooth random noise, as a test input for a network or its preprocessing."""
    noise = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def get_onnx_input_size(network: onnx.ModelProto) -> int | None:
    """Return the input's fixed height or width, or None if both are dynamic."""
    _, spatial_shape = _parse_input_layout(_get_image_input(network))
    return next((length for length in spatial_shape if length), None)


def wrap_onnx_network(
    network: onnx.ModelProto,
    config: ModelConfig,
    normalization: InputNormalization,
    output_name: str | None,
) -> Model:
    """Return `network` as a validated model. `config.dimension` is replaced by the measured one.

    `output_name` selects the embedding, and may be None if the network has only one output.
    Raises InvalidValueError if the network is unsuitable.
    """
    graph = _build_wrapper_graph(network, config.input_size, normalization, output_name)
    config = config.model_copy(update={"dimension": _measure_dimension(graph, config.input_size)})
    model = Model(config, onnx_graph.serialize_with_model_config(graph, config))
    _validate_embeddings(model)
    return model


def _get_image_input(network: onnx.ModelProto) -> onnx.ValueInfoProto:
    initializer_names = {initializer.name for initializer in network.graph.initializer}
    inputs = [tensor for tensor in network.graph.input if tensor.name not in initializer_names]
    if len(inputs) != 1:
        raise InvalidValueError("network", f"Expected one image input, but got {len(inputs)}.")
    return inputs[0]


def _parse_input_layout(image_input: onnx.ValueInfoProto) -> tuple[bool, list[int]]:
    """Return whether the layout is channels-first, and [height, width] with 0 for dynamic."""
    match [axis.dim_value for axis in image_input.type.tensor_type.shape.dim]:
        case [0 | 1, height, width, 3]:
            return False, [height, width]
        case [0 | 1, 0 | 3, height, width]:
            return True, [height, width]
        case shape:
            raise InvalidValueError(
                "network", f"The input must be one image with three channels, not of shape {shape}."
            )


def _build_wrapper_graph(
    network: onnx.ModelProto,
    input_size: int,
    normalization: InputNormalization,
    output_name: str | None,
) -> onnx.ModelProto:
    """Return a copy of `network` that takes `PIXELS_INPUT` and returns `VECTOR_OUTPUT`."""
    output_names = [tensor.name for tensor in network.graph.output]
    if output_name is None and len(output_names) == 1:
        [output_name] = output_names
    if output_name not in output_names:
        raise InvalidValueError(
            "output", f"Select the embedding among the outputs: {', '.join(output_names)}."
        )
    wrapper = onnx.compose.add_prefix(network, _NETWORK_PREFIX)
    graph, image_input = wrapper.graph, _get_image_input(wrapper)
    network_output = f"{_NETWORK_PREFIX}{output_name}"
    nodes = [
        *_make_preprocessing_nodes(image_input, input_size, normalization),
        *graph.node,
        helper.make_node("Cast", [network_output], [_UNFLATTENED_OUTPUT], to=TensorProto.FLOAT),
        onnx_graph.make_constant_node("row", np.array([1, -1], np.int64)),
        helper.make_node("Reshape", [_UNFLATTENED_OUTPUT, "row"], [VECTOR_OUTPUT]),
    ]
    inputs = [
        onnx_graph.make_pixels_input(input_size),
        *(tensor for tensor in graph.input if tensor != image_input),
    ]
    outputs = [helper.make_tensor_value_info(VECTOR_OUTPUT, TensorProto.FLOAT, None)]
    graph.CopyFrom(
        helper.make_graph(nodes, _WRAPPER_GRAPH_NAME, inputs, outputs, graph.initializer)
    )
    return wrapper


def _make_preprocessing_nodes(
    image_input: onnx.ValueInfoProto, input_size: int, normalization: InputNormalization
) -> list[onnx.NodeProto]:
    """Return the nodes that convert `PIXELS_INPUT` to the scale, layout and type of the input."""
    is_channels_first, (height, width) = _parse_input_layout(image_input)
    if any(length not in (0, input_size) for length in (height, width)):
        raise InvalidValueError(
            "size", f"The network's input is {height} x {width}, not {input_size} x {input_size}."
        )
    element_type = image_input.type.tensor_type.elem_type
    if element_type == TensorProto.UINT8:  # Such a network normalizes its input itself.
        mean, std = np.array([(0,), (1,)], np.float32)
    else:
        mean, std = (255 * np.array([normalization.mean, normalization.std])).astype(np.float32)
    permutation = (0, 3, 1, 2) if is_channels_first else (0, 1, 2, 3)
    return [
        onnx_graph.make_constant_node("mean", mean),
        onnx_graph.make_constant_node("std", std),
        helper.make_node("Cast", [PIXELS_INPUT], ["values"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["values", "mean"], ["centred"]),
        helper.make_node("Div", ["centred", "std"], ["scaled"]),
        helper.make_node("Transpose", ["scaled"], ["ordered"], perm=permutation),
        helper.make_node("Cast", ["ordered"], [image_input.name], to=element_type),
    ]


def _measure_dimension(graph: onnx.ModelProto, input_size: int) -> int:
    """Run the wrapper `graph` once, and return the length of its embedding."""
    inputs = {PIXELS_INPUT: np.asarray(make_probe_image(0, input_size, input_size))[None]}
    # Temporarily expose the output before flattening, to check that it is a vector.
    graph.graph.output.append(
        helper.make_tensor_value_info(_UNFLATTENED_OUTPUT, TensorProto.FLOAT, None)
    )
    try:
        _, output = create_onnx_session(graph.SerializeToString()).run(None, inputs)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise InvalidValueError(
            "network",
            f"Inference failed on an image of {input_size} x {input_size} pixels "
            f"({format_error_cause(error)}).",
        ) from None
    graph.graph.output.pop()
    if output.size not in output.shape or not 1 < output.size <= _MAX_DIMENSION:
        raise InvalidValueError(
            "network",
            f"The output must be one vector of 2 to {_MAX_DIMENSION} values, but has the shape "
            f"{output.shape}; add a pooling layer.",
        )
    return output.size


def _validate_embeddings(model: Model) -> None:
    """Check that the embeddings are finite, deterministic and dependent on the input."""
    encoder, size = create_encoder(model), model.config.input_size
    vector, repeated_vector, different_vector = (
        encoder.infer(make_probe_image(seed, size, size)).vector for seed in (0, 0, 1)
    )
    if not np.isfinite(np.stack([vector, different_vector])).all():
        raise InvalidValueError(
            "network", "The output is not finite; check the weights and the input normalization."
        )
    if not np.allclose(vector, repeated_vector, atol=1e-4 * np.abs(vector).max()):
        raise InvalidValueError(
            "network", "The output is not deterministic, so an image would not match itself."
        )
    if np.array_equal(vector, different_vector):
        raise InvalidValueError("network", "The output is the same vector for different images.")
