"""The public result types of feedback and tuning."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Feedback:
    """A query photograph with its right answer. It has neither id nor label if there is none."""

    id: int
    image_id: int | None
    """The right image, or the one that has taken its key. None if a label is the answer."""
    key: str | None
    label: str | None
    added_at: datetime


@dataclass(frozen=True)
class CrossValidation:
    """The fractions of held-out photographs whose right image comes first."""

    before: float
    after: float
    after_for_unconfirmed: float
    """With all photographs of the same object held out too."""


@dataclass(frozen=True)
class TuningReport:
    """The outcome of tuning one encoder."""

    encoder: str
    confirmations: int = 0
    """The photographs whose right image is in the collection."""
    absent: int = 0
    """The photographs of objects that aren't."""
    unusable: int = 0
    """The photographs whose right image has been removed."""
    accuracy: CrossValidation | None = None
    """None if there was too little feedback to measure it."""
    active: bool = False
    """Whether searches use the adapter."""
    calibrated: bool = False
    """Whether results have a confidence."""
    confirmations_needed: int = 0
    """The further confirmations that a confidence takes."""
