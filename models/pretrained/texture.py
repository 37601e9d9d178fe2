"""The `texture` encoder: the early layers of ResNet-50, for textiles and materials."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from serupa.models.encoders.encoder import compute_decode_min_edge
from serupa.models.encoders.preprocessing import preprocess_image
from serupa.models.imaging import Decoder, synthetic
from serupa.models.imaging.photo_simulation import simulate_photo
from serupa.models.networks import resnet
from serupa.models.networks.layers import compute_channel_statistics, to_unit_range
from serupa.models.pretrained.network import PretrainedImageNetwork, Weights
from serupa.models.training.discriminant import LinearDiscriminant

_CALIBRATION_PATTERN_COUNT = 400


class TextureNetwork(PretrainedImageNetwork):
    """Channel statistics of early ResNet layers, projected by linear discriminant analysis (LDA).

    Each LDA class is a set of simulated photographs of one synthetic pattern, so the projection
    suppresses the effects of lighting, blur and viewpoint.
    """

    input_size = 96
    dimension = 512
    uses_int8 = False

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.network = resnet.ResNetStem(weights)
        self.steady = LinearDiscriminant(
            2 * resnet.RESNET_STEM_CHANNELS, self.dimension, shrinkage=2, center=False
        )
        """The LDA projection, whose output is stable under changes of capture conditions."""
        rng = np.random.default_rng(0)
        with torch.no_grad():
            features_by_class = [
                self._compute_statistics(self._generate_pattern_photos(rng))
                for _ in range(_CALIBRATION_PATTERN_COUNT)
            ]
        class_means = [features.mean(0).expand_as(features) for features in features_by_class]
        self.steady.fit([(torch.cat(features_by_class), torch.cat(class_means))])

    def _generate_pattern_photos(self, rng: np.random.Generator) -> Tensor:
        """Return four preprocessed photographs of a pattern with random colors and scale."""
        base_colors = rng.uniform(0, 180, (rng.integers(2, 6), 1)) + rng.uniform(0, 75, 3)
        palette = (base_colors + rng.normal(0, 30, base_colors.shape)).clip(0, 255)
        motif = rng.choice(list(synthetic.BATIK_MOTIFS))
        tile = np.asarray(synthetic.draw_batik_pattern(motif, palette, rng, 128))
        repeat_count = int(rng.integers(1, 5))
        pattern = Image.fromarray(np.tile(tile, (repeat_count, repeat_count, 1))).resize((384, 384))
        files = (simulate_photo(pattern, rng, hard=hard) for hard in (False, False, True, True))
        min_edge = compute_decode_min_edge(self.input_size)
        photos = (Decoder().decode(file, min_edge).pixels for file in files)
        return torch.from_numpy(
            np.stack([preprocess_image(photo, self.input_size) for photo in photos])
        )

    def _compute_statistics(self, pixels: Tensor) -> Tensor:
        return functional.normalize(compute_channel_statistics(self.network(to_unit_range(pixels))))

    def forward(self, pixels: Tensor) -> Tensor:
        return functional.normalize(self.steady(self._compute_statistics(pixels)))
