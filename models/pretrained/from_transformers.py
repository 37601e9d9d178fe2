"""Exports an `hf:` encoder: any transformers image model, with its own preprocessing.

Runs in a subprocess.
"""

import json
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.errors import RemoteEntryNotFoundError
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from serupa.atomic import write_atomically
from serupa.errors import SerupaError, format_error_cause
from serupa.models.encoders.encoder import create_encoder
from serupa.models.encoders.model import Model, ModelConfig, ResizeCropConfig
from serupa.models.encoders.preprocessing import resize_and_center_crop
from serupa.models.export import torch_export
from serupa.models.pretrained import HUB_PREFIX, custom_onnx, hub
from serupa.progress import ProgressReporter

_CHECKPOINT_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
"""transformers loads a directory with only these files: no code, no pickle and no adapter."""
_SAFE_LOAD_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_EXPORT_STEP_COUNT = 4
_MIN_EXPORT_SIMILARITY = 0.999
"""The cosine similarity required between the embeddings of the export and of transformers."""

log = logging.getLogger("serupa")


class _UnsupportedModelError(Exception):
    """Its message is a clause that `export_model_file` inserts into the error for the user."""


def export_model_file(progress: ProgressReporter, encoder_name: str, output_path: Path) -> None:
    """Export the `hf:` encoder `encoder_name` to `output_path`."""
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint_directory = Path(temporary_directory)
        location = encoder_name.removeprefix(HUB_PREFIX)
        architecture, source = _copy_checkpoint(location, checkpoint_directory, progress)
        constants.HF_HUB_OFFLINE = True  # A config may name other repositories to download.
        log.info("Exporting %s. This may take a minute or two.", architecture)
        try:
            model = _export_checkpoint(checkpoint_directory, architecture, source, progress)
        except Exception as error:  # transformers and the exporter raise many exception types.
            is_unsupported = isinstance(error, _UnsupportedModelError)
            cause = str(error) if is_unsupported else format_error_cause(error)
            raise SerupaError(
                f"{encoder_name} can't be exported ({cause.replace(temporary_directory, source)}); "
                "choose a standard image model, or load it and pass it to `serupa.make_model()`."
            ) from None
    with write_atomically(output_path) as file:
        file.write(model.graph or b"")
    progress("Exporting", _EXPORT_STEP_COUNT, _EXPORT_STEP_COUNT)


def _copy_checkpoint(
    location: str, output_directory: Path, progress: ProgressReporter
) -> tuple[str, str]:
    """Copy `_CHECKPOINT_FILES` from `location`, a local directory or `repository[@revision]`.

    Returns the `architecture` and the `source` for the model's configuration.
    """
    local_directory = Path(os.path.expanduser(location))
    is_local = local_directory.is_dir()
    repository, _, revision = location.partition("@")
    for filename in _CHECKPOINT_FILES:
        try:
            if is_local:
                path = local_directory / filename
                hub.check_model_size(location, path.stat().st_size)
            else:
                path = hub.download_hub_file(repository, filename, revision or None, progress)
                revision = path.parent.name  # Pin the commit for the remaining files.
        except SerupaError:
            raise
        except Exception as error:  # Hub and HTTP errors share no base class.
            if isinstance(error, FileNotFoundError if is_local else RemoteEntryNotFoundError):
                raise SerupaError(
                    f"{location} has no {filename}; choose an image model that has "
                    f"{', '.join(_CHECKPOINT_FILES)}. Pickled weights are never loaded."
                ) from None
            raise SerupaError(
                f"{location} could not be downloaded ({format_error_cause(error)}); check its name."
            ) from None
        shutil.copyfile(path, output_directory / filename)
    if is_local:
        directory_name = local_directory.resolve().name
        return HUB_PREFIX + directory_name, directory_name
    return HUB_PREFIX + location, f"{repository}@{revision}"


def _export_checkpoint(
    checkpoint_directory: Path, architecture: str, source: str, progress: ProgressReporter
) -> Model:
    progress("Exporting", 1, _EXPORT_STEP_COUNT)
    _reject_remote_code(checkpoint_directory)
    processor = _ProcessorProbe(
        AutoImageProcessor.from_pretrained(
            checkpoint_directory, backend="pil", **_SAFE_LOAD_OPTIONS
        )
    )
    resize_crop = processor.infer_resize_crop()
    network = _PooledImageModel(checkpoint_directory, processor.color_transform)
    progress("Exporting", 2, _EXPORT_STEP_COUNT)
    example_input = torch.zeros(1, 3, processor.input_size, processor.input_size)
    graph = torch_export.export_onnx_graph(network, {custom_onnx.MODULE_INPUT_NAME: example_input})
    progress("Exporting", 3, _EXPORT_STEP_COUNT)
    config = ModelConfig(
        architecture=architecture,
        input_size=processor.input_size,
        resize_crop=resize_crop,
        dimension=0,
        metric="cosine",
        source=source,
    )
    model = custom_onnx.wrap_onnx_network(graph, config, custom_onnx.InputNormalization(), None)
    _verify_export(model, network, processor)
    return model


