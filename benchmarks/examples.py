"""The gain from one round of relevance feedback (`like` and `unlike`) on the first 16 results.

The labels decide which results are relevant. Precision before and after the feedback is computed
on the images that got none. SCRATCH is the same cache as for benchmarks.accuracy.
"""

import numpy as np

import serupa
from benchmarks.labelled import LabeledDataset, iter_datasets
from benchmarks.measuring import print_result, run_benchmark

IMAGE_QUERY_COUNT = 200
FEEDBACK_COUNT = 16


def score_feedback_round(collection: serupa.Collection, label, class_size: int, query: dict):
    """Return the precision of the next results for `query`, before and after the feedback."""
    hits = collection.search(**query, k=2 * FEEDBACK_COUNT)
    positive_ids = [hit.id for hit in hits[:FEEDBACK_COUNT] if hit.label == label]
    negative_ids = [hit.id for hit in hits[:FEEDBACK_COUNT] if hit.label != label]
    cutoff = min(FEEDBACK_COUNT, class_size - len(positive_ids) - ("like" in query))
    feedback: dict = {"like": [*query.get("like", ()), *positive_ids], "unlike": negative_ids}
    hits_before = hits[FEEDBACK_COUNT:][:cutoff]
    hits_after = collection.search(**query | feedback, k=cutoff)
    return [np.mean([hit.label == label for hit in page]) for page in (hits_before, hits_after)]


def benchmark_dataset(dataset: LabeledDataset):
    with dataset.open_collection() as collection:
        class_sizes, records = collection.status().labels, list(collection.images())
        indices = np.random.default_rng(0).choice(len(records), IMAGE_QUERY_COUNT, replace=False)
        queries_by_type: dict[str, list] = {
            "image": [(records[index].label, {"like": [records[index].id]}) for index in indices]
        }
        if dataset.name != "motifs":
            queries_by_type["text"] = [
                (label, {"text": label.replace("_", " ")}) for label in class_sizes
            ]
        for query_type, queries in queries_by_type.items():
            precisions = np.array(
                [
                    score_feedback_round(collection, label, class_sizes[label], query)
                    for label, query in queries
                ]
            )
            is_odd_class = np.array([[*class_sizes].index(label) % 2 == 1 for label, _ in queries])
            print_result(
                f"{dataset.name}, {query_type} queries: {precisions.mean(0).round(3)}; "
                f"even classes {precisions[~is_odd_class].mean(0).round(3)}, "
                f"odd {precisions[is_odd_class].mean(0).round(3)}"
            )


def main(data: str, scratch: str):
    for dataset in iter_datasets(data, scratch, ("motifs", "ucmerced", "caltech101")):
        benchmark_dataset(dataset)


if __name__ == "__main__":
    run_benchmark(main)
