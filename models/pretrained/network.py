"""The base classes of the networks that a `PretrainedSpec` names."""

import numpy as np
from tokenizers import Tokenizer
from torch import Tensor, nn

from serupa.models.encoders.model import VECTOR_OUTPUT

Weights = dict[str, Tensor]
"""A checkpoint's state dict."""


class PretrainedImageNetwork(nn.Module):
    """Constructed from `Weights`. Maps uint8 (1, input_size, input_size, 3) to (1, dimension)."""

    input_size: int
    dimension: int
    uses_int8: bool
    """Whether the export applies dynamic int8 quantization."""
    output_names: tuple[str, ...] = (VECTOR_OUTPUT,)
    """With several, `forward` returns a tuple."""


class PretrainedTextNetwork(nn.Module):
    """Constructed from `Weights` and a `Tokenizer`. Takes token ids and their embeddings."""

    sequence_length: int
    tokenizer: Tokenizer
    vocabulary: np.ndarray
    """The embedding of each token id. It is stored beside the graph."""
