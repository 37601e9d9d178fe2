"""Trains `dpml`: diversity-promoting metric learning (Babu, Kumar and Suneetha, 2025).

The backbone is frozen, so its features are computed once, and only the head is trained.
"""

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from serupa.models.encoders.encoder import create_encoder
from serupa.models.encoders.model import FEATURES_INPUT, Model, ModelConfig
from serupa.models.encoders.preprocessing import compute_handcrafted_features, preprocess_image
from serupa.models.encoders.registry import load_model
from serupa.models.export import onnx_graph, torch_export
from serupa.models.networks.dpml import DpmlHead
from serupa.models.training.loop import Learner, TrainingSchedule
from serupa.models.training.losses import compute_diversity_prior, compute_pair_loss
from serupa.models.training.options import TrainingConfig
from serupa.models.training.samples import TrainingSamples

_PAIR_THRESHOLD = 0.44
"""The paper's τ: the squared distance that separates positive from negative pairs."""
_PAIR_WEIGHT = 1.0
_PRIOR_WEIGHT = 1.0
_EMBEDDING_WEIGHT = 0.5
_MAX_STANDARDIZATION_SAMPLES = 1024
_BACKBONE_OUTPUT = "backbone"


def _build_backbone(encoder_names: tuple[str, ...]) -> Model:
    """Return a model that concatenates the vectors of the named pretrained encoders."""
    models = {name: load_model(name) for name in encoder_names}
    configs = [model.config for model in models.values()]
    backbone_config = ModelConfig(
        architecture="dpml",
        input_size=max(config.input_size for config in configs),
        dimension=sum(config.dimension for config in configs),
        metric="cosine",
        source=", ".join(str(config.source) for config in configs),
    )
    graph = onnx_graph.build_ensemble_graph(models, _BACKBONE_OUTPUT)
    return Model(backbone_config, graph.SerializeToString())


class DpmlLearner(Learner):
    """The descriptor concatenates the head's embedding and its L2-normalized softmax."""

    metric = "cosine"
    schedule = TrainingSchedule(epochs=150, learning_rate=2e-3, batch_size=128, weight_decay=0.05)

    def __init__(self, class_count: int, config: TrainingConfig) -> None:
        super().__init__()
        self._parts = config.parts
        self._backbone = _build_backbone(config.backbones)
        self._encoder = create_encoder(self._backbone)
        self.input_size = self.sample_size = self._backbone.config.input_size
        self.source = self._backbone.config.source
        if "lbp-sift" in self._parts:
            self.features = ("lbp-grid-1", "sift-pooled-1")
        blank_image = Image.new("RGB", (self.input_size, self.input_size))
        self._feature_count = len(self._extract_features(blank_image))
        self.head = DpmlHead(self._feature_count, class_count)

    def prepare_sample(self, image: Image.Image) -> np.ndarray:
        """Return the features of the eight flips and rotations of `image`, as (view, feature)."""
        resized = Image.fromarray(preprocess_image(image, self.input_size))
        views = (resized, *map(resized.transpose, Image.Transpose))
        return np.stack([self._extract_features(view) for view in views])

    def _extract_backbone_features(self, image: Image.Image) -> np.ndarray:
        return self._encoder.infer(image).vector

    def _extract_features(self, image: Image.Image) -> np.ndarray:
        """Return the head's input: the backbone's features, then any handcrafted features."""
        backbone_features = self._extract_backbone_features(image)
        if not self.features:
            return backbone_features
        handcrafted_features = compute_handcrafted_features(np.asarray(image), self.features)
        return np.concatenate([backbone_features, handcrafted_features])

    def on_train_start(self, samples: TrainingSamples) -> None:
        inputs, _ = next(samples.iter_batches(_MAX_STANDARDIZATION_SAMPLES))
        features = inputs.flatten(0, 1)
        self.head.mean = features.mean(0)
        # The epsilon is for constant channels and empty histogram bins.
        self.head.deviation = features.std(0) + 1e-3

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        view_indices = torch.randint(inputs.shape[1], (len(inputs),))
        logits, embedding = self.head(inputs[torch.arange(len(inputs)), view_indices])
        with torch.autocast(inputs.device.type, enabled=False):
            loss = functional.cross_entropy(logits, labels, label_smoothing=0.1)
            if "pair-loss" in self._parts:
                loss = loss + _PAIR_WEIGHT * compute_pair_loss(embedding, labels, _PAIR_THRESHOLD)
            if "prior" in self._parts:
                loss = loss + _PRIOR_WEIGHT * compute_diversity_prior(self.head.metric.weight)
        return loss

    def forward(
        self, backbone_features: Tensor, handcrafted_features: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        features = backbone_features
        if handcrafted_features is not None:
            features = torch.cat([backbone_features, handcrafted_features], dim=1)
        logits, embedding = self.head(features)
        probabilities = logits.softmax(1)
        components = [_EMBEDDING_WEIGHT * embedding, functional.normalize(probabilities)]
        return torch.cat(components, dim=1), probabilities

    def export_graph(self, output_names: tuple[str, ...]) -> onnx.ModelProto:
        """Export the head, and connect it to the output of the backbone's graph."""
        backbone_size = self._backbone.config.dimension
        example_inputs = {_BACKBONE_OUTPUT: torch.zeros(1, backbone_size)}
        if self.features:
            example_inputs[FEATURES_INPUT] = torch.zeros(1, self._feature_count - backbone_size)
        backbone = onnx.load_from_string(self._backbone.graph or b"")
        head = torch_export.export_onnx_graph(self, example_inputs, output_names)
        return onnx.compose.merge_models(backbone, head, [(_BACKBONE_OUTPUT, _BACKBONE_OUTPUT)])