def _reject_remote_code(checkpoint_directory: Path) -> None:
    config, _ = transformers.PreTrainedConfig.get_config_dict(
        checkpoint_directory, local_files_only=True
    )
    if "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise _UnsupportedModelError("it requires remote code, which is never run")
    if "quantization_config" in json.dumps(config):  # Some quantizers load kernels from the Hub.
        raise _UnsupportedModelError("it is quantized")


def _verify_export(model: Model, network: _PooledImageModel, processor: _ProcessorProbe) -> None:
    """Check that `model` matches `network` with its original preprocessing, on one image."""
    image = custom_onnx.make_probe_image(1, 500, 380)
    with torch.no_grad():
        expected = network.compute_pooled_output(torch.from_numpy(processor(image))[None])
    actual = torch.from_numpy(create_encoder(model).infer(image).vector)[None]
    if functional.cosine_similarity(actual, expected) < _MIN_EXPORT_SIMILARITY:
        raise _UnsupportedModelError("the exported graph's embeddings differ from the original's")


class _ProcessorProbe:
    """Infers an image processor's parameters from its output on test images.

    Its configuration isn't parsed, since each model family has a different schema.
    """

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        black, *primaries = (
            self(Image.new("RGB", (300, 200), color)) for color in ("black", "red", "lime", "blue")
        )
        self.input_size: int = black.shape[-1]
        if black.shape != (3, self.input_size, self.input_size):
            raise _UnsupportedModelError("its input is not a square of a fixed size")
        center = (slice(None), self.input_size // 2, self.input_size // 2)
        matrix = np.stack([primary[center] - black[center] for primary in primaries], axis=1)
        self.color_transform = torch.tensor(matrix)[:, :, None, None], torch.tensor(black[center])
        """The kernel and bias of a 1 x 1 convolution from RGB in [0, 1] to the model's input."""

    def __call__(self, image: Image.Image) -> np.ndarray:
        return self._processor(image, return_tensors="np")["pixel_values"][0].astype(np.float32)

    def infer_resize_crop(self) -> ResizeCropConfig:
        """Search for the configuration that reproduces the processor's output."""
        size = self.input_size
        image = custom_onnx.make_probe_image(0, 2 * size + 37, 2 * size - 20)
        expected = torch.from_numpy(self(image))
        tolerance = 2 / 255 * self.color_transform[0].abs().max()  # Two 8-bit intensity levels.
        for resize_size in range(size, size * 3 // 2):
            for preserves_aspect_ratio in (False, True):
                candidate = ResizeCropConfig(
                    resize_size=resize_size,
                    preserves_aspect_ratio=preserves_aspect_ratio,
                    resample=self._processor.resample,
                )
                cropped = np.asarray(resize_and_center_crop(image, size, candidate))
                pixels = (torch.tensor(cropped) / 255).permute(2, 0, 1)
                actual = functional.conv2d(pixels, *self.color_transform)
                if (actual - expected).abs().max() <= tolerance:
                    return candidate
        raise _UnsupportedModelError("its preprocessing is not only resize, crop and normalization")


class _PooledImageModel(nn.Module):
    """Maps channels-first RGB in [0, 1] to the pooled embedding of a transformers model."""

    def __init__(self, checkpoint_directory: Path, color_transform: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        kernel, bias = color_transform
        self.colours = nn.Conv2d(3, 3, 1)
        """Applies `color_transform`."""
        self.colours.load_state_dict({"weight": kernel, "bias": bias})
        self.model, loading_info = transformers.AutoModel.from_pretrained(
            checkpoint_directory,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="eager",  # The config might name a kernel to download.
            output_loading_info=True,
            **_SAFE_LOAD_OPTIONS,
        )
        hub.check_model_size("The float32 model", 4 * self.model.num_parameters())
        # Missing weights are initialized randomly, such as the pooler of a ViT classifier.
        missing_keys = [
            key for key in loading_info["missing_keys"] if not key.endswith("mask_token")
        ]
        self._has_pooler = not missing_keys
        if required_keys := sorted(key for key in missing_keys if not key.startswith("pooler.")):
            raise _UnsupportedModelError(f"its checkpoint is missing {required_keys[0]}")

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_pooled_output(self.colours(pixels))

    def compute_pooled_output(self, pixel_values: Tensor) -> Tensor:
        """Return the pooler's output, else the CLS token, else the mean of the last layer."""
        encode_image = getattr(self.model, "get_image_features", self.model)
        output = encode_image(pixel_values=pixel_values, return_dict=True)
        if self._has_pooler and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        hidden_state = output.last_hidden_state
        if hidden_state.ndim == 4:
            return hidden_state.mean((2, 3))
        has_cls_token = any("cls_token" in name for name, _ in self.model.named_parameters())
        return hidden_state[:, 0] if has_cls_token else hidden_state.mean(1)
