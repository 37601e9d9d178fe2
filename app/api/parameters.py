"""Query parameters, derived from `serupa.options`.

Unknown parameters are rejected, so that a mistyped filter can't pass unnoticed.
"""

from typing import Annotated, Any, Literal

from fastapi import Path
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model

from serupa import options
from serupa.app.options import TextOption, list_text_options, to_keywords
from serupa.models.imaging.decoded_image import BOX_PATTERN
from serupa.options import MAX_HTTP_FILTER_VALUES, MAX_ID

MAX_QUERY_PARAMETERS = 4 * MAX_HTTP_FILTER_VALUES
"""Parsing them takes quadratic time."""

ImageIdParameter = Annotated[int, Path(alias="id", ge=0, le=MAX_ID)]

_EXTRA_METADATA = {
    "box": WithJsonSchema({"type": "string", "pattern": BOX_PATTERN}),
    "name": Field(pattern=r"^[^\x00]*$"),  # PostgreSQL rejects NUL in text.
}


class _QueryModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def to_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments for the `Collection` method."""
        return to_keywords(vars(self))


def _build_model(options_class: type) -> type[_QueryModel]:
    """Return a query model with a parameter for each option of `options_class`."""
    fields: dict[str, Any] = {
        option.name: _build_field(option) for option in list_text_options(options_class)
    }
    return create_model(options_class.__name__, __base__=_QueryModel, **fields)


def _build_field(option: TextOption) -> tuple[Any, Any]:
    annotation, default = _annotate(option.value_type, *option.limits), option.default
    if option.is_repeatable:
        annotation, default = list[annotation], []  # type: ignore[valid-type]
    annotation = _annotate(
        annotation, option.declaration.http_limit, _EXTRA_METADATA.get(option.name)
    )
    field = Field(default, description=option.declaration.help)
    return (annotation | None if default is None else annotation), field


def _annotate(annotation: Any, *metadata: object) -> Any:
    present = [item for item in metadata if item is not None]
    return Annotated[annotation, *present] if present else annotation


# mypy can't analyze a base class that a call returns.
# mypy: disable-error-code="misc"


class SearchQuery(_build_model(options.SearchOptions)):
    pass


class ImageSearchQuery(_build_model(options.ImageSearchOptions)):
    pass


class IdentifyQuery(_build_model(options.IdentifyOptions)):
    pass


class EmbedQuery(_build_model(options.EmbedOptions)):
    pass


class ClassifyQuery(_build_model(options.ClassifyOptions)):
    pass


class PageQuery(_build_model(options.PageOptions)):
    pass


class DeleteQuery(_build_model(options.DeleteOptions)):
    pass


class ValuesQuery(_build_model(options.ValuesOptions)):
    pass


class DoubtsQuery(_build_model(options.DoubtsOptions)):
    pass


class ExportQuery(_build_model(options.ExportOptions)):
    format: Literal["csv", "parquet"] = "csv"


class FeedbackQuery(_build_model(options.FeedbackOptions)):
    pass


class TuneQuery(_build_model(options.TuneOptions)):
    pass


class FeedbackPageQuery(_QueryModel):
    after: int = Field(0, ge=0, le=MAX_ID, description="The last id of the previous page.")
    limit: int = Field(100, ge=1, le=1000, description="The page size.")


class ClearQuery(_QueryModel):
    """Has no parameters, so that a request with an unsupported filter erases nothing."""


class RevertQuery(_QueryModel):
    field: list[str] = Field(
        [], max_length=MAX_HTTP_FILTER_VALUES, description="`label` or a field; without it, all."
    )


class SkippedQuery(_QueryModel):
    offset: int = Field(0, ge=0, le=MAX_ID)
    limit: int = Field(200, ge=1, le=10_000)
