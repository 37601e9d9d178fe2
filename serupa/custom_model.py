"""`serupa.make_model`: converts a user's network to a model file."""

import os
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import onnx
from google.protobuf.message import DecodeError
from PIL import Image
from pydantic import Field, SkipValidation

from serupa.atomic import check_writable, write_atomically
from serupa.errors import InvalidValueError, format_error_cause
from serupa.models.encoders.metric import Metric
from serupa.models.encoders.model import ModelConfig, ResizeCropConfig
from serupa.models.pretrained import custom_onnx
from serupa.options import PathLike
from serupa.validation import validate_arguments

if TYPE_CHECKING:
    from torch.nn import Module
else:
    Module = Any

_EdgeLength = Annotated[int, Field(ge=8, le=2048)]
_FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]
_PositiveFloat = Annotated[_FiniteFloat, Field(gt=0)]


@validate_arguments
def make_model(
    network: SkipValidation[Module | str | os.PathLike[str]],
    *,
    out: PathLike,
    mean: tuple[_FiniteFloat, _FiniteFloat, _FiniteFloat],
    std: tuple[_PositiveFloat, _PositiveFloat, _PositiveFloat],
    size: _EdgeLength | None = None,
    resize: _EdgeLength | None = None,
    output: str | None = None,
    metric: Metric = "cosine",
) -> Path:
    """Write a model file to `out`, from a PyTorch module or an ONNX file that embeds one image.

    The image is resized to `size` x `size`. With `resize`, its shorter edge is instead resized to
    that length, and its center is cropped to `size`. The network receives (value - `mean`) / `std`
    for each RGB value in [0, 1]. `output` names the embedding if there are several outputs.
    """
    output_path = Path(out)
    check_writable(output_path)
    if isinstance(network, str | os.PathLike):
        graph = _read_onnx_file(Path(network).expanduser(), output_path)
        size = _validate_input_size(size or custom_onnx.get_onnx_input_size(graph), resize)
    else:
        size = _validate_input_size(size, resize)
        graph = _export_module(network, size)
    resize_crop = ResizeCropConfig(
        resize_size=resize or size,
        preserves_aspect_ratio=bool(resize),
        resample=Image.Resampling.BICUBIC,
    )
    config = ModelConfig(
        architecture=output_path.stem,
        input_size=size,
        resize_crop=resize_crop,
        dimension=0,
        metric=metric,
    )
    normalization = custom_onnx.InputNormalization(mean, std)
    model = custom_onnx.wrap_onnx_network(graph, config, normalization, output)
    with write_atomically(output_path) as file:
        file.write(model.graph or b"")
    return output_path


def _validate_input_size(size: int | None, resize: int | None) -> int:
    """Return `size`, after checking that it is known and compatible with `resize`."""
    if size is None:
        raise InvalidValueError("size", "Pass the network's input size in pixels, such as 224.")
    max_resize = size * 3 // 2  # The edge length that `compute_decode_min_edge` guarantees.
    if resize and not size <= resize <= max_resize:
        raise InvalidValueError(
            "resize", f"Expected a value from {size} to {max_resize}, but got {resize}."
        )
    return size


def _read_onnx_file(path: Path, output_path: Path) -> onnx.ModelProto:
    if output_path.exists() and output_path.samefile(path):
        raise InvalidValueError(
            "out", f"Writing {output_path} would overwrite `network`; pass a different path."
        )
    try:
        return onnx.load(path, format="protobuf")
    except DecodeError:
        raise InvalidValueError(
            "network",
            f"{path} is not an ONNX file; to use a checkpoint, load it and pass the module.",
        ) from None


def _export_module(module: Any, input_size: int) -> onnx.ModelProto:
    import torch  # A lazy import, since an ONNX file doesn't require torch.

    from serupa.models.export import torch_export

    if not isinstance(module, torch.nn.Module):
        raise InvalidValueError(
            "network",
            f"Expected a PyTorch module or an ONNX file's path, but got {type(module).__name__}.",
        )
    try:
        # Export a copy, so that the caller's module keeps its mode, device and dtype.
        network = deepcopy(module).cpu().float().eval()
        example_input = torch.zeros(1, 3, input_size, input_size)
        network(example_input)  # The module's own error is clearer than the exporter's.
        example_inputs = {custom_onnx.MODULE_INPUT_NAME: example_input}
        return torch_export.export_onnx_graph(network, example_inputs, output_names=())
    except Exception as error:  # The module and the exporter may raise any exception type.
        raise InvalidValueError(
            "network",
            f"The export failed for an image of {input_size} x {input_size} pixels "
            f"({format_error_cause(error)}).",
        ) from error
