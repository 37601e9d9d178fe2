"""Declares each option once, with its type, default, limits and help text.

The Python API (`requests.py`), the command line (`app/cli/options.py`) and HTTP
(`app/api/parameters.py`) derive their parameters from these classes. This module imports nothing
heavy, so that `serupa --help` is quick.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, dataclass_transform

from annotated_types import BaseMetadata, Ge, Gt, Le, Lt, MaxLen, MinLen

from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.pretrained import DEFAULT_ENCODER, PRETRAINED_ENCODERS
from serupa.models.training.options import OptionalPart, TrainableEncoder, TrainingRecipe

DEFAULT_K = 16
DEFAULT_MIN_STRENGTH = 18.0
MAX_K = 1000
MAX_OFFSET = 10_000
MAX_EXAMPLES = 100
MAX_TEXT_LENGTH = 1000
MAX_ID = 2**53 - 1
"""The largest integer that JavaScript represents exactly."""
MAX_HTTP_FILTER_VALUES = 200


@dataclass(frozen=True)
class Option:
    """Annotates a field as an option of the command line and of HTTP."""

    help: str
    metavar: str | None = None
    text_type: Any = None
    """Its type on the command line and in a URL, where Python accepts more forms."""
    text_default: Any = ...
    """Its default there, where that differs from Python's."""
    http_limit: BaseMetadata | None = None
    """A tighter limit for HTTP, where one request must not be able to occupy the service."""


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def define_options[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass, without the generated methods that only slow down imports."""
    return dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)


class _Unvalidated:
    """Like pydantic's SkipValidation, for a value that `validation.py` converts later."""

    def __get_pydantic_core_schema__(self, *_: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.any_schema()


class _ExpandUser:
    """Makes pydantic expand a leading tilde in a path."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(os.path.expanduser, handler(source))


PathLike = Annotated[str | os.PathLike[str], _ExpandUser()]
PositiveFloat = Annotated[float, Gt(0), Lt(inf)]
ImageId = Annotated[int, Ge(0), Le(MAX_ID)]
Limit = Annotated[int, Ge(1), Le(2**31)]
Scalar = str | int | float | bool
Bands = str | Sequence[int]
DecimalMark = Literal[".", ","]
FieldType = Literal["text", "number", "date"]
DateOrder = Literal["day-first", "month-first"]


def _make_filter_option(help: str, metavar: str) -> Option:
    return Option(help, metavar, list[str], http_limit=MaxLen(MAX_HTTP_FILTER_VALUES))


def _make_example_option(help: str) -> Option:
    return Option(help, "ID", list[ImageId], http_limit=MaxLen(MAX_EXAMPLES))


# Queries

_QueryBox = Annotated[
    tuple[int, int, int, int] | None,
    Option("Crop the upright query image to this box, in pixels.", "X,Y,W,H", str),
]


@define_options
class FilterOptions:
    """Selects images by their label, directory and fields."""

    label: Annotated[
        str | Iterable[str] | None,
        _Unvalidated(),
        _make_filter_option("Only images with this label.", "LABEL"),
    ] = None
    folder: Annotated[
        str | Iterable[str] | None,
        _Unvalidated(),
        _make_filter_option("Only images below this directory of their source.", "PATH"),
    ] = None
    where: Annotated[
        Mapping[str, Scalar | Iterable[Scalar]] | str | Iterable[str] | None,
        _Unvalidated(),
        _make_filter_option(
            "A condition on a field: `field:text`, `field!=value`, or `=`, `<`, `<=`, `>` or `>=` "
            "with a number or a date.",
            "TERM",
        ),
    ] = None


@define_options
class EncoderChoice:
    """Chooses one of a collection's encoders."""

    encoder: Annotated[
        str | None, Option("One of the collection's encoders; without it, the default.", "NAME")
    ] = None


@define_options
class EmbedOptions(EncoderChoice):
    """The options of `embed`, which every query by image takes too."""

    box: _QueryBox = None


@define_options
class ClassifyOptions(EmbedOptions):
    """The options of `classify`."""

    k: Annotated[
        Annotated[int, Ge(1), Le(MAX_K)] | None,
        Option("The maximum number of labels.", text_default=5),
    ] = None


@define_options
class _ResultOptions(FilterOptions, EncoderChoice):
    """The options that `search` and `identify` share."""

    k: Annotated[int, Ge(1), Le(MAX_K), Option("The maximum number of results.")] = DEFAULT_K
    group_by: Annotated[
        str | None,
        Option("One result for each value of `label` or a field.", "FIELD", http_limit=MinLen(1)),
    ] = None


@define_options
class SearchOptions(_ResultOptions):
    """The options of any search."""

    text: Annotated[
        str | None,
        Option("A text query, alone or with others.", "TEXT", http_limit=MaxLen(MAX_TEXT_LENGTH)),
    ] = None
    like: Annotated[
        list[ImageId] | ImageId | None,
        _make_example_option("A positive example: a stored image that results should resemble."),
    ] = None
    unlike: Annotated[
        list[ImageId] | ImageId | None,
        _make_example_option("A negative example: a stored image that they should not resemble."),
    ] = None
    offset: Annotated[int, Ge(0), Le(MAX_OFFSET), Option("The number of results to skip.")] = 0
    max_distance: Annotated[
        float, Ge(0), Option("Drop results beyond this distance.", "D", text_default=None)
    ] = inf
    ranking: Annotated[
        Ranking | None, Option("`context` re-ranks the results; without it, as the encoder does.")
    ] = None
    min_confidence: Annotated[
        Annotated[float, Ge(0), Le(1)] | None,
        Option("Drop results below this confidence. It needs a tuned collection.", "P"),
    ] = None


@define_options
class ImageSearchOptions(SearchOptions, EmbedOptions):
    """The options of a search that may have a query image."""


@define_options
class IdentifyOptions(_ResultOptions, EmbedOptions):
    """The options of `identify`."""

    encoder: Annotated[
        str | None, Option("The encoder that retrieves candidates; without it, all do.", "NAME")
    ] = None
    min_strength: Annotated[
        float, Ge(1), Le(150), Option("The strength that a match needs; more is stricter.", "N")
    ] = DEFAULT_MIN_STRENGTH


# Feedback


@define_options
class FeedbackOptions:
    """A query photograph's right answer. Without one, its object isn't in the collection."""

    image_id: Annotated[ImageId | None, Option("The id of the right image.", "ID")] = None
    key: Annotated[str | None, Option("The key of the right image.", "KEY")] = None
    label: Annotated[str | None, Option("The label that every right image has.", "LABEL")] = None
    box: _QueryBox = None


@define_options
class TuneOptions(EncoderChoice):
    """The options of `tune`."""

    reset: Annotated[bool, Option("Remove the tuning instead, and keep the feedback.")] = False


# Reports, and deleting by a filter


@define_options
class PageOptions(FilterOptions):
    """The options of a page of records."""

    name: Annotated[
        Annotated[str, MaxLen(255)] | None, Option("A substring of the key or the path.")
    ] = None
    after: Annotated[ImageId, Option("The last id of the previous page.")] = 0
    limit: Annotated[Limit, Option("The page size.", http_limit=Le(1000))] = 48


@define_options
class ValuesOptions(FilterOptions):
    """The options for counting a field's values."""

    limit: Annotated[Limit, Option("The maximum number of values.", http_limit=Le(10_000))] = 100


@define_options
class DoubtsOptions(FilterOptions, EncoderChoice):
    """The options of `doubts`."""

    limit: Annotated[Limit, Option("The maximum number of images.", http_limit=Le(1000))] = 100


@define_options
class ExportOptions(FilterOptions, EncoderChoice):
    """The options of `export`."""

    vectors: Annotated[bool, Option("Include each image's vector.")] = False
    neighbours: Annotated[
        int, Ge(0), Le(MAX_K), Option("Include this many nearest neighbours of each image.")
    ] = 0


@define_options
class DeleteOptions(FilterOptions):
    """The options for deleting by a filter."""

    confirm: Annotated[
        Annotated[int, Ge(0)] | None,
        Option("The number of matching images, which the error without it gives.", "COUNT"),
    ] = None


# Indexing

_NewEncoder = Annotated[
    PathLike | None,
    Option(
        f"{', '.join(PRETRAINED_ENCODERS)}, lbp, ltp, clbp, ldp, gabor, odbtc, hf:OWNER/NAME or a "
        f"model file; without it, the collection's own, or {DEFAULT_ENCODER} in a new one.",
        "NAME|MODEL.onnx",
        str,
    ),
]
_Ray = Annotated[str | None, Option("Embed on the Ray cluster at this address.", "ADDRESS")]
_REGIONS = Option("Also embed regions, to find an image from a fragment of it.")
_BANDS = Option(
    "The bands of multi-band files, counted from 1; or one band; or auto.", "R,G,B", str
)


@define_options
class _SpaceOptions:
    """The settings that are stored with each encoder."""

    metric: Annotated[Metric | None, Option("The distance; without it, the encoder's own.")] = None
    ranking: Annotated[
        Ranking | None,
        Option("The default ranking of searches; without it, context for a pretrained network."),
    ] = None


@define_options
class CreateOptions(_SpaceOptions):
    """The options of `create`."""

    encoder: _NewEncoder = None
    regions: Annotated[bool, _REGIONS] = False


@define_options
class AddEncoderOptions(_SpaceOptions):
    """The options for adding an encoder."""

    name: Annotated[
        str | None, Option("Its name in searches; without it, its architecture.", "NAME")
    ] = None
    regions: Annotated[bool, _REGIONS] = False
    ray: _Ray = None


@define_options
class MetadataOptions:
    """Names a metadata file, and how to read it."""

    metadata: Annotated[
        PathLike | None,
        Option("A metadata file with a path column, and any others.", "FILE.csv|.xlsx|.ods", Path),
    ] = None
    path_column: Annotated[
        str | Sequence[str] | None,
        Option(
            "A column of paths or URLs; without it, `path` or a detected one.", "NAME", list[str]
        ),
    ] = None
    label_column: Annotated[
        str | None, Option("The metadata file's column of labels, if not `label`.", "NAME")
    ] = None
    worksheet: Annotated[str | None, Option("The workbook's worksheet to read.", "NAME")] = None
    encoding: Annotated[
        str | None, Option("The metadata file's encoding, if it isn't Unicode.", "NAME")
    ] = None


@define_options
class IndexOptions(_SpaceOptions, MetadataOptions):
    """An option that is None keeps the value that the collection has stored."""

    name: Annotated[
        str | None, Option("Add the source under this name, or relocate that source.", "NAME")
    ] = None
    encoder: _NewEncoder = None
    regions: Annotated[bool | None, _REGIONS] = None
    reembed: Annotated[bool, Option("Re-embed the collection with the given encoder.")] = False
    key_column: Annotated[
        str | None, Option("The metadata file's column of your own ids.", "NAME")
    ] = None
    list_columns: Annotated[
        Sequence[str] | None, Option("A column whose cells are lists.", "NAME", list[str])
    ] = None
    replace_metadata: Annotated[
        bool, Option("Erase the values of the images that the metadata file has no row for.")
    ] = False
    bands: Annotated[Bands | None, _BANDS] = None
    prune: Annotated[
        bool, Option("Confirm the removals, changes and erasures that a safety check blocks.")
    ] = False
    allow_private: Annotated[bool | None, Option("Also download from private addresses.")] = None
    requester_pays: Annotated[
        bool | None, Option("Accept the charges for reading a Requester Pays bucket.")
    ] = None
    max_download_mb: PositiveFloat | None = None
    """Not a flag: the command line reads SERUPA_MAX_UPLOAD_MB."""
    ray: _Ray = None


@define_options
class DryRunOption:
    """The option of a single run, which watching doesn't take."""

    dry_run: Annotated[bool, Option("Report what would change, and write nothing.")] = False


@define_options
class WatchOptions(IndexOptions):
    """The options of watching."""

    every: Annotated[
        PositiveFloat | None,
        Option(
            "The poll interval when watching; without it, by the source's size.",
            "SECONDS",
            Annotated[float, Ge(1)],
        ),
    ] = None


@define_options
class IndexCommandOptions(DryRunOption, WatchOptions):
    """The options of `serupa index`, which either runs once or watches."""


# Training and evaluation


@define_options
class DatasetOptions(MetadataOptions):
    """The options that `train` and `evaluate` share."""

    bands: Annotated[Bands, _BANDS] = "auto"


@define_options
class EvaluateOptions(DatasetOptions):
    """The options of `evaluate`."""

    encoder: Annotated[
        PathLike | Sequence[PathLike],
        Option("An encoder to score; without it, all built-in ones.", "NAME|MODEL.onnx", list[str]),
    ] = ()
    queries: Annotated[
        PathLike | None, Option("Query photographs, in a subdirectory for each label.", "DIR", Path)
    ] = None
    report: Annotated[
        PathLike | None, Option("Also write an HTML report with charts.", "FILE.html", Path)
    ] = None


@define_options
class TrainingOptions(DatasetOptions):
    """The options of `train`."""

    encoder: Annotated[TrainableEncoder, Option("The architecture. All but cae need labels.")]
    out: Annotated[PathLike, Option("The model file to write.", "MODEL.onnx", Path)]
    holdout: Annotated[float, Option("The fraction of each class held out for scoring.")] = 0.25
    epochs: Annotated[
        Annotated[int, Ge(1)] | None, Option("The number of epochs; without it, the encoder's own.")
    ] = None
    seed: Annotated[int, Ge(0), Le(2**32), Option("The random seed.")] = 0
    recipe: Annotated[TrainingRecipe, Option("`paper` trains as published.")] = "serupa"
    with_parts: Annotated[
        Sequence[OptionalPart],
        Option(
            "An optional part to add: paper-descriptor (cnn, cae), slantlet (cnn-slt), or "
            "pair-loss, prior or lbp-sift (dpml).",
            "PART",
            list[str],
        ),
    ] = ()
    without_parts: Annotated[
        Sequence[OptionalPart], Option("An optional part to leave out.", "PART", list[str])
    ] = ()
