"""The subcommands of `serupa feedback`, and `serupa tune`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from serupa.app.cli.options import CollectionOption, JsonOption, open_collection, with_options
from serupa.app.cli.output import print_json, print_output, print_table
from serupa.options import FeedbackOptions, TuneOptions

if TYPE_CHECKING:
    from serupa.schemas import Feedback, TuningReport


@with_options(FeedbackOptions)
def add_feedback(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="DIRECTORY|IMAGE",
            help="Query photographs in a subdirectory for each label, or one photograph.",
        ),
    ],
    collection: CollectionOption = None,
    **options: Any,
) -> None:
    """Record query photographs with their right images. One without any is of an absent object."""
    from serupa.app.cli.progress import ProgressBars

    with open_collection(collection) as target:
        if not path.is_dir():
            record = target.add_feedback(path, **options)
            print_output(f"Recorded feedback {record.id}: {_format_answer(record)}.")
        elif options:
            raise typer.BadParameter("A DIRECTORY takes its answers from its subdirectories alone.")
        else:
            with ProgressBars() as progress:
                count = target.add_feedback_directory(path, progress=progress)
            print_output(f"Photographs recorded: {count}. Next: serupa tune")


def list_feedback(as_json: JsonOption = False, collection: CollectionOption = None) -> None:
    """Print the id, the time and the answer of each query photograph."""
    with open_collection(collection) as target:
        records = target.list_feedback()
    times = [record.added_at.strftime("%Y-%m-%dT%H:%M:%SZ") for record in records]
    if as_json:
        documents = [
            asdict(record) | {"added_at": time} for record, time in zip(records, times, strict=True)
        ]
        return print_json({"feedback": documents})
    return print_table(
        (record.id, time, _format_answer(record))
        for record, time in zip(records, times, strict=True)
    )


def clear_feedback(
    feedback_ids: Annotated[
        list[int] | None,
        typer.Argument(metavar="[ID...]", help="As `serupa feedback list` shows; without it, all."),
    ] = None,
    collection: CollectionOption = None,
) -> None:
    """Erase query photographs and their answers. The tuning stays until `serupa tune` runs."""
    with open_collection(collection) as target:
        count = target.remove_feedback(feedback_ids) if feedback_ids else target.clear_feedback()
    print_output(f"Photographs erased: {count}.")


@with_options(TuneOptions)
def tune_ranking(
    as_json: JsonOption = False, collection: CollectionOption = None, **options: Any
) -> None:
    """Improve searches by photograph from the feedback, and calibrate their confidence."""
    from serupa.app.cli.progress import ProgressBars

    with open_collection(collection) as target, ProgressBars() as progress:
        report = target.tune_ranking(progress=progress, **options)
        rankings = {encoder.name: encoder.ranking for encoder in target.encoders()}
    if as_json:
        print_json(asdict(report))
    elif options.get("reset"):
        print_output(f"{report.encoder} is untuned now. The feedback is kept.")
    else:
        _print_report(report)
        if (report.active or report.calibrated) and rankings[report.encoder] != "context":
            print_output(f"{report.encoder} has `plain` as its default; add --ranking context.")


def _format_answer(record: Feedback) -> str:
    if record.image_id:
        return f"image {record.image_id}" + (f", key {record.key}" if record.key else "")
    return f"label {record.label}" if record.label else "not in the collection"


def _print_report(report: TuningReport) -> None:
    print_output(
        f"Feedback: {report.confirmations} confirmed, {report.absent} absent, "
        f"{report.unusable} whose image is no longer in the collection."
    )
    if accuracy := report.accuracy:
        print_output(
            f"Right image first, cross-validated: {accuracy.before:.3f} before, "
            f"{accuracy.after:.3f} after; {accuracy.after_for_unconfirmed:.3f} for an object "
            "without feedback."
        )
    if report.active:
        print_output(f"The adapter is active for {report.encoder}.")
    else:
        reason = "it isn't reliably better" if report.accuracy else "there is too little feedback"
        print_output(f"The adapter is inactive, because {reason}.")
    if report.calibrated:
        print_output("Searches by photograph have a confidence.")
    else:
        print_output(
            f"A confidence needs {report.confirmations_needed} more confirmations. They must cover "
            "three objects in all, and an indexed file doesn't count."
        )
