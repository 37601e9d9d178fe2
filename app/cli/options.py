"""Derives the commands' flags from `serupa.options`, and declares those of the CLI alone."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from annotated_types import Ge, Le

from serupa.app.options import TextOption, list_text_options, to_keywords
from serupa.messages import get_flag

if TYPE_CHECKING:
    from serupa.collection import Collection

type Command = Callable[..., None]

DatasetArgument = Annotated[
    Path, typer.Argument(metavar="IMAGES", help="A directory of images, or s3://bucket/prefix.")
]
CollectionOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The collection. [default: SERUPA_COLLECTION, or ./collection]"
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_options(options_class: type) -> Callable[[Command], Command]:
    """Add a flag for each option of `options_class`, and pass their values as `**options`."""
    parameters = [_build_parameter(option) for option in list_text_options(options_class)]

    def decorator(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {parameter.name: arguments.pop(parameter.name) for parameter in parameters}
            command(**arguments, **to_keywords(values))

        *own_parameters, _ = inspect.signature(command).parameters.values()
        own_parameters = [item.replace(kind=item.KEYWORD_ONLY) for item in own_parameters]
        signature = inspect.Signature([*own_parameters, *parameters])
        vars(wrapper)["__signature__"] = signature
        wrapper.__annotations__ = {
            name: parameter.annotation for name, parameter in signature.parameters.items()
        }
        return wrapper

    return decorator


def _build_parameter(option: TextOption) -> inspect.Parameter:
    """Return the function parameter from which Typer makes the option's flag."""
    flag = get_flag(option.name)
    if option.value_type is bool and option.default is None:
        flag = f"{flag}/--no-{flag.removeprefix('--')}"
    bounds: dict[str, Any] = {}
    for limit in option.limits:
        match limit:
            case Ge(ge=minimum):
                bounds["min"] = minimum
            case Le(le=maximum):
                bounds["max"] = maximum
    help_text, value_type = option.declaration.help, option.value_type
    if option.is_repeatable:
        help_text, value_type = f"{help_text} Repeatable.", list[value_type]  # type: ignore[valid-type]
    typer_option = typer.Option(flag, help=help_text, metavar=option.declaration.metavar, **bounds)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.default is MISSING else option.default,
        annotation=Annotated[
            value_type | None if option.default is None else value_type, typer_option
        ],
    )


def open_collection(directory: Path | None) -> Collection:
    """Return the collection that --collection or the SERUPA_* variables name."""
    from serupa.app.settings import read_settings

    collection = read_settings(directory).make_collection()
    collection.maintenance.disable_background_refresh()
    return collection
