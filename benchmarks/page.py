"""The latency of the page in Chromium, on a million images with 5,252 labels.

The vectors are synthesized as in benchmarks.million. SCRATCH is the same cache as there, and also
holds this collection.
"""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from playwright.sync_api import Page

import serupa
from benchmarks.labelled import iter_datasets
from benchmarks.measuring import print_result, run_benchmark, wait_for_startup_tasks
from benchmarks.million import BATCH_SIZE, VectorSynthesizer, build_index, insert_vectors
from harness.browser import launch_chromium
from harness.programs import start_server

LABELS_PER_CLASS = 52
ROUND_COUNT = 5


def create_collection(collection_directory: Path, data_directory, cache_directory: Path, size: int):
    [dataset] = iter_datasets(data_directory, cache_directory, ["caltech101"])
    class_names = [file.parent.name for file in dataset.list_indexed_files()]
    synthesizer = VectorSynthesizer(dataset.compute_embeddings("semantic")[0])
    with serupa.Collection(collection_directory) as collection:
        collection.create()
        for first_index in range(0, size, BATCH_SIZE):
            vectors, source_indices = synthesizer.generate_batch(seed=first_index)
            labels = [
                f"{class_names[source_index]}/{index % LABELS_PER_CLASS}"
                for index, source_index in enumerate(source_indices)
            ]
            insert_vectors(collection, vectors, labels, first_index)
    build_index(cache_directory, collection=collection_directory)


def run_steps(page: Page, url: str, round_index: int) -> Iterator[str]:
    """Perform each user action, and yield its name once its result is rendered."""

    def wait_for_element(selector):
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector)

    page.goto(url)
    wait_for_element("body:has(.card):has(#facets li input)")
    yield "open, with the label counts"
    card_count = page.locator(".card").count()
    page.get_by_role("button", name="Show more").click()
    wait_for_element(f".card:nth-child({card_count + 1})")
    yield "show more"
    name_input = page.get_by_label("Key or file name")
    name_input.fill(f"/{4321 + round_index}.jpg")
    name_input.press("Enter")
    wait_for_element(".card:only-child")
    yield "look up a name"
    page.locator(".open").click()
    page.get_by_role("button", name="Find similar").click()
    wait_for_element(".card .distance")
    yield "open it, and find similar"
    page.locator("#facets").get_by_role("checkbox").nth(round_index).check()
    wait_for_element("#grid[aria-busy=false] .card")
    yield "filter by a label"


def main(data: str, scratch: Path, size: int = 10**6):
    collection_directory = scratch / f"{size} for the page"
    if not collection_directory.exists():
        create_collection(collection_directory, data, scratch, size)
    durations_by_step = defaultdict(list)
    with (
        start_server(collection_directory) as client,
        launch_chromium(shutil.which("chromium")) as browser,
    ):
        wait_for_startup_tasks(client.process)
        for round_index in range(ROUND_COUNT):
            with browser.new_page() as page:
                start_time = time.perf_counter()
                for step in run_steps(page, client.url, round_index):
                    durations_by_step[step].append(1000 * (time.perf_counter() - start_time))
                    start_time = time.perf_counter()
    for step, durations_ms in durations_by_step.items():
        print_result(f"{step}: {median(durations_ms):.0f} ms (the first {durations_ms[0]:.0f} ms)")


if __name__ == "__main__":
    run_benchmark(main)
