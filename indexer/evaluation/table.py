"""The table of evaluation scores and its footnotes, for both the terminal and the HTML report."""

from collections.abc import Iterator, Sequence

from serupa.indexer.evaluation.confidence import HIGH_CONFIDENCE, MIN_QUERY_COUNT, ConfidenceScores
from serupa.indexer.evaluation.evaluate import PRECISION_CUTOFFS, Evaluation, rank_evaluations

_SCORE_COLUMNS = (*(f"P@{cutoff}" for cutoff in PRECISION_CUTOFFS), "mAP", "APR")
"""In the order of `ProtocolResult.summarize_scores`."""
_HEADER = ("encoder", "queries", "metric", "ranking", *_SCORE_COLUMNS, "dim", "images/s")


def build_score_table(evaluations: Sequence[Evaluation]) -> Sequence[Sequence[str]]:
    """Return the header, and one row for each encoder, protocol and ranking configuration."""
    return [_HEADER] + [
        (
            evaluation.encoder_name,
            f"{protocol.name} ({len(protocol.query_indices)})",
            config.metric + ("*" if config == evaluation.default_ranking_config else ""),
            config.ranking,
            *(f"{score:.4f}" for score in protocol.summarize_scores(config).values()),
            str(evaluation.model_config.dimension),
            f"{evaluation.images_per_second:.0f}",
        )
        for evaluation in evaluations
        for protocol in evaluation.protocols
        for config in protocol.scores
    ]


def iter_score_notes(evaluations: Sequence[Evaluation]) -> Iterator[str]:
    """Yield the footnotes of the table."""
    yield "* The default for a search. In P@n, n is capped at the number of relevant images."
    protocols = [protocol for evaluation in evaluations for protocol in evaluation.protocols]
    if any(protocol.name == "paper" for protocol in protocols):
        yield (
            "paper: the queries include training images, and each matches itself, which inflates "
            "the scores."
        )
    sample_sizes = {
        (len(protocol.query_indices), protocol.eligible_query_count) for protocol in protocols
    }
    for query_count, eligible_count in sorted(sample_sizes):
        if query_count < eligible_count:
            yield f"The {query_count} queries are a random sample of {eligible_count}."
    for evaluation in evaluations:
        if scores := evaluation.classifier_scores:
            yield (
                f"{evaluation.encoder_name} on unseen images: accuracy {scores.accuracy:.4f}, "
                f"kappa {scores.kappa:.4f}, precision {scores.precision:.4f}, F1 {scores.f1:.4f}"
            )
        if confidence := evaluation.confidence_scores:
            yield _format_confidence_scores(evaluation.encoder_name, confidence)
    if any(
        item.protocols[0].name == "apart" and not item.confidence_scores for item in evaluations
    ):
        yield f"Scoring the confidence takes at least {MIN_QUERY_COUNT} queries, of three labels."
    if len(evaluations) > 1:
        best = rank_evaluations(evaluations)[0]
        yield f"Best: {best.encoder_name}, with mAP {best.primary_scores['map']:.4f}."


def _format_confidence_scores(encoder_name: str, scores: ConfidenceScores) -> str:
    text = (
        f"{encoder_name}, tuned on two thirds of the queries at a time: P@1 {scores.accuracy:.4f}, "
        f"calibration error {scores.calibration_error:.4f}; {scores.confident_fraction:.0%} of the "
        f"queries have a confidence of at least {HIGH_CONFIDENCE}"
    )
    if scores.confident_accuracy is None:
        return f"{text}."
    return f"{text}, and {scores.confident_accuracy:.0%} of those are right."
