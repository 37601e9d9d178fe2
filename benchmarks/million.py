"""Search and the service at 10,000, 100,000 and 1,000,000 images.

The stored vectors are synthesized from real `semantic` embeddings. The queries are other real
images, and class names. SCRATCH is the same cache as for benchmarks.accuracy, and also holds these
collections.
"""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import faiss
import numpy as np
import typer

import serupa
from benchmarks.labelled import iter_datasets
from benchmarks.measuring import (
    get_directory_size_mb,
    measure_median_ms,
    measure_serupa,
    print_result,
    read_memory_mb,
    run_benchmark,
    wait_for_startup_tasks,
)
from harness.images import encode_image, make_noise_image
from harness.programs import ServerClient, start_server
from serupa.indexer.catalog.records import ImageContent, RegionEmbeddings
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.models.encoders.registry import load_model
from serupa.models.encoders.text_encoder import TextEncoder

BATCH_SIZE = 10_000
K = 16
NEIGHBOR_COUNT = 20
IMAGE_EDGE = 32
THUMBNAIL = encode_image(make_noise_image(0, (IMAGE_EDGE, IMAGE_EDGE)), "JPEG")
LOCAL_DESCRIPTORS = np.random.default_rng(0).bytes(5632)
"""A stand-in of the real size."""


