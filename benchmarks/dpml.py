"""`dpml` on three splits at 80% and at 50%; then each of its parts, with and without.

The backbone is frozen, so all runs share its features, which SCRATCH keeps. The first run is the
whole of `serupa train`; the others score their heads on those features.
"""

import hashlib
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.measuring import as_command, say
from serupa.indexer.evaluation.classification import score_classifier
from serupa.indexer.evaluation.dataset import read_dataset, select_holdout_digests
from serupa.indexer.evaluation.retrieval import RankingConfig, score_queries
from serupa.indexer.evaluation.train import train_encoder
from serupa.models.encoders.encoder import compute_decode_min_edge
from serupa.models.imaging import Decoder
from serupa.models.training import trainer
from serupa.models.training.learners import dpml
from serupa.models.training.options import TrainingConfig
from serupa.progress import ignore_progress

SEEDS = (0, 1, 2)
VARIANTS = {
    "default": {},
    "without pair loss": {"removed_parts": ("pair-loss",)},
    "with prior": {"added_parts": ("prior",)},
    "with LBP + SIFT": {"added_parts": ("lbp-sift",)},
    "the paper's form": {"recipe": "paper"},
}


def remember_features(scratch):
    def remembering(compute):
        def recall(*arguments):
            pixels = np.asarray(next(a for a in arguments if hasattr(a, "tobytes")))
            kept = scratch / f"{compute.__name__} {hashlib.sha256(pixels).hexdigest()}.npy"
            if not kept.exists():
                np.save(kept, compute(*arguments))
            return np.load(kept)

        return recall

    dpml.DpmlLearner._extract_backbone_features = remembering(dpml.DpmlLearner._extract_backbone_features)
    dpml.compute_handcrafted_features = remembering(dpml.compute_handcrafted_features)


def show(name, runs):
    means = "  ".join(f"{key} {np.mean([run[key] for run in runs]):.4f}" for key in runs[0])
    say(f"{name:18} {means}  (accuracies {[round(run['accuracy'], 4) for run in runs]})")


def head_run(dataset, examples, held, options):
    examples = sorted(examples, key=lambda example: example.digest)
    names, labels = np.unique([example.label for example in examples], return_inverse=True)
    asked = np.array([example.digest in held for example in examples])
    learner = trainer.create_learner(len(names), options)
    side = compute_decode_min_edge(learner.input_size)
    views = np.array(
        list(dataset.map_images(examples, side, lambda p: learner.prepare_sample(p.pixels)))
    )
    trainer.train_learner(
        learner, zip(views[~asked], labels[~asked], strict=True), options, lambda *_: None
    )
    with torch.no_grad():
        vectors, scores = (output.numpy() for output in learner(torch.from_numpy(views[:, 0])))
    retrieval = score_queries(vectors, labels, np.flatnonzero(asked), RankingConfig("cosine"), (1,))
    classifier = score_classifier(names[labels[asked]], names[scores.argmax(1)[asked]])
    return asdict(classifier) | {"mAP": retrieval.average_precision.mean()}


def main(folder: str, scratch: Path, whole_run: bool = True):
    scratch.mkdir(exist_ok=True)
    remember_features(scratch)
    dataset = read_dataset(Path(folder), None, Decoder(), ignore_progress)
    if whole_run:
        started, options = time.perf_counter(), TrainingConfig("dpml", holdout=0.2)
        _, evaluation = train_encoder(dataset, options, scratch / "dpml.onnx", lambda *_: None)
        seconds, accuracy = time.perf_counter() - started, evaluation.classifier_scores.accuracy
        say(f"One whole run at 80% took {seconds:.0f} s, and reached {accuracy:.4f}.")

    def runs(examples, share, first_seed=0, **changes):
        return [
            head_run(
                dataset,
                examples,
                select_holdout_digests(examples, share, first_seed + seed),
                TrainingConfig("dpml", seed=seed, **changes),
            )
            for seed in SEEDS
        ]

    for holdout in (0.2, 0.5):
        show(f"trained on {1 - holdout:.0%}", runs(dataset.examples, holdout))
    say("Inside the training half of the first split:")
    held = select_holdout_digests(dataset.examples, 0.5, 0)
    half = [example for example in dataset.examples if example.digest not in held]
    for name, changes in VARIANTS.items():
        show(name, runs(half, 1 / 3, first_seed=1, **changes))


if __name__ == "__main__":
    as_command(main)
