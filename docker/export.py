"""Exports every built-in pretrained encoder into SERUPA_CACHE."""

from serupa.models.pretrained import PRETRAINED_ENCODERS
from serupa.models.pretrained.cache import ensure_model_exported

for name in PRETRAINED_ENCODERS:
    ensure_model_exported(name)
