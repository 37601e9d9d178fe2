"""Detection of injected label noise; then the commands on a collection with a large workbook.

SCRATCH is the same cache as for benchmarks.accuracy.
"""

import tempfile
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import openpyxl
from openpyxl.cell import WriteOnlyCell

import serupa
from benchmarks.labelled import LabeledDataset, iter_datasets
from benchmarks.measuring import measure_serupa, print_result, run_benchmark
from harness.images import make_png

MISLABELED_FRACTION = 0.03
REVIEWED_FRACTION = 0.05
DISTINCT_IMAGE_COUNT = 2000
"""The other files are copies, which share their vectors."""


def benchmark_label_issues(dataset: LabeledDataset, work_directory: Path):
    """Assign random wrong labels, and count those among the top results of `doubts`."""
    with (
        dataset.open_collection() as original,
        serupa.Collection(work_directory / "mislabeled") as collection,
    ):
        original.copy_to(collection)
        records, labels = list(collection.images()), list(collection.status().labels)
        for seed in range(3):
            rng = np.random.default_rng(seed)
            indices = rng.choice(
                len(records), round(MISLABELED_FRACTION * len(records)), replace=False
            )
            true_labels = {records[index].id: records[index].label for index in indices}
            for image_id, true_label in true_labels.items():
                wrong_labels = [label for label in labels if label != true_label]
                collection.edit(image_id, label=str(rng.choice(wrong_labels)))
            issues = collection.doubts(limit=round(REVIEWED_FRACTION * len(records)))
            detected = [issue for issue in issues if issue.id in true_labels]
            corrected_count = sum(issue.likelier == true_labels[issue.id] for issue in detected)
            print_result(
                f"{len(detected)} of {len(true_labels)} in the top {REVIEWED_FRACTION:.0%}, "
                f"{corrected_count} with the correct suggested label"
            )
            for image_id in true_labels:
                collection.revert(image_id)


def write_workbook(path: Path, row_count: int):
    workbook = openpyxl.Workbook(write_only=True)
    worksheet = workbook.create_sheet()
    worksheet.append(["path", "label", "inventory", "title", "price", "acquired", "sizes"])
    for index in range(row_count):
        inventory_cell = WriteOnlyCell(worksheet, index)
        inventory_cell.number_format = "0000000"
        label, title = f"kind {index % 90}", f"Cloth no. {index}"
        price, acquired = index % 9973 / 10, date(1950, 1, 1) + timedelta(index % 20_000)
        worksheet.append([f"{index}.png", label, inventory_cell, title, price, acquired, "S; M"])
    workbook.save(path)


def benchmark_workbook_commands(work_directory: Path, row_count: int):
    image_directory, workbook_path = work_directory / "images", work_directory / "metadata.xlsx"
    collection_directory = work_directory / "collection"
    images = [make_png(seed, (16, 16)) for seed in range(DISTINCT_IMAGE_COUNT)]
    for index in range(row_count):
        file = image_directory / f"{index // 1000}" / f"{index}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(images[index % len(images)])
    write_workbook(workbook_path, row_count)
    index_command = "index", image_directory, "--encoder", "lbp"
    column_options = "--key-column", "inventory", "--list-column", "sizes"
    import_command = *index_command, "--metadata", workbook_path, *column_options
    half_count = row_count // 2
    commands = {
        "import the workbook": import_command,
        "import it again, unchanged": import_command,
        "export records": ("export", work_directory / "out.csv"),
        "export with vectors": ("export", work_directory / "out.parquet", "--vectors"),
        "doubts": ("doubts",),
        "delete half": ("delete", "--where", f"inventory<{half_count}", "--confirm", half_count),
    }
    measure_serupa(*index_command, collection=collection_directory)
    for name, command in commands.items():
        seconds, peak_mb = measure_serupa(*command, collection=collection_directory)
        print_result(f"{name}: {seconds:.1f} s, {peak_mb:.0f} MB")


def main(data: str, scratch: str, rows: int = 100_000):
    [dataset] = iter_datasets(data, scratch, ["ucmerced"])
    with tempfile.TemporaryDirectory() as work_directory:
        benchmark_label_issues(dataset, Path(work_directory))
        benchmark_workbook_commands(Path(work_directory), rows)


if __name__ == "__main__":
    run_benchmark(main)
