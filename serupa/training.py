"""`serupa.evaluate` and `serupa.train`. Neither imports faiss, and a subprocess imports torch."""

from dataclasses import dataclass
from pathlib import Path

from serupa.indexer.evaluation.comparison import compare_encoders_on_directory
from serupa.indexer.evaluation.confidence import ConfidenceScores
from serupa.indexer.evaluation.evaluate import PRECISION_CUTOFFS, Evaluation, rank_evaluations
from serupa.indexer.evaluation.retrieval import RankingConfig
from serupa.indexer.metadata.header import ColumnMapping, to_tuple
from serupa.indexer.metadata.reader import read_metadata_file
from serupa.indexer.metadata.rows import MetadataTable
from serupa.models.encoders.metric import Metric, Ranking
from serupa.models.imaging import Decoder
from serupa.models.imaging.bands import parse_bands
from serupa.models.training.options import TrainingConfig
from serupa.requests import DatasetRequest, EvaluateRequest, TrainRequest
from serupa.subprocess_call import call_in_subprocess
from serupa.validation import accepts_request, to_path_list


@dataclass(frozen=True)
class Scores:
    """How well an encoder finds the images of a labeled directory, as a collection would."""

    encoder: str
    metric: Metric
    ranking: Ranking
    protocol: str
    """`held-out`, `all`, `apart`, or `paper` for a model that was trained on every query."""
    queries: int
    precision_at: dict[int, float]
    plain_precision_at: dict[int, float]
    mean_average_precision: float
    apr: float
    accuracy: float | None
    """Of a model's own classes, on images that it wasn't trained on."""
    confidence: ConfidenceScores | None = None
    """With enough `queries`: the scores after tuning on two thirds of them at a time."""


@accepts_request(EvaluateRequest)
def evaluate(request: EvaluateRequest) -> list[Scores]:
    """Score the given encoders, or else all built-in ones, on labelled images; best first."""
    return [_to_scores(evaluation) for evaluation in rank_evaluations(run_evaluation(request))]


@accepts_request(TrainRequest)
def train(request: TrainRequest) -> Scores | None:
    """Train an encoder, write it to `out`, and return its scores; or None without labels."""
    evaluation = run_training(request)
    return _to_scores(evaluation) if evaluation else None


def run_evaluation(request: EvaluateRequest) -> list[Evaluation]:
    """Return the full evaluation of each encoder, in the order of the request."""
    return compare_encoders_on_directory(
        Path(request.images),
        _read_metadata(request),
        Decoder(request.max_megapixels, parse_bands(request.bands)),
        to_path_list(request.encoder),
        Path(request.report) if request.report else None,
        request.reporter,
        Path(request.queries) if request.queries else None,
    )


def run_training(request: TrainRequest) -> Evaluation | None:
    """Train in a subprocess, and return the new model's full evaluation."""
    config = TrainingConfig(
        request.encoder,
        request.recipe,
        request.epochs,
        request.seed,
        request.holdout,
        tuple(request.with_parts),
        tuple(request.without_parts),
    )
    return call_in_subprocess(
        "serupa.indexer.evaluation.train:train_on_directory",
        Path(request.images),
        _read_metadata(request),
        Decoder(request.max_megapixels, parse_bands(request.bands)),
        config,
        Path(request.out),
        progress=request.reporter,
    )


def _read_metadata(request: DatasetRequest) -> MetadataTable | None:
    if not request.metadata:
        return None
    mapping = ColumnMapping(
        to_tuple(request.path_column), request.label_column, worksheet=request.worksheet
    )
    return read_metadata_file(Path(request.metadata), request.encoding, mapping)


def _to_scores(evaluation: Evaluation) -> Scores:
    protocol, measures = evaluation.protocols[0], evaluation.primary_scores
    plain = protocol.summarize_scores(RankingConfig(evaluation.model_config.metric))
    return Scores(
        evaluation.encoder_name,
        *evaluation.default_ranking_config,
        protocol.name,
        len(protocol.query_indices),
        {depth: measures[f"p@{depth}"] for depth in PRECISION_CUTOFFS},
        {depth: plain[f"p@{depth}"] for depth in PRECISION_CUTOFFS},
        measures["map"],
        measures["apr"],
        evaluation.classifier_scores.accuracy if evaluation.classifier_scores else None,
        evaluation.confidence_scores,
    )
