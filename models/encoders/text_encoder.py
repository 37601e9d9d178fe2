"""The text encoder: it embeds a text query in the same space as the images."""

import re
import unicodedata

import numpy as np
from tokenizers import Tokenizer

from serupa.errors import InvalidValueError
from serupa.models.encoders.model import EMBEDDINGS_INPUT, TOKENIZER_KEY, TOKENS_INPUT, Model
from serupa.models.encoders.runtime import create_onnx_session
from serupa.models.encoders.vocabulary import VocabularyReader, read_token_embeddings

_WORD_SEPARATOR_PATTERN = re.compile("[-_/,;:]")
"""SigLIP 1's tokenizer deletes these characters, which would join the adjacent words."""


class TextEncoder:
    """Tokenizes text and runs a model's `text_graph`. Thread-safe."""

    def __init__(
        self, graph: bytes, read_vocabulary: VocabularyReader, thread_count: int = 1
    ) -> None:
        self._session = create_onnx_session(graph, thread_count)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._tokenizer = Tokenizer.from_str(metadata[TOKENIZER_KEY])
        self._read_vocabulary = read_vocabulary
        shapes = {item.name: item.shape for item in self._session.get_inputs()}
        self._sequence_length: int = shapes[TOKENS_INPUT][1]
        self._embedding_size: int | None = shapes.get(EMBEDDINGS_INPUT, [None])[-1]
        """None for SigLIP 1, whose graph contains its small, English vocabulary."""
        self._tokenizer.encode_special_tokens = bool(self._embedding_size)  # `<eos>` stays text.

    @staticmethod
    def from_model(model: Model) -> TextEncoder:
        vocabulary = model.vocabulary or b""
        return TextEncoder(
            model.text_graph or b"",
            lambda ranges: [vocabulary[item.start : item.stop] for item in ranges],
        )

    def infer(self, text: str) -> np.ndarray:
        """Return the embedding of `text`. Raises InvalidValueError if it can't be encoded."""
        token_ids = self._tokenize_text(text)
        inputs = {TOKENS_INPUT: np.array([token_ids], np.int64)}
        if self._embedding_size:
            embeddings = read_token_embeddings(
                self._read_vocabulary, token_ids, self._embedding_size
            )
            inputs[EMBEDDINGS_INPUT] = embeddings[None]
        return self._session.run(None, inputs)[0][0].copy()

    def _tokenize_text(self, text: str) -> list[int]:
        text = " ".join(text.encode(errors="replace").decode().split())
        if not self._embedding_size:
            # Other scripts are tokenized as single bytes, and all get nearly the same embedding.
            if not _is_mostly_latin(text):
                raise InvalidValueError(
                    "text",
                    "This collection's encoder supports only text in Latin letters; re-embed it "
                    "with the latest `semantic` for other scripts.",
                )
            text = _WORD_SEPARATOR_PATTERN.sub(" ", text)
        token_ids: list[int] = self._tokenizer.encode(text).ids
        if len(token_ids) > self._sequence_length:
            max_token_count = self._sequence_length - 1  # One is the end-of-sequence token.
            raise InvalidValueError(
                "text",
                f"The encoder accepts at most {max_token_count} tokens (about 40 words), but got "
                f"{len(token_ids) - 1}; use fewer words.",
            )
        return token_ids


def _is_mostly_latin(text: str) -> bool:
    """Return whether most alphanumeric characters of `text` are Latin letters or digits."""
    unicode_names = [unicodedata.name(character, "") for character in text if character.isalnum()]
    latin_count = sum(name.startswith(("LATIN", "DIGIT")) for name in unicode_names)
    return 2 * latin_count > len(unicode_names)
