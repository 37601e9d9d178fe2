"""Trains `cnn` without the first quarter of the classes, and scores both of its descriptors."""

import tempfile
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from benchmarks.measuring import print_result, run_benchmark
from serupa.indexer.evaluation.dataset import read_dataset
from serupa.indexer.evaluation.retrieval import RankingConfig, score_queries
from serupa.indexer.evaluation.train import train_encoder
from serupa.models.encoders.encoder import compute_decode_min_edge, create_encoder
from serupa.models.encoders.model import truncate_digest
from serupa.models.imaging import Decoder
from serupa.models.training.options import TrainingConfig
from serupa.progress import ignore_progress


def main(directory: Path):
    dataset = read_dataset(directory, None, Decoder(), ignore_progress)
    examples = dataset.examples
    class_names, labels = np.unique(
        [str(example.label) for example in examples], return_inverse=True
    )
    is_unseen_class = labels < len(class_names) // 4
    training_dataset = replace(dataset, examples=list(compress(examples, ~is_unseen_class)))
    with tempfile.TemporaryDirectory() as work_directory:
        model_path = Path(work_directory, "cnn.onnx")
        model, _ = train_encoder(training_dataset, TrainingConfig("cnn"), model_path)
    assert model.config.training, "the model has no training metadata"
    digests = [truncate_digest(example.digest) for example in examples]
    is_training_image = np.isin(digests, model.config.training.image_digests)
    query_masks = {
        "trained classes, held out": ~is_unseen_class & ~is_training_image,
        "unseen classes": is_unseen_class,
    }

    encoder, min_edge = create_encoder(model), compute_decode_min_edge(model.config.input_size)
    outputs = list(
        dataset.map_images(examples, min_edge, lambda image: encoder.infer(image.pixels))
    )
    vectors_by_descriptor = {
        "default": np.array([output.vector for output in outputs]),
        "softmax": np.array([output.scores for output in outputs]),
    }
    ranking_config = RankingConfig("braycurtis")
    for descriptor, vectors in vectors_by_descriptor.items():
        for query_type, is_query in query_masks.items():
            scores = score_queries(vectors, labels, np.flatnonzero(is_query), ranking_config, (1,))
            apr = scores.recall_including_query.mean()
            print_result(f"{descriptor:8} {query_type:26} APR {apr:.4f}")


if __name__ == "__main__":
    run_benchmark(main)
