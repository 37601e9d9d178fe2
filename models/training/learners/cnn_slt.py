"""Trains `cnn-slt`, the network of Al-Tamimi (2019) over pixels and slantlet sub-bands."""

import torch
from torch import Tensor
from torch.nn import functional

from serupa.models.networks import cnn_slt
from serupa.models.networks.layers import to_unit_range
from serupa.models.training.augment import Augmentation
from serupa.models.training.loop import Learner, TrainingSchedule
from serupa.models.training.options import TrainingConfig

_SOFTMAX_WEIGHT = 0.85


class CnnSltLearner(Learner):
    """The descriptor is the softmax at temperature 0.5, and the last hidden layer.

    The hidden layer orders the images within a class. Both are averaged over the image and its
    horizontal flip (test-time augmentation).
    """

    input_size = cnn_slt.CNN_SLT_INPUT_SIZE
    sample_size = input_size * 3 // 2
    metric = "braycurtis"
    schedule = TrainingSchedule(epochs=250, learning_rate=3e-3, weight_decay=0.1)

    def __init__(self, class_count: int, config: TrainingConfig) -> None:
        super().__init__()
        self.network = cnn_slt.CnnSlt(class_count, slantlet="slantlet" in config.parts)
        self._augment_batch = Augmentation(
            self.input_size,
            crop_scale=(0.6, 1.05),
            max_shift=0.05,
            max_rotation_degrees=10,
            horizontal_flip=True,
            brightness_contrast_jitter=0.2,
            color_jitter=0.03,
        )

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        logits = self.network(self._augment_batch(inputs))[0].float()
        return functional.cross_entropy(logits, labels, label_smoothing=0.1)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        images = to_unit_range(pixels)
        flipped_images = images.flip(3)
        logits, hidden = self.network(images)
        flipped_logits, flipped_hidden = self.network(flipped_images)
        class_features = (logits + flipped_logits).softmax(1) * _SOFTMAX_WEIGHT
        hidden_features = functional.normalize(hidden + flipped_hidden, p=1) * (1 - _SOFTMAX_WEIGHT)
        descriptor = torch.cat([class_features, hidden_features], dim=1)
        return descriptor, ((logits + flipped_logits) / 2).softmax(1)
