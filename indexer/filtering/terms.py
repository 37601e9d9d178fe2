"""Hashes terms. Catalogs store the hashes, so what is hashed belongs to the stored format.

An image's label, each of its ancestor directories and each of its field values is a term.
"""

import hashlib
import unicodedata
from functools import lru_cache

from serupa.indexer.metadata.fields import (
    ImageAttributes,
    NumericString,
    normalize_field_name,
    resembles_thousands,
)


def _hash_term(*parts: str) -> int:
    """Return a signed 64-bit hash."""
    data = unicodedata.normalize("NFC", "\0".join(parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


_hash_term_cached = lru_cache(4096)(_hash_term)

HAS_LABEL_TERM_HASH = _hash_term("labelled")


def hash_label_term(label: str) -> int:
    return _hash_term_cached("label", label)


def hash_directory_term(directory: str) -> int:
    return _hash_term_cached("folder", directory)


def compute_field_id(field_name: str) -> int:
    return _hash_term_cached("field", normalize_field_name(field_name))


def hash_value_term(field_name: str, text: str) -> int:
    """The number 1.125 is another term than the string "1.125", which may mean 1125."""
    is_number = isinstance(text, NumericString) and resembles_thousands(text)
    return _hash_term("number" if is_number else "field", normalize_field_name(field_name), text)


def hash_text_terms(field_name: str, text: str) -> tuple[int, ...]:
    """Return the hash of each term of the field that has exactly this text."""
    variants = (str(text), NumericString(text))
    return tuple(dict.fromkeys(hash_value_term(field_name, variant) for variant in variants))


def hash_label_and_directory_terms(image: ImageAttributes, *, uploaded: bool) -> set[int]:
    hashes = set() if image.label is None else {hash_label_term(image.label), HAS_LABEL_TERM_HASH}
    directory = "" if uploaded else image.path
    while directory := directory.rpartition("/")[0]:
        hashes.add(hash_directory_term(directory))
    return hashes
