"""Validates the arguments of the Python API, and converts them to their internal types."""

import inspect
import os
import reprlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, fields, replace
from functools import cache, wraps
from io import BytesIO
from typing import Any, Concatenate

import numpy as np
import numpy.typing as npt
from PIL import Image
from pydantic import ConfigDict, TypeAdapter, ValidationError, validate_call, with_config

from serupa.errors import InvalidValueError, UnreadableImageError
from serupa.indexer.filtering.filters import Filter
from serupa.indexer.metadata.fields import coerce_field_text
from serupa.messages import OptionRef
from serupa.models.imaging import Decoder
from serupa.models.imaging.stretch import convert_array_to_uint8
from serupa.options import FilterOptions, PathLike

ImageInput = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray
"""A file's path or its bytes, a Pillow image, or an array of height x width x channels."""

_CONFIG = ConfigDict(arbitrary_types_allowed=True, defer_build=True)
_pillow_load_lock = threading.Lock()


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Validate each call's arguments against the annotations, and raise InvalidValueError."""
    validated, signature = validate_call(config=_CONFIG)(function), inspect.signature(function)

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        signature.bind(*args, **kwargs)  # An unknown keyword stays a TypeError.
        with _translate_errors(function.__qualname__, signature):
            return validated(*args, **kwargs)

    return wrapper


def accepts_request[**P, Request, R](
    model: Callable[P, Request],
) -> Callable[[Callable[[Request], R]], Callable[P, R]]:
    """Give a function of one request the signature of that request's constructor."""
    return lambda function: _expand_request(function, model)


def method_accepts_request[**P, Self, Request, R](
    model: Callable[P, Request],
) -> Callable[[Callable[[Self, Request], R]], Callable[Concatenate[Self, P], R]]:
    """Like `accepts_request`, for a method."""
    return lambda method: _expand_request(method, model)


def _expand_request(function: Callable[..., Any], model: Any) -> Any:
    """Return a wrapper that builds a `model` from its arguments, and passes it to `function`."""
    original, request_signature = inspect.signature(function), _build_signature(model)
    *leading_parameters, _ = original.parameters.values()
    leading_count = len(leading_parameters)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = request_signature.bind(*args[leading_count:], **kwargs).arguments
        with _translate_errors(model.__name__, request_signature):
            request = _get_validator(model).validate_python(arguments)
        return function(*args[:leading_count], request)

    parameters = request_signature.parameters.values()
    vars(wrapper)["__signature__"] = original.replace(parameters=[*leading_parameters, *parameters])
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    wrapper.__annotations__["return"] = original.return_annotation
    return wrapper


@cache
def _get_validator(model: Any) -> TypeAdapter[Any]:
    """Return the validator of a request class, which is built at its first use."""
    return TypeAdapter(with_config(_CONFIG)(model))


def _build_signature(model: Any) -> inspect.Signature:
    """Return the signature of a dataclass's constructor, with the fields' own annotations."""
    parameters = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY
            if field.kw_only
            else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=inspect.Parameter.empty if field.default is MISSING else field.default,
            annotation=field.type,
        )
        for field in fields(model)
    ]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


@contextmanager
def _translate_errors(validator_title: str, signature: inspect.Signature) -> Iterator[None]:
    """Turn the named validator's error into an InvalidValueError for its first bad argument."""
    try:
        yield
    except ValidationError as error:
        if error.title != validator_title:
            raise
        errors = error.errors()
        location, value = errors[0]["loc"][0], errors[0]["input"]
        reasons = dict.fromkeys(item["msg"] for item in errors if item["loc"][0] == location)
        name = list(signature.parameters)[location] if isinstance(location, int) else location
        reason = f"{'; or: '.join(reasons)}; got {reprlib.repr(value)}."
        raise InvalidValueError(name, reason) from None


def load_image_input(image: Any) -> bytes | Image.Image:
    """Return a file's bytes, or a loaded Pillow image, for any `ImageInput`."""
    if isinstance(image, str | os.PathLike):
        with open(os.path.expanduser(image), "rb") as file:
            return file.read()
    if isinstance(image, np.ndarray):
        return _convert_array(image)
    if isinstance(image, Image.Image):
        return _load_pillow_image(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    raise InvalidValueError(
        "picture",
        f"Expected a path, bytes, a Pillow image or an array; got {type(image).__name__}.",
    )


def encode_upload(image: Any, decoder: Decoder) -> bytes:
    """Return the file to store for an `ImageInput`. A Pillow image or an array becomes a PNG."""
    loaded = load_image_input(image)
    if isinstance(loaded, bytes):
        return loaded
    file = BytesIO()
    decoder.decode(loaded, max(loaded.size)).pixels.save(file, "PNG", icc_profile=None)
    return file.getvalue()


def _load_pillow_image(image: Image.Image) -> Image.Image:
    """Load the pixels under a lock: Pillow loads lazily, and that is not thread-safe."""
    with _pillow_load_lock:
        if getattr(image, "tile", None) and getattr(image, "fp", None) is None:
            raise InvalidValueError("picture", "The image's file was closed before it was read.")
        try:
            image.load()
        except (OSError, ValueError, SyntaxError) as error:
            raise UnreadableImageError(f"Pillow can't load the image ({error}).") from error
    if 0 in image.size:
        raise InvalidValueError("picture", f"The image has no pixels; its size is {image.size}.")
    return image.convert("LA") if image.mode == "La" else image


def _convert_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    has_image_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (3, 4))
    if not (has_image_shape and pixels.size and pixels.dtype.kind in "buif"):
        raise InvalidValueError(
            "picture",
            t"Expected a numeric array of height x width, with 1, 3 or 4 channels last; got "
            t"{pixels.dtype} of shape {pixels.shape}. Pass a vector as {OptionRef('vector')}.",
        )
    return Image.fromarray(convert_array_to_uint8(pixels))


def to_id_tuple(ids: list[int] | int | None) -> tuple[int, ...]:
    return (ids,) if isinstance(ids, int) else tuple(ids or ())


def to_path_list(paths: PathLike | Sequence[PathLike]) -> list[str]:
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [os.fspath(path) for path in paths]


def to_vector(vector: npt.ArrayLike) -> np.ndarray:
    try:
        return np.asarray(vector)
    except ValueError:
        raise InvalidValueError(
            "vector", f"Expected one row of numbers; got {reprlib.repr(vector)}."
        ) from None


def build_filter(options: FilterOptions, public_fields: frozenset[str] | None) -> Filter:
    """Normalize `label`, `folder` and `where`, each of which takes one value or several."""
    where = options.where
    image_filter = Filter(
        labels=() if options.label is None else _to_strings(options.label, "label"),
        directories=() if options.folder is None else _to_strings(options.folder, "folder"),
        public_fields=public_fields,
    )
    if where is None:
        return image_filter
    if not isinstance(where, Mapping):
        return replace(image_filter, expressions=_to_strings(where, "where"))
    exact_values = (
        (coerce_field_text(name, "where"), value)
        for name, values in where.items()
        for value in _to_strings(values, "where")
    )
    return replace(image_filter, exact_values=tuple(exact_values))


def _to_strings(values: object, parameter: str) -> tuple[str, ...]:
    items = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if strings := tuple(coerce_field_text(item, parameter) for item in items):
        return strings
    # An empty list would match every image, and a loop over the matches might remove them.
    raise InvalidValueError(parameter, "The list is empty; give a value, or leave the filter out.")
