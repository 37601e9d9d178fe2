"""The `serupa` command.

Each command imports its heavy dependencies when it runs, so that `serupa --help` is quick.
"""

import atexit
import errno
import gc
import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from serupa.app.cli import (
    collection,
    encoders,
    feedback,
    index,
    records,
    reports,
    search,
    serve,
    sources,
    training,
)
from serupa.app.cli.options import Command
from serupa.app.cli.output import configure_logging, print_error, print_output
from serupa.errors import InvalidValueError, SerupaError

_COMMANDS: dict[str, Command] = {
    "index": index.index_sources,
    "serve": serve.serve_collection,
    "search": search.search_images,
    "identify": search.identify_images,
    "classify": search.classify_images,
    "tune": feedback.tune_ranking,
    "status": collection.print_status,
    "train": training.train_encoder,
    "evaluate": training.evaluate_encoders,
    "duplicates": reports.list_duplicates,
    "doubts": reports.list_label_issues,
    "create": index.create_collection,
    "add": records.add_image,
    "edit": records.edit_image,
    "revert": records.revert_edits,
    "delete": records.delete_images,
    "undelete": records.undelete_images,
    "fields": reports.list_fields,
    "notation": collection.set_notation,
    "export": reports.export_records,
    "copy": collection.copy_collection,
    "sample": collection.write_sample,
}
_ENCODER_COMMANDS: dict[str, Command] = {
    "list": encoders.list_encoders,
    "add": encoders.add_encoder,
    "default": encoders.set_default_encoder,
    "remove": encoders.remove_encoder,
}
_FEEDBACK_COMMANDS: dict[str, Command] = {
    "add": feedback.add_feedback,
    "list": feedback.list_feedback,
    "clear": feedback.clear_feedback,
}
_SOURCE_COMMANDS: dict[str, Command] = {
    "list": sources.list_sources,
    "remove": sources.remove_source,
}


class _FlagNamingCommand(TyperCommand):
    """Names an invalid parameter by its flag, if this command takes it as one."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InvalidValueError as error:
            for parameter in self.params:
                if parameter.name == error.field and parameter.param_type_name == "option":
                    raise InvalidValueError(parameter.opts[0], error.reason) from error
            raise


def _build_group(commands: dict[str, Command], **settings: Any) -> typer.Typer:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, **settings)
    for name, command in commands.items():
        group.command(name, cls=_FlagNamingCommand)(command)
    return group


cli = _build_group(
    _COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
)
cli.add_typer(
    _build_group(_ENCODER_COMMANDS, help="Keep several encoders in one collection."),
    name="encoders",
)
cli.add_typer(
    _build_group(_FEEDBACK_COMMANDS, help="Record confirmed results, for `serupa tune`."),
    name="feedback",
)
cli.add_typer(
    _build_group(_SOURCE_COMMANDS, help="List or remove sources. `serupa index` adds them."),
    name="sources",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_output(f"Serupa {version('serupa')}")
        raise typer.Exit


@cli.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Reverse image search for a directory of images."""


def main() -> None:
    # Otherwise garbage collection, during imports and at exit, takes a fifth of a short command.
    gc.set_threshold(50_000, 100)
    atexit.register(gc.freeze)
    configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As standard error does already.
    try:
        cli()
    except SerupaError as error:
        print_error(error)
        sys.exit(1)
    except OSError as error:
        is_disk_full = error.errno == errno.ENOSPC
        remedy = "free some space" if is_disk_full else "check the path and its permissions"
        print_error(f"{error.filename or 'A file'} can't be used ({error.strerror}); {remedy}.")
        sys.exit(1)
