"""Trains `cnn`, the classifier of Prasetyo and Akardihas (2019)."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from serupa.models.networks import batik_cnn
from serupa.models.networks.batik_cnn import compute_block_statistics
from serupa.models.networks.layers import to_unit_range
from serupa.models.training.augment import Augmentation
from serupa.models.training.discriminant import LinearDiscriminant
from serupa.models.training.loop import (
    FITTING_BATCH_SIZE,
    PAPER_SCHEDULE,
    Learner,
    TrainingSchedule,
)
from serupa.models.training.options import TrainingConfig
from serupa.models.training.samples import TrainingSamples

_DEFAULT_SCHEDULE = TrainingSchedule(epochs=110, learning_rate=4e-3, weight_decay=0.05)
_STATISTICS_BLOCK_COUNT = 4
_STATISTICS_SIZE = 240
"""Two values for each channel of the first `_STATISTICS_BLOCK_COUNT` blocks."""
_SOFTMAX_WEIGHT = 0.15


def _to_distribution(values: Tensor) -> Tensor:
    """Concatenate the positive and negative parts, and L1-normalize, as Bray-Curtis requires."""
    return functional.normalize(torch.cat([values.relu(), (-values).relu()], dim=1), p=1)


class CnnLearner(Learner):
    """The descriptor is the first blocks' channel statistics, projected by LDA, and the softmax.

    The paper uses only the softmax, which generalizes poorly to unseen classes.
    """

    input_size = sample_size = batik_cnn.BATIK_CNN_INPUT_SIZE
    metric = "braycurtis"

    def __init__(self, class_count: int, config: TrainingConfig) -> None:
        super().__init__()
        self._uses_paper_recipe = config.recipe == "paper"
        self._uses_paper_descriptor = "paper-descriptor" in config.parts
        self.schedule = PAPER_SCHEDULE if self._uses_paper_recipe else _DEFAULT_SCHEDULE
        self.network = batik_cnn.BatikCnn(class_count, batch_norm=not self._uses_paper_recipe)
        self.discriminant = LinearDiscriminant(_STATISTICS_SIZE, 128, shrinkage=0.004)
        self._augment_batch = Augmentation(
            self.input_size,
            crop_scale=(0.8, 1.15),
            max_shift=0.4,
            max_rotation_degrees=8,
            horizontal_flip=True,
            brightness_contrast_jitter=0.12,
            color_jitter=0.02,
        )

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.network(self._augment_batch(inputs))[0].float()
        if self._uses_paper_recipe:
            targets = functional.one_hot(labels, logits.shape[1]).float()
            return functional.mse_loss(logits.softmax(1), targets)
        return functional.cross_entropy(logits, labels, label_smoothing=0.05)

    def on_train_end(self, samples: TrainingSamples) -> None:
        def iter_statistics() -> Iterator[tuple[Tensor, Tensor]]:
            for inputs, labels in samples.iter_batches(FITTING_BATCH_SIZE):
                yield self._extract_features(inputs)[1], labels

        class_sizes = samples.labels.bincount()
        class_means = torch.zeros(len(class_sizes), _STATISTICS_SIZE)
        for statistics, labels in iter_statistics():
            class_means.index_add_(0, labels, statistics / class_sizes[labels, None])
        self.discriminant.fit(
            (statistics, class_means[labels]) for statistics, labels in iter_statistics()
        )

    def _extract_features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class probabilities, and the channel statistics of the first blocks."""
        logits, block_outputs = self.network(to_unit_range(pixels))
        return logits.softmax(1), compute_block_statistics(block_outputs[:_STATISTICS_BLOCK_COUNT])

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        probabilities, statistics = self._extract_features(pixels)
        if self._uses_paper_descriptor:
            return probabilities.clone(), probabilities
        lda_features = _to_distribution(self.discriminant(statistics)) * (1 - _SOFTMAX_WEIGHT)
        return torch.cat([lda_features, probabilities * _SOFTMAX_WEIGHT], dim=1), probabilities
