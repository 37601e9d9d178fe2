"""Precision of the built-in encoders and the peers on the labeled datasets.

The scores are those of `serupa evaluate`. SCRATCH caches the collections and the peers' vectors.
"""

from typing import Annotated

import numpy as np
import typer

from benchmarks import peers
from benchmarks.labelled import iter_datasets
from benchmarks.measuring import print_result, run_benchmark
from serupa.indexer.evaluation.retrieval import RankingConfig, score_queries

NamesOption = Annotated[list[str] | None, typer.Option()]


def main(data: str, scratch: str, only: NamesOption = None, encoder: NamesOption = None):
    for dataset in iter_datasets(data, scratch, only):
        labels, indexed_count = dataset.compute_class_indices(), len(dataset.list_indexed_files())
        query_indices = np.arange(indexed_count if dataset.query_directory else 0, len(labels))
        is_odd_class = labels[query_indices] % 2 == 1
        for encoder_name in encoder or ("semantic", "general", "texture", *peers.NAMES):
            vectors, descriptors = dataset.compute_embeddings(encoder_name)
            configs = [RankingConfig("cosine", "plain")]
            if encoder_name not in peers.NAMES:
                configs.append(RankingConfig("cosine", "context"))
            for config in configs:
                scores = score_queries(
                    vectors, labels, query_indices, config, (1, 16), indexed_count, descriptors
                )
                precision_at_1, precision_at_16 = scores.precision.values()
                print_result(
                    f"{dataset.name:11}{encoder_name:9}{config.ranking:8}"
                    f"P@1 {precision_at_1.mean():.4f}  P@16 {precision_at_16.mean():.4f}  "
                    f"(even classes {precision_at_16[~is_odd_class].mean():.4f}, "
                    f"odd {precision_at_16[is_odd_class].mean():.4f})"
                )


if __name__ == "__main__":
    run_benchmark(main)