class VectorSynthesizer:
    """Generates any number of unit vectors that cluster like `real_vectors`."""

    def __init__(self, real_vectors: np.ndarray):
        self._real_vectors = real_vectors
        self._neighbor_indices = faiss.knn(real_vectors, real_vectors, NEIGHBOR_COUNT)[1]

    def generate_batch(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return BATCH_SIZE vectors, and for each the index of the real vector it derives from.

        Each real vector is interpolated toward a few of its neighbors. The differences between
        random pairs of real vectors are added as noise.
        """
        rng, real = np.random.default_rng(seed), self._real_vectors
        source_indices = rng.integers(len(real), size=BATCH_SIZE)
        vectors = real[source_indices].copy()
        for _ in range(4):
            neighbor_ranks = rng.integers(1, NEIGHBOR_COUNT, BATCH_SIZE)
            neighbors = real[self._neighbor_indices[source_indices, neighbor_ranks]]
            weights = rng.normal(0.12, 0.2, (BATCH_SIZE, 1)).astype(np.float32)
            vectors += weights * (neighbors - real[source_indices])
            vectors += 0.1 * np.subtract(*real[rng.integers(len(real), size=(2, BATCH_SIZE))])
        faiss.normalize_L2(vectors)
        return vectors, source_indices


def compute_price(image_index):
    """Map a million indices to a pseudorandom permutation of the prices from 0.00 to 9999.99."""
    return image_index * 618_033 % 1_000_000 / 100


def insert_vectors(collection: serupa.Collection, vectors, labels, first_index: int):
    """Write a record for each vector directly to the catalog. The public API only takes images."""
    indices = range(first_index, first_index + len(vectors))
    digests = [hashlib.sha256(b"%d" % index).digest() for index in indices]
    attributes = [
        ImageAttributes(
            f"{label}/{index}.jpg",
            label,
            {"sku": f"{index // 4}", "price": f"{compute_price(index):.2f}"},
        )
        for index, label in zip(indices, labels, strict=True)
    ]
    boxes = [serupa.Box(0, 0, IMAGE_EDGE, IMAGE_EDGE)]
    with collection.catalog.write_transaction() as writer:
        space_id = writer.state.default_space_id
        assert space_id is not None, "the collection has not been created"
        writer.add_contents(
            ImageContent(
                digest,
                IMAGE_EDGE,
                IMAGE_EDGE,
                THUMBNAIL,
                {space_id: RegionEmbeddings(boxes, vector[None], LOCAL_DESCRIPTORS)},
            )
            for digest, vector in zip(digests, vectors, strict=True)
        )
        ids_by_digest = writer.get_content_ids_by_digest(digests)
        content_ids = [ids_by_digest[digest] for digest in digests]
        writer.add_images(list(zip(content_ids, attributes, strict=True)))


def build_index(cache_directory: Path, **settings):
    """Build the vector index by indexing an empty directory, and return the measurement."""
    (cache_directory / "empty").mkdir(exist_ok=True)
    return measure_serupa("index", cache_directory / "empty", **settings)


def compute_recall(exact_index, query_vectors, results, allowed_indices=None) -> float:
    """Return the mean recall@K of `results`, against a search of `exact_index`."""
    selector = None if allowed_indices is None else faiss.IDSelectorBatch(allowed_indices)
    params = faiss.SearchParameters(sel=selector)  # type: ignore[call-arg]
    _, expected = exact_index.search(query_vectors, K, params=params)
    recalls = [
        len({int(Path(hit.path).stem) for hit in hits} & set(expected_indices.tolist())) / K
        for hits, expected_indices in zip(results, expected, strict=True)
    ]
    return float(np.mean(recalls))


def benchmark_search(collection: serupa.Collection, exact_index, query_vectors, vectors_by_text):
    """Print the latency and the recall of searches, without the time to embed the query."""

    def search_plain(vector):
        return collection.search(vector=vector, k=K, ranking="plain")

    def search_reranked(vector):
        return collection.search(vector=vector, k=K, ranking="context")

    for _ in range(2):  # The first pass warms the page cache.
        text_results = [collection.search(text=text, k=K) for text in vectors_by_text]
    for vector in query_vectors:
        search_reranked(vector)
    image_recall = compute_recall(exact_index, query_vectors, map(search_plain, query_vectors))
    text_recall = compute_recall(exact_index, np.array([*vectors_by_text.values()]), text_results)
    faiss.omp_set_num_threads(2)
    scan_ms = measure_median_ms(
        lambda query: exact_index.search(query[None], K), query_vectors[:30]
    )
    plain_ms = measure_median_ms(search_plain, query_vectors)
    reranked_ms = measure_median_ms(search_reranked, query_vectors)
    text_ms = 1000 * np.median([results.stage_seconds["search"] for results in text_results])
    print_result(
        f"  search step {plain_ms:.2f} ms, with context ranking {reranked_ms:.2f}, "
        f"for text {text_ms:.2f}; exact scan {scan_ms:.1f} ms; "
        f"recall@{K} {image_recall:.3f}, for text {text_recall:.3f}"
    )


def benchmark_filtered_recall(collection: serupa.Collection, exact_index, query_vectors, labels):
    prices, recalls = compute_price(np.arange(exact_index.ntotal)), {}
    for name, expression, is_match in (
        ("1%", "price<100", prices < 100),
        ("10%", "price<1000", prices < 1000),
        ("one label", "label:beach", labels == "beach"),
    ):
        results = [
            collection.search(vector=vector, k=K, where=expression, ranking="plain")
            for vector in query_vectors
        ]
        recalls[name] = compute_recall(
            exact_index, query_vectors, results, np.flatnonzero(is_match)
        )
    summary = ", ".join(f"{name} {recall:.3f}" for name, recall in recalls.items())
    print_result(f"  recall@{K} within {summary}")


def build_route_actions(client: ServerClient, query_images: list[bytes], size: int):
    """Return the requests to time, by name. Each takes a query image, which most of them ignore."""
    random_ids = iter(np.random.default_rng().integers(2, size, 1000).tolist())
    range_fractions = {"10 images": 10 / size, "0.1%": 0.001, "1%": 0.01, "10%": 0.1, "half": 0.5}
    neighbors = client.get("/images/1/similar?k=1000").json()["results"]
    distant_filters = ["price<5000", *{f"label!={hit['label']}" for hit in neighbors}]
    uploaded_ids = []

    def send_get(url, _):
        client.get(url).raise_for_status()

    def find_similar(image_id, where):
        client.get(f"/images/{image_id}/similar", params={"where": where}).raise_for_status()

    def search_in_range(fraction, _):
        """Query by a stored image, which needs no embedding, in a random range of prices."""
        min_price = next(random_ids) % 4999
        max_price = min_price + fraction * 10_000
        find_similar(next(random_ids), [f"price>={min_price}", f"price<{max_price:.2f}"])

    def search_in_distant_range(_):
        find_similar(1, [f"price>{next(random_ids) % 50}", *distant_filters])

    def search_batch(_):
        files = [("file", image) for image in query_images[:16]]
        client.post("/search/batch", files=files).raise_for_status()

    def edit_image(_):
        patch = {"metadata": {"note": "checked"}}
        client.patch(f"/images/{next(random_ids)}", json=patch).raise_for_status()

    def edit_and_search_in_range(image):
        edit_image(image)
        search_in_range(0.01, image)

    def upload_image(image):
        uploaded_ids.append(client.post("/images", content=image).json()["id"])

    def delete_upload(_):
        client.delete(f"/images/{uploaded_ids.pop()}").raise_for_status()

    return {
        "search": client.search,
        "batch of 16": search_batch,
        "similar": partial(send_get, f"/images/{size // 2}/similar"),
        "text": partial(send_get, "/search?text=a+sandy+beach"),
        "label filter": partial(client.search, label="beach"),
        "rare filter": partial(client.search, where="sku:7"),
        **{
            f"range of {name}": partial(search_in_range, fraction)
            for name, fraction in range_fractions.items()
        },
        "range of half, none of them near": search_in_distant_range,
        "edit": edit_image,
        "an edit, and a range of 1%": edit_and_search_in_range,
        "values of label": partial(send_get, "/fields/label"),
        "values of a field": partial(send_get, "/fields/sku"),
        "values of label in a range": partial(send_get, "/fields/label?where=price<1000"),
        "group by label": partial(client.search, group_by="label"),
        "group by field": partial(client.search, group_by="sku"),
        "late page": partial(send_get, f"/images?after={size - 100}"),
        "late page of a label": partial(send_get, f"/images?label=beach&after={size * 9 // 10}"),
        "collection": partial(send_get, "/collection"),
        "thumbnail": partial(send_get, f"/images/{size // 2}/thumbnail"),
        "upload": upload_image,
        "delete": delete_upload,
    }


def benchmark_routes(
    collection_directory: Path, query_images: list[bytes], size: int, database_url
):
    start_time = time.perf_counter()
    with start_server(collection_directory, api_key="k", database_url=database_url) as client:
        client.search(query_images[0])
        print_result(f"  to the first response {time.perf_counter() - start_time:.2f} s")
        actions = build_route_actions(client, query_images, size)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(client.search, query_images))
        print_result(
            f"  memory after {len(query_images)} searches from 8 clients "
            f"{read_memory_mb(client.process):.0f} MB"
        )
        wait_for_startup_tasks(client.process)
        for name, action in actions.items():
            first_ms = measure_median_ms(action, query_images[:1])
            median_ms = measure_median_ms(action, query_images[1:12])
            print_result(f"  {name}: {median_ms:.1f} ms (the first {first_ms:.0f} ms)")
        print_result(f"  memory after these {read_memory_mb(client.process):.0f} MB")


def main(
    data: str,
    scratch: Path,
    sizes: Annotated[list[int] | None, typer.Option("--size")] = None,
    database_url: Annotated[
        str | None, typer.Option(help="An empty PostgreSQL database, for a single --size.")
    ] = None,
):
    datasets = list(iter_datasets(data, scratch, ("wang", "ucmerced", "caltech101")))
    files = [file for dataset in datasets for file in dataset.list_indexed_files()]
    embeddings = np.vstack([dataset.compute_embeddings("semantic")[0] for dataset in datasets])
    text_encoder = TextEncoder.from_model(load_model("semantic"))
    class_names = sorted({file.parent.name.replace("_", " ") for file in files})
    vectors_by_text = {name: text_encoder.infer(name) for name in class_names}
    is_query = np.arange(len(files)) % 16 == 0
    query_vectors, query_images = embeddings[is_query], [file.read_bytes() for file in files[::16]]
    source_labels = np.array([file.parent.name for file in files])[~is_query]
    synthesizer = VectorSynthesizer(embeddings[~is_query])
    for size in sizes or (10_000, 100_000, 1_000_000):
        directory = scratch / (f"{size} on PostgreSQL" if database_url else f"{size}")
        settings = {"collection": directory, "database_url": database_url}
        exact_index, label_batches = faiss.IndexFlatL2(embeddings.shape[1]), []
        with serupa.Collection(directory, database_url=database_url) as collection:
            if is_new := not collection.catalog.open():
                collection.create()
            for first_index in range(0, size, BATCH_SIZE):
                vectors, source_indices = synthesizer.generate_batch(seed=first_index)
                label_batches.append(source_labels[source_indices])
                if is_new:
                    insert_vectors(collection, vectors, label_batches[-1].tolist(), first_index)
                exact_index.add(vectors)
            print_result(f"{size:,} images, {get_directory_size_mb(directory):.0f} MB")
            if is_new:
                build_seconds, build_peak_mb = build_index(scratch, **settings)
                status_seconds, _ = measure_serupa("status", **settings)
                print_result(
                    f"  index built in {build_seconds:.1f} s and {build_peak_mb:.0f} MB; "
                    f"status {status_seconds:.2f} s"
                )
            # Like a service, preload the index and the filter caches.
            for task in collection.maintenance.prepare_service():
                task()
            benchmark_search(collection, exact_index, query_vectors, vectors_by_text)
            labels = np.concatenate(label_batches)
            benchmark_filtered_recall(collection, exact_index, query_vectors[::4], labels)
        del exact_index  # Frees its memory before the service starts.
        benchmark_routes(directory, query_images, size, database_url)


if __name__ == "__main__":
    run_benchmark(main)
