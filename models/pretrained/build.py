"""Downloads a pretrained encoder's weights and exports it to ONNX. Runs in a subprocess."""

import logging
from collections.abc import Callable
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from serupa.atomic import write_atomically
from serupa.errors import SerupaError, format_error_cause
from serupa.messages import CommandRef
from serupa.models.descriptors import DESCRIPTORS
from serupa.models.encoders.model import (
    EMBEDDINGS_INPUT,
    TOKENIZER_KEY,
    TOKENS_INPUT,
    ModelConfig,
    get_text_model_path,
    get_vocabulary_path,
)
from serupa.models.encoders.vocabulary import pack_vocabulary
from serupa.models.export import onnx_graph, torch_export
from serupa.models.pretrained import PRETRAINED_ENCODERS
from serupa.models.pretrained.hub import download_hub_file
from serupa.models.pretrained.network import PretrainedImageNetwork, PretrainedTextNetwork, Weights
from serupa.progress import ProgressReporter, ignore_progress

_STEPS_PER_NETWORK = 3
"""Build, export and quantize."""
_VOCABULARY_BATCH_SIZE = 4096

log = logging.getLogger("serupa")


def _download_checkpoint_file(encoder_name: str, filename: str, progress: ProgressReporter) -> Path:
    spec = PRETRAINED_ENCODERS[encoder_name]
    try:
        return download_hub_file(spec.repository, filename, spec.revision, progress)
    except Exception as error:  # Hub, HTTP and disk errors share no base class.
        raise SerupaError(
            t"{spec.repository} could not be downloaded ({format_error_cause(error)}), and encoder "
            t"{encoder_name!r} requires it on first use; fix the cause and retry, or use an "
            t"encoder that works offline: {', '.join(DESCRIPTORS)}, or a cnn, cae or cnn-slt model "
            t"from {CommandRef('serupa.train()', 'train')}."
        ) from None


def download_weights(encoder_name: str, progress: ProgressReporter = ignore_progress) -> Weights:
    return load_file(_download_checkpoint_file(encoder_name, "model.safetensors", progress))


def _import_network_class(class_path: str | None) -> Any:
    return resolve_name(f"serupa.models.pretrained.{class_path}")


def build_image_network(encoder_name: str, weights: Weights) -> PretrainedImageNetwork:
    return _import_network_class(PRETRAINED_ENCODERS[encoder_name].image_network_class)(weights)


def build_text_network(encoder_name: str, weights: Weights) -> PretrainedTextNetwork:
    tokenizer_path = _download_checkpoint_file(encoder_name, "tokenizer.json", ignore_progress)
    network_class = _import_network_class(PRETRAINED_ENCODERS[encoder_name].text_network_class)
    return network_class(weights, Tokenizer.from_file(str(tokenizer_path)))


def export_model_file(progress: ProgressReporter, encoder_name: str, output_path: Path) -> None:
    """Write the image encoder to `output_path`, and any text encoder to the same directory."""
    weights = download_weights(encoder_name, progress)
    supports_text = PRETRAINED_ENCODERS[encoder_name].supports_text
    log.info("Exporting %s. This happens once, and may take a minute or two.", encoder_name)
    step_count = _STEPS_PER_NETWORK * (2 if supports_text else 1) + 1
    step_numbers = count(1)

    def report_step() -> None:
        progress("Exporting", next(step_numbers), step_count)

    if supports_text:
        report_step()
        _export_text_encoder(build_text_network(encoder_name, weights), output_path, report_step)
    _write_graph(output_path, _export_image_graph(encoder_name, weights, report_step))
    report_step()


def _write_graph(path: Path, graph: bytes) -> None:
    with write_atomically(path) as file:
        file.write(graph)


def _export_image_graph(
    encoder_name: str, weights: Weights, report_step: Callable[[], None]
) -> bytes:
    report_step()
    network = build_image_network(encoder_name, weights)
    spec = PRETRAINED_ENCODERS[encoder_name]
    config = ModelConfig(
        architecture=encoder_name,
        input_size=network.input_size,
        dimension=network.dimension,
        metric="cosine",
        source=spec.checkpoint,
        supports_text=spec.supports_text,
        has_vocabulary=spec.supports_text,
        trims_border=True,
        export_version=spec.version,
    )
    report_step()
    example_inputs = torch_export.make_example_input(network.input_size)
    graph = torch_export.export_onnx_graph(network, example_inputs, network.output_names)
    report_step()
    if network.uses_int8:
        graph = onnx_graph.quantize_matmuls(graph)
    return onnx_graph.serialize_with_model_config(graph, config)


def _export_text_encoder(
    network: PretrainedTextNetwork, model_path: Path, report_step: Callable[[], None]
) -> None:
    """Write the text graph and the vocabulary that belong to `model_path`."""
    vocabulary = network.vocabulary
    with write_atomically(get_vocabulary_path(model_path)) as file:
        for start in range(0, len(vocabulary), _VOCABULARY_BATCH_SIZE):
            file.write(pack_vocabulary(vocabulary[start : start + _VOCABULARY_BATCH_SIZE]))
    report_step()
    example_inputs = {
        TOKENS_INPUT: torch.ones(1, network.sequence_length).long(),
        EMBEDDINGS_INPUT: torch.zeros(1, network.sequence_length, vocabulary.shape[1]),
    }
    graph = torch_export.export_onnx_graph(network, example_inputs)
    report_step()
    serialized_graph = onnx_graph.serialize_with_metadata_property(
        onnx_graph.quantize_matmuls(graph), TOKENIZER_KEY, network.tokenizer.to_str()
    )
    _write_graph(get_text_model_path(model_path), serialized_graph)
