"""Resolves an encoder name to a model: a built-in one, a Hugging Face one, or a model file."""

import os
import re
import tempfile
from pathlib import Path
from typing import get_args

from serupa.errors import InvalidValueError, SerupaError
from serupa.messages import CommandRef, OptionRef
from serupa.models.descriptors import DESCRIPTORS
from serupa.models.encoders.model import (
    MODEL_CONFIG_KEY,
    Model,
    ModelConfig,
    get_text_model_path,
    get_vocabulary_path,
    parse_model_config,
)
from serupa.models.encoders.runtime import read_onnx_metadata
from serupa.models.pretrained import HUB_PREFIX, PRETRAINED_ENCODERS
from serupa.models.pretrained.cache import ensure_model_exported, export_in_subprocess
from serupa.models.training.options import TrainableEncoder
from serupa.progress import ProgressReporter, ignore_progress

BUILTIN_ENCODERS = (*PRETRAINED_ENCODERS, *DESCRIPTORS)

_DESCRIPTOR_INPUT_SIZE = 256
_HUB_ID_PATTERN = re.compile(r"\w[\w.-]{0,95}/[\w.-]{1,96}(@[\w.-]{1,40})?", re.ASCII)
"""OWNER/NAME, with an optional @REVISION."""
_TRAIN_COMMAND = CommandRef("serupa.train()", "train")


def is_builtin_or_hub_encoder(encoder_name: str) -> bool:
    """Return whether `encoder_name` is a built-in or `hf:` encoder, rather than a file path."""
    return encoder_name in BUILTIN_ENCODERS or encoder_name.startswith(HUB_PREFIX)


def is_outdated_export(config: ModelConfig) -> bool:
    """Return whether `config` belongs to an earlier export of a built-in pretrained encoder."""
    spec = PRETRAINED_ENCODERS.get(config.architecture)
    return bool(spec and config.source and (config.export_version or 0) < spec.version)


def load_model(encoder_name: str, progress: ProgressReporter = ignore_progress) -> Model:
    """Return the model for `encoder_name`, downloading and exporting it first if necessary.

    Raises InvalidValueError if the name is neither a known encoder nor an existing file.
    """
    if encoder_name in DESCRIPTORS:
        return _make_descriptor_model(encoder_name)
    if encoder_name in PRETRAINED_ENCODERS:
        return read_model_file(ensure_model_exported(encoder_name, progress))
    if encoder_name.startswith(HUB_PREFIX):
        return _load_transformers_model(encoder_name, progress)
    if Path(encoder_name).is_file():
        return read_model_file(Path(encoder_name))
    if encoder_name in get_args(TrainableEncoder):
        raise InvalidValueError(
            "encoder",
            t"{encoder_name!r} must be trained first; run {_TRAIN_COMMAND} on a directory of "
            t"images, then pass the resulting model file as {OptionRef('encoder')}.",
        )
    raise InvalidValueError(
        "encoder",
        t"There is no encoder or model file {encoder_name!r}; pass one of "
        t"{', '.join(BUILTIN_ENCODERS)}, hf:OWNER/NAME, or an .onnx file from {_TRAIN_COMMAND}.",
    )


def _make_descriptor_model(descriptor_name: str) -> Model:
    config = ModelConfig(
        architecture=descriptor_name,
        input_size=_DESCRIPTOR_INPUT_SIZE,
        preprocessing="fit-1",
        dimension=DESCRIPTORS[descriptor_name].dimension,
        metric="manhattan",
    )
    return Model(config)


def _load_transformers_model(encoder_name: str, progress: ProgressReporter) -> Model:
    location = encoder_name.removeprefix(HUB_PREFIX)
    if os.path.isdir(os.path.expanduser(location)):
        # A local directory may change, so its export is not cached.
        with tempfile.TemporaryDirectory() as temporary_directory:
            model_path = Path(temporary_directory, "model.onnx")
            export_in_subprocess(encoder_name, model_path, progress)
            return read_model_file(model_path)
    if not _HUB_ID_PATTERN.fullmatch(location):
        raise InvalidValueError(
            "encoder",
            f"{location!r} is neither a directory nor a repository id such as "
            "facebook/dinov2-base.",
        )
    return read_model_file(ensure_model_exported(encoder_name, progress))


def read_model_file(path: Path) -> Model:
    """Read the model at `path`, and its text encoder if it has one."""
    graph = path.read_bytes()
    try:
        config = parse_model_config(read_onnx_metadata(graph)[MODEL_CONFIG_KEY])
    except SerupaError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise SerupaError(
            t"{path} is not a Serupa model, or is corrupt; create one with {_TRAIN_COMMAND}, or "
            t"from any network with `serupa.make_model()`."
        ) from error
    text_graph = get_text_model_path(path).read_bytes() if config.supports_text else None
    vocabulary = get_vocabulary_path(path).read_bytes() if config.has_vocabulary else None
    return Model(config, graph, text_graph, vocabulary)
