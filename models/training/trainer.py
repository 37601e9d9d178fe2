"""Creates, trains and exports the learner that a `TrainingConfig` selects."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from serupa.models.encoders.model import (
    SCORES_OUTPUT,
    VECTOR_OUTPUT,
    Model,
    ModelConfig,
    TrainingMetadata,
)
from serupa.models.export import onnx_graph
from serupa.models.training.learners.cae import CaeLearner
from serupa.models.training.learners.cnn import CnnLearner
from serupa.models.training.learners.cnn_slt import CnnSltLearner
from serupa.models.training.learners.dpml import DpmlLearner
from serupa.models.training.loop import Learner, run_training_loop
from serupa.models.training.options import TrainableEncoder, TrainingConfig
from serupa.models.training.samples import TrainingSamples
from serupa.progress import ProgressReporter

_LEARNER_CLASSES: dict[TrainableEncoder, Callable[[int, TrainingConfig], Learner]] = {
    "cnn": CnnLearner,
    "cae": CaeLearner,
    "cnn-slt": CnnSltLearner,
    "dpml": DpmlLearner,
}
_MAX_FULL_SCHEDULE_SAMPLES = 5000
"""With more samples, the default epoch count is reduced to keep the training time constant."""
_MIN_DEFAULT_EPOCHS = 10


def create_learner(class_count: int, config: TrainingConfig) -> Learner:
    """Seed torch's global generator with `config.seed`, and return an untrained learner."""
    torch.manual_seed(config.seed)
    return _LEARNER_CLASSES[config.encoder](class_count, config)


def train_learner(
    learner: Learner,
    labeled_samples: Iterable[tuple[np.ndarray, int]],
    config: TrainingConfig,
    progress: ProgressReporter,
) -> int:
    """Train on pairs of a prepared sample and its class index. Returns the number of epochs."""
    samples = TrainingSamples(labeled_samples)
    epoch_fraction = min(1, _MAX_FULL_SCHEDULE_SAMPLES / len(samples))
    default_epochs = max(_MIN_DEFAULT_EPOCHS, round(learner.schedule.epochs * epoch_fraction))
    epochs = config.epochs or default_epochs
    run_training_loop(learner, samples, epochs, progress)
    return epochs


def export_learner(
    learner: Learner, architecture: str, classes: Sequence[str], metadata: TrainingMetadata
) -> Model:
    """Export a trained learner. The graph also outputs class probabilities if it has `classes`."""
    graph = learner.export_graph((VECTOR_OUTPUT, SCORES_OUTPUT) if classes else (VECTOR_OUTPUT,))
    config = ModelConfig(
        architecture=architecture,
        input_size=learner.input_size,
        features=learner.features,
        dimension=graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value,
        metric=learner.metric,
        classes=tuple(classes),
        source=learner.source,
        training=metadata,
    )
    return Model(config, onnx_graph.serialize_with_model_config(graph, config))
