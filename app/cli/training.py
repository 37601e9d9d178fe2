"""The commands that work on a labelled directory: `train` and `evaluate`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from serupa.app.cli.options import DatasetArgument, JsonOption, with_options
from serupa.app.cli.output import print_json, print_output, print_table
from serupa.options import EvaluateOptions, TrainingOptions

if TYPE_CHECKING:
    from serupa.indexer.evaluation.evaluate import Evaluation


@with_options(TrainingOptions)
def train_encoder(images: DatasetArgument, **options: Any) -> None:
    """Train an encoder on a directory that has a subdirectory for each class."""
    from serupa.app.cli.progress import ProgressBars
    from serupa.app.settings import read_settings
    from serupa.requests import TrainRequest
    from serupa.training import run_training
    from serupa.validation import accepts_request

    train = accepts_request(TrainRequest)(run_training)
    max_megapixels = read_settings().max_megapixels
    with ProgressBars() as progress:
        evaluation = train(images, max_megapixels=max_megapixels, progress=progress, **options)
    if evaluation:
        _print_scores([evaluation])
    model_path = options["out"]
    print_output(f"Wrote {model_path}. Next: serupa index {images} --encoder {model_path}")


@with_options(EvaluateOptions)
def evaluate_encoders(images: DatasetArgument, as_json: JsonOption = False, **options: Any) -> None:
    """Compare encoders on a labelled directory."""
    from serupa.app.cli.progress import ProgressBars
    from serupa.app.settings import read_settings
    from serupa.indexer.evaluation.evaluate import rank_evaluations
    from serupa.requests import EvaluateRequest
    from serupa.training import run_evaluation
    from serupa.validation import accepts_request

    evaluate = accepts_request(EvaluateRequest)(run_evaluation)
    max_megapixels = read_settings().max_megapixels
    with ProgressBars() as progress:
        evaluations = evaluate(images, max_megapixels=max_megapixels, progress=progress, **options)
    if as_json:
        documents = [evaluation.to_json() for evaluation in evaluations]
        print_json({"encoders": documents, "best": rank_evaluations(evaluations)[0].encoder_name})
    else:
        _print_scores(evaluations)


def _print_scores(evaluations: Sequence[Evaluation]) -> None:
    from serupa.indexer.evaluation.table import build_score_table, iter_score_notes

    print_table(build_score_table(evaluations))
    print_output()
    for note in iter_score_notes(evaluations):
        print_output(note)
