"""Generates the fixture of a released collection format, through the public interfaces alone.

Run `python -m tests.support.format_fixture DIRECTORY` with the release installed. The catalog
stores DIRECTORY's absolute path, so choose a neutral one.
"""

import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx

import serupa
from harness.images import encode_image, make_collage, make_png, write_files

CATALOG_PATHS = [
    f"{directory}/{number}.jpg"
    for directory in ("kawung", "parang", "parang/rusak")
    for number in range(1, 5)
]
METADATA_CSV = """Photo,Motif,SKU,price,made,Sizes,dc:colour
kawung,kawung,,,,,indigo
kawung/1.jpg,,K-001,"11,90",25/03/2024,S; M,
kawung/2.jpg; kawung/3.jpg,,K-002,"1.250,00",03/04/2024,M; L,red
kawung/4.jpg,,K-004,on request,1950-03,,
parang,parang,,,,,soga
parang/1.jpg,,P-001,20,2023-12-31,L,
parang/2.jpg,,P-002,"7,5",,S,كحلي
parang/3.jpg,,P-003,45,,,
parang/rusak,parang rusak,,,,,
parang/rusak/1.jpg,,R-001,"19,99",01/02/2024,XL,
parang/rusak/5.jpg,,R-005,5,,S; XL,
"""
FILTERS = [
    {"label": "kawung"},
    {"label": ["parang rusak", "tumpal"]},
    {"folder": "parang"},
    {"folder": "parang/rusak"},
    {"where": {"SKU": "K-002"}},
    {"where": "dc:colour:كحلي"},
    {"where": "dc:colour!=soga"},
    {"where": "sizes:M"},
    {"where": "price=11.9"},
    {"where": ["price>=10", "price<25"]},
    {"where": "made<2024-03-31"},
    {"label": "parang", "where": "price>10"},
]
SEARCH_OPTIONS = [
    {},
    {"encoder": "colours"},
    {"encoder": "colours", "ranking": "plain", "box": (10, 10, 60, 50)},
    {"group_by": "label"},
    {"where": "price<25", "offset": 1},
]
_COLOUR_NETWORK = """<ir_version: 8, opset_import: ["": 13]>
colours (float[1,3,16,16] pixels) => (float[1,?] vector) {
    pooled = AveragePool<kernel_shape=[4, 4], strides=[4, 4]>(pixels)
    vector = Flatten(pooled)
}"""


def make_jpeg(seed):
    return encode_image(make_collage(seed, (96, 80)), "JPEG")


def generate_fixture(directory):
    files = {f"catalogue/{path}": make_jpeg(seed) for seed, path in enumerate(CATALOG_PATHS)}
    files |= {f"loans/{number}.png": make_png(number) for number in range(1, 4)}
    files |= {"catalogue/broken.png": make_png(9)[:999], "metadata.csv": METADATA_CSV.encode()}
    files |= {f"queries/{seed}.jpg": make_jpeg(seed) for seed in (0, 5, 50)}
    write_files(directory, files)

    onnx.save(onnx.parser.parse_model(_COLOUR_NETWORK), network := directory / "network.onnx")
    scaling = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
    model = serupa.make_model(network, out=directory / "colours.onnx", resize=20, **scaling)
    network.unlink()

    with serupa.Collection(directory / "collection") as collection:
        collection.index(
            directory / "catalogue",
            encoder="lbp",
            metadata=directory / "metadata.csv",
            path_column="Photo",
            label_column="Motif",
            key_column="SKU",
            list_columns=["Sizes"],
        )
        collection.index(directory / "loans", name="loans")
        collection.add_encoder(model, regions=True, ranking="context")
        _apply_changes(collection, directory)
        expected = observe_collection(collection, directory / "queries")
    (directory / "expected.json").write_text(json.dumps(expected, ensure_ascii=False), "utf-8")


def _apply_changes(collection, directory):
    """Add uploads and edits, and leave a deleted, a missing and a deleted uploaded image."""
    collection.set_notation(date_order="day-first")
    metadata = {"price": 12.5, "Sizes": ["S", "M"]}
    collection.add(make_jpeg(20), key="U/1", name="upload.jpg", label="tumpal", metadata=metadata)
    collection.remove(collection.add(make_jpeg(21)).id)
    collection.edit(key="K-001", label="ceplok", metadata={"price": "13,00", "made": None})
    collection.edit(key="P-001", metadata={"note": "=restored"})
    collection.edit(key="P-002", label="")
    collection.edit(key="P-003", metadata={"note": "deleted"})
    collection.remove(key="P-003")
    collection.edit(key="K-004", metadata={"note": "missing"})
    (directory / "missing").mkdir()
    shutil.move(directory / "catalogue/kawung/4.jpg", directory / "missing")
    collection.index()


def observe_collection(collection, query_directory):
    """Return what the Python API reports about `collection`, as JSON values."""
    status = asdict(collection.status())
    del status["revision"]
    observations = {
        "status": status,
        "records": [asdict(record) for record in collection.images()],
        "values": {field.name: collection.values(field.name) for field in collection.fields()},
        "filters": [[record.id for record in collection.images(**args)] for args in FILTERS],
        "vector_sums": {
            encoder.name: np.abs(collection.vectors(encoder=encoder.name)[1]).sum(1).tolist()
            for encoder in collection.encoders()
        },
        "searches": [
            [
                {"id": hit.id, "distances": [hit.distance, hit.plain_distance], "box": hit.region}
                for hit in collection.search(query, k=5, **options)
            ]
            for query in sorted(query_directory.iterdir())
            for options in SEARCH_OPTIONS
        ],
    }
    return json.loads(json.dumps(observations))


if __name__ == "__main__":
    generate_fixture(Path(sys.argv[1]))
