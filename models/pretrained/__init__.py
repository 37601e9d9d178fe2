"""Pretrained encoders. To add one, write its module here and list it in `PRETRAINED_ENCODERS`."""

from typing import NamedTuple


class PretrainedSpec(NamedTuple):
    image_network_class: str
    """A `PretrainedImageNetwork`, as `module.Class`. Importing the class would load torch."""
    checkpoint: str
    """The weights on huggingface.co, as `repository@revision`."""
    version: int = 1
    """Part of the cache file's name. Increment it whenever the export changes."""
    text_network_class: str | None = None
    """A `PretrainedTextNetwork`, as `module.Class`, if the encoder supports text queries."""

    @property
    def repository(self) -> str:
        return self.checkpoint.partition("@")[0]

    @property
    def revision(self) -> str:
        return self.checkpoint.partition("@")[2]

    @property
    def supports_text(self) -> bool:
        return self.text_network_class is not None


_SIGLIP = "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
_DINOV2 = "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
_RESNET = "microsoft/resnet-50@34c2154c194f829b11125337b98c8f5f9965ff19"

PRETRAINED_ENCODERS = {
    "semantic": PretrainedSpec(
        "semantic.SemanticNetwork",
        _SIGLIP,
        version=5,
        text_network_class="semantic.SemanticTextNetwork",
    ),
    "general": PretrainedSpec("general.GeneralNetwork", _DINOV2, version=5),
    "texture": PretrainedSpec("texture.TextureNetwork", _RESNET, version=3),
}
DEFAULT_ENCODER = "semantic"
HUB_PREFIX = "hf:"
"""The prefix of an encoder name that refers to any other transformers model."""
