"""The arguments of each Python call: the shared options, and those that only Python takes.

`validation.accepts_request` turns the constructor of each class into a method's signature.
"""

import threading
from collections.abc import Sequence
from dataclasses import field

import numpy.typing as npt
from PIL import Image
from pydantic import SkipValidation

from serupa import options
from serupa.models.imaging import Box
from serupa.models.imaging.memory_limit import DEFAULT_MAX_MEGAPIXELS
from serupa.options import PathLike, PositiveFloat, define_options
from serupa.progress import ProgressReporter, ignore_progress
from serupa.validation import ImageInput, load_image_input


@define_options
class _LongJob:
    """A call that reports its progress."""

    progress: ProgressReporter | None = None

    @property
    def reporter(self) -> ProgressReporter:
        return self.progress or ignore_progress


@define_options
class _ImageArgument:
    picture: SkipValidation[ImageInput] = field(kw_only=False)


@define_options
class _ImageQuery(_ImageArgument, options.EmbedOptions):
    """A call that needs a query image."""

    def load_image(self) -> tuple[bytes | Image.Image, Box | None]:
        """Return the query image, and the box to crop it to."""
        return load_image_input(self.picture), Box(*self.box) if self.box else None


@define_options
class SearchRequest(options.ImageSearchOptions):
    """The arguments of `Collection.search`."""

    picture: SkipValidation[ImageInput | None] = field(default=None, kw_only=False)
    vector: SkipValidation[npt.ArrayLike | None] = None


@define_options
class IdentifyRequest(options.IdentifyOptions, _ImageQuery):
    """The arguments of `Collection.identify`."""


@define_options
class EmbedRequest(_ImageQuery):
    """The arguments of `Collection.embed`."""


@define_options
class ClassifyRequest(options.ClassifyOptions, _ImageQuery):
    """The arguments of `Collection.classify`."""


@define_options
class FeedbackRequest(options.FeedbackOptions, _ImageArgument):
    """The arguments of `Collection.add_feedback`."""

    image_id: options.ImageId | None = field(default=None, kw_only=False)


@define_options
class TuneRequest(options.TuneOptions, _LongJob):
    """The arguments of `Collection.tune_ranking`."""


@define_options
class FilterRequest(options.FilterOptions):
    """The arguments of `Collection.images`."""


@define_options
class PageRequest(options.PageOptions):
    """The arguments of `Collection.list_page`."""


@define_options
class ScanRequest(options.FilterOptions, options.EncoderChoice):
    """The arguments of `Collection.scan`."""

    labeled_only: bool = False


@define_options
class DeleteRequest(options.DeleteOptions):
    """The arguments of `Collection.remove_matching`."""


@define_options
class DoubtsRequest(options.DoubtsOptions, _LongJob):
    """The arguments of `Collection.doubts`."""


@define_options
class ExportRequest(options.ExportOptions, _LongJob):
    """The arguments of `Collection.export`."""

    out: PathLike = field(kw_only=False)


@define_options
class CreateRequest(options.CreateOptions, _LongJob):
    """The arguments of `Collection.create`."""


@define_options
class AddEncoderRequest(options.AddEncoderOptions, _LongJob):
    """The arguments of `Collection.add_encoder`."""

    encoder: PathLike = field(kw_only=False)


@define_options
class _SyncRequest(options.IndexOptions, _LongJob):
    """The arguments that `index` and `watch` share."""

    images: PathLike | Sequence[PathLike] = field(default=(), kw_only=False)


@define_options
class IndexRequest(options.DryRunOption, _SyncRequest):
    """The arguments of `Collection.index`."""


@define_options
class WatchRequest(options.WatchOptions, _SyncRequest):
    """The arguments of `Collection.watch`."""

    stop: threading.Event | None = None


@define_options
class DatasetRequest(options.DatasetOptions, _LongJob):
    """The arguments that `train` and `evaluate` share."""

    images: PathLike = field(kw_only=False)
    max_megapixels: PositiveFloat = DEFAULT_MAX_MEGAPIXELS


@define_options
class EvaluateRequest(options.EvaluateOptions, DatasetRequest):
    """The arguments of `serupa.evaluate`."""


@define_options
class TrainRequest(options.TrainingOptions, DatasetRequest):
    """The arguments of `serupa.train`."""


@define_options
class ValuesRequest(options.ValuesOptions):
    """The arguments of `Collection.values`."""

    field: str = field(kw_only=False)
