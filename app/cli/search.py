"""The commands that take query images: `search`, `identify` and `classify`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serupa.app.cli.options import CollectionOption, JsonOption, open_collection, with_options
from serupa.app.cli.output import (
    PathFormatter,
    make_path_formatter,
    print_csv,
    print_error,
    print_json,
    print_output,
    print_table,
)
from serupa.errors import InvalidValueError, UnreadableImageError
from serupa.messages import Interface, OptionRef, format_message
from serupa.options import ClassifyOptions, IdentifyOptions, ImageSearchOptions

if TYPE_CHECKING:
    from serupa.schemas import FieldFacts, LabelScores, Match, SearchResults

QueryImagesArgument = Annotated[
    list[Path], typer.Argument(metavar="IMAGE...", help="The query images.")
]


@with_options(ImageSearchOptions)
def search_images(
    images: Annotated[
        list[Path] | None, typer.Argument(metavar="[IMAGE...]", help="The query images.")
    ] = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Print the nearest images to each query image, or to text or stored examples."""
    if not (images or options.keys() & {"text", "like", "unlike"}):
        raise typer.BadParameter("Give an IMAGE, --text or --like.")
    if as_json and as_csv:
        raise typer.BadParameter("Give --json or --csv, not both.")
    with open_collection(collection) as target:
        print_results: Callable[[SearchResults, Path | None], None]
        if as_csv:
            print_results = _CsvPrinter(target.fields(), options.get("text", ""))
        elif as_json:
            print_results = _print_search_json
        else:
            print_results = partial(_print_search_table, make_path_formatter(target))
        if images:
            search = partial(target.search, **options)
            _run_queries(images, search, print_results, as_json, hint=", or use --text")
        else:
            print_results(target.search(**options), None)


@with_options(IdentifyOptions)
def identify_images(
    images: QueryImagesArgument,
    as_json: JsonOption = False,
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Print the images that are verified to show the same object as each query image, if any."""
    from serupa.app.responses import ResponseSerializer

    with open_collection(collection) as target:
        format_path = make_path_formatter(target)

        def print_matches(matches: list[Match], query_path: Path) -> None:
            if as_json:
                return print_json(ResponseSerializer().serialize_identification(matches))
            print_output(f"{query_path}:" if matches else f"{query_path}: no match")
            return print_table(
                (
                    f"{rank:4}",
                    f"strength {match.strength:.0f}",
                    format_path(match),
                    match.label or "",
                    f"id {match.id}",
                )
                for rank, match in enumerate(matches, start=1)
            )

        _run_queries(images, partial(target.identify, **options), print_matches, as_json)


@with_options(ClassifyOptions)
def classify_images(
    images: QueryImagesArgument,
    as_json: JsonOption = False,
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Print the most likely labels of each query image, with their scores."""
    from serupa.app.responses import serialize_classification

    def print_scores(scores: LabelScores, query_path: Path) -> None:
        if as_json:
            return print_json(serialize_classification(scores))
        print_output(f"{query_path}:" if scores else f"{query_path}: no labelled image can vote")
        return print_table((f"{score:8.4f}", label) for label, score in scores.items())

    with open_collection(collection) as target:
        _run_queries(images, partial(target.classify, **options), print_scores, as_json)


def _run_queries[Result](
    query_paths: list[Path],
    run_query: Callable[[bytes], Result],
    print_result: Callable[[Result, Path], None],
    as_json: bool,
    hint: str = "",
) -> None:
    """Run the queries in parallel, and print in order. A bad file fails only its own query."""
    from serupa.concurrency import map_in_threads

    def try_query(path: Path) -> Result | str:
        try:
            image = path.read_bytes()
        except OSError as error:
            return f"{path} can't be read ({error.strerror}); check it{hint}."
        try:
            return run_query(image)
        except UnreadableImageError as error:
            return format_message(t"{path}: {error}", Interface.CLI)
        except InvalidValueError as error:
            if error.field != "box":  # Only a box can be invalid for one image and not for all.
                raise
            return format_message(t"{path}: {OptionRef('box')}: {error.reason}", Interface.CLI)

    has_failed = False
    for path, result in zip(query_paths, map_in_threads(try_query, query_paths), strict=True):
        if isinstance(result, str):
            has_failed = True
            print_error(result)
            if as_json:
                print_json({"error": result})  # One line for each query, even a failed one.
        else:
            print_result(result, path)
    raise typer.Exit(has_failed)


def _print_search_json(results: SearchResults, _: Path | None) -> None:
    from serupa.app.responses import ResponseSerializer

    print_json(ResponseSerializer().serialize_search_results(results))


def _print_search_table(
    format_path: PathFormatter, results: SearchResults, query_path: Path | None
) -> None:
    if query_path:
        print_output(f"{query_path}:")
    print_table(
        (
            f"{rank:4}",
            f"{hit.distance:.4f}",
            format_path(hit),
            hit.label or "",
            f"id {hit.id}",
            "" if hit.confidence is None else f"confidence {hit.confidence:.2f}",
        )
        for rank, hit in enumerate(results, start=results.offset + 1)
    )


class _CsvPrinter:
    """Prints the results of several queries as one table, with a `query` column."""

    def __init__(self, fields: list[FieldFacts], query_text: str) -> None:
        self._fields, self._query_text = fields, query_text
        self._is_first = True

    def __call__(self, results: SearchResults, query_path: Path | None) -> None:
        from serupa.app.responses import ResponseSerializer
        from serupa.indexer.export import ExportSchema, build_result_rows, format_csv

        matches = ResponseSerializer().serialize_search_results(results).results
        header, *rows = build_result_rows(matches, ExportSchema(self._fields))
        rows = [[str(query_path or self._query_text), *row] for row in rows]
        if self._is_first:
            rows.insert(0, ["query", *header])
        print_csv(format_csv(rows), is_first_chunk=self._is_first)
        self._is_first = False
