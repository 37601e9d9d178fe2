"""Trains `cae`, the convolutional autoencoder of Prasetyo and Akardihas (2019)."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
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
from serupa.models.training.losses import compute_contrastive_loss
from serupa.models.training.options import TrainingConfig
from serupa.models.training.samples import TrainingSamples

_DEFAULT_SCHEDULE = TrainingSchedule(
    epochs=80, learning_rate=3e-3, batch_size=64, weight_decay=0.05
)
_RECONSTRUCTION_WEIGHT = 5
_CONTRASTIVE_TEMPERATURE = 0.2
_LDA_CROPS_PER_IMAGE = 4
_HEAD_EMBEDDING_WEIGHT = 0.5


class CaeLearner(Learner):
    """Combines the reconstruction loss with a contrastive loss on two crops of each image.

    The descriptor concatenates the blocks' channel statistics, projected by LDA, and the embedding
    of the contrastive head. The paper uses only the reconstruction loss and the latent code.
    """

    input_size = sample_size = batik_cnn.BATIK_CNN_INPUT_SIZE

    def __init__(self, class_count: int, config: TrainingConfig) -> None:
        super().__init__()
        self._uses_paper_recipe = config.recipe == "paper"
        self._uses_paper_descriptor = "paper-descriptor" in config.parts
        self.metric = "braycurtis" if self._uses_paper_descriptor else "cosine"
        self.schedule = PAPER_SCHEDULE if self._uses_paper_recipe else _DEFAULT_SCHEDULE
        self.network = batik_cnn.BatikAutoencoder(
            batch_norm=not self._uses_paper_recipe, dropout=0.1 if self._uses_paper_recipe else 0
        )
        statistics_size = self.network.blocks.statistics_size
        self.head = nn.Sequential(
            nn.BatchNorm1d(statistics_size),
            nn.Linear(statistics_size, 256),
            nn.ReLU(),
            nn.Linear(256, 64),
        )
        self.discriminant = LinearDiscriminant(statistics_size, 128, shrinkage=0.01)
        self._augment_full_image = Augmentation(
            self.input_size, crop_scale=(0.9, 1.0), max_shift=0.1, horizontal_flip=True
        )
        self._sample_crop = Augmentation(
            self.input_size // 2,
            crop_scale=(0.42, 0.58),
            max_shift=0.1,
            max_rotation_degrees=10,
            horizontal_flip=True,
            brightness_contrast_jitter=0.12,
            color_jitter=0.02,
        )

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if self._uses_paper_recipe:
            views = self._augment_full_image(inputs)
            return self._compute_reconstruction_loss(self.network(views)[0], views)
        views = torch.cat([self._sample_crop(inputs), self._sample_crop(inputs)])
        codes, block_outputs = self.network(views)
        first_views, second_views = self.head(compute_block_statistics(block_outputs)).chunk(2)
        # The decoder costs several times as much as the encoder, so it runs on a subset.
        subset = slice(len(inputs) // 4 + 1)
        reconstruction_loss = self._compute_reconstruction_loss(codes[subset], views[subset])
        return _RECONSTRUCTION_WEIGHT * reconstruction_loss + compute_contrastive_loss(
            first_views, second_views, _CONTRASTIVE_TEMPERATURE
        )

    def _compute_reconstruction_loss(self, codes: Tensor, views: Tensor) -> Tensor:
        return functional.mse_loss(self.network.decoder(codes).float(), views)

    def on_train_end(self, samples: TrainingSamples) -> None:
        self.discriminant.fit(self._iter_crop_statistics(samples))

    def _iter_crop_statistics(self, samples: TrainingSamples) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the batches for LDA, in which the crops of one image form a class."""
        for inputs, _ in samples.iter_batches(FITTING_BATCH_SIZE):
            crops = (self._sample_crop(inputs) for _ in range(_LDA_CROPS_PER_IMAGE))
            statistics = torch.stack(
                [compute_block_statistics(self.network(crop)[1]) for crop in crops]
            )
            for crop_statistics in statistics:
                yield crop_statistics, statistics.mean(0)

    def forward(self, pixels: Tensor) -> Tensor:
        code, block_outputs = self.network(to_unit_range(pixels))
        if self._uses_paper_descriptor:
            return code.flatten(1)
        statistics = compute_block_statistics(block_outputs)
        lda_features = functional.normalize(self.discriminant(statistics))
        head_embedding = _HEAD_EMBEDDING_WEIGHT * functional.normalize(self.head(statistics))
        return torch.cat([lda_features, head_embedding], dim=1)
