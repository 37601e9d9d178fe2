"""The options of a training run. Never imports torch."""

from dataclasses import dataclass
from typing import Literal

from serupa.errors import InvalidValueError

TrainableEncoder = Literal["cnn", "cae", "cnn-slt", "dpml"]
TrainingRecipe = Literal["serupa", "paper"]
OptionalPart = Literal["paper-descriptor", "slantlet", "pair-loss", "prior", "lbp-sift"]

_PART_DEFAULTS: dict[TrainableEncoder, dict[OptionalPart, bool]] = {
    "cnn": {"paper-descriptor": False},
    "cae": {"paper-descriptor": False},
    "cnn-slt": {"slantlet": True},
    "dpml": {"pair-loss": True, "prior": False, "lbp-sift": False},
}
"""Each encoder's optional parts, and whether recipe `serupa` enables them. `paper` enables all."""


@dataclass(frozen=True)
class TrainingConfig:
    encoder: TrainableEncoder
    recipe: TrainingRecipe = "serupa"
    epochs: int | None = None
    """None selects the encoder's default, reduced for a large dataset."""
    seed: int = 0
    holdout: float = 0.25
    """The fraction of each class that is excluded from training, for evaluation."""
    added_parts: tuple[OptionalPart, ...] = ()
    removed_parts: tuple[OptionalPart, ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.holdout < 1:
            raise InvalidValueError(
                "holdout", f"Expected a fraction of at least 0 and below 1, but got {self.holdout}."
            )
        if self.recipe == "paper" and self.encoder == "cnn-slt":
            raise InvalidValueError("recipe", "Encoder 'cnn-slt' supports only recipe 'serupa'.")
        self._validate_parts("with_parts", self.added_parts)
        self._validate_parts("without_parts", self.removed_parts)

    def _validate_parts(self, option_name: str, parts: tuple[OptionalPart, ...]) -> None:
        valid_parts = _PART_DEFAULTS[self.encoder]
        for part in parts:
            if part not in valid_parts:
                raise InvalidValueError(
                    option_name,
                    f"Encoder {self.encoder!r} has no part {part!r}; choose from "
                    f"{', '.join(valid_parts)}.",
                )

    @property
    def needs_labels(self) -> bool:
        return self.encoder != "cae"

    @property
    def backbones(self) -> tuple[str, ...]:
        """The pretrained encoders whose frozen features the encoder is trained on."""
        return ("semantic", "general", "texture") if self.encoder == "dpml" else ()

    @property
    def parts(self) -> tuple[OptionalPart, ...]:
        """The optional parts that are enabled."""
        return tuple(
            part
            for part, is_default in _PART_DEFAULTS[self.encoder].items()
            if (is_default or self.recipe == "paper" or part in self.added_parts)
            and part not in self.removed_parts
        )
