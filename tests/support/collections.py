"""Helpers for filling and reading a `serupa.Collection`."""

import hashlib
import shutil

import numpy as np

from serupa.indexer.catalog.records import ImageContent, RegionEmbeddings
from serupa.indexer.embedding_spaces import SpaceConfig, activate_space, prepare_space
from serupa.indexer.metadata.fields import ImageAttributes
from serupa.models.encoders.model import Model, ModelConfig
from serupa.models.imaging import Box

FILES = {
    f"{directory}/{index}.png": 10 * directory_index + index
    for directory_index, directory in enumerate("abc")
    for index in range(3)
}


def clear_directory(directory):
    shutil.rmtree(directory)
    directory.mkdir()


def index_images(collection, images, encoder="lbp", **options):
    """Index with a descriptor that needs no download, and return the `IndexReport`."""
    return collection.index(images, encoder=encoder, **options)


def get_counts(report):
    """Return the counts of an `IndexReport` that aren't zero, and its `withheld` if it has one."""
    names = ("added", "changed", "moved", "removed", "described", "withheld")
    return {name: getattr(report, name) for name in names if getattr(report, name)}


def get_images_by_path(collection):
    return {record.path: record for record in collection.images()}


def upload_image(collection, image, name="upload.png", label=None, **metadata):
    return collection.add(image, name=name, label=label, metadata=metadata)


def store_vectors(
    collection, vectors, metric, describe=lambda row: ImageAttributes(f"{row}", None, {})
):
    """Add an image for each row of `vectors`; or, with three axes, for each set of regions."""
    catalog, regions = collection.catalog, vectors.ndim == 3
    if not catalog.open():
        collection.directory.mkdir(exist_ok=True)
        catalog.create()
        model_config = ModelConfig(
            architecture="lbp", input_size=32, dimension=vectors.shape[-1], metric=metric
        )
        space_config = SpaceConfig(
            Model(model_config), regions, metric, "plain", "lbp", is_default=True
        )
        activate_space(
            catalog, prepare_space(catalog, space_config), space_config, collection.directory
        )
    with catalog.write_transaction() as writer:
        rows = range(writer.state.last_image_id, writer.state.last_image_id + len(vectors))
        digests = [hashlib.sha256(b"%d" % row).digest() for row in rows]
        contents = [
            ImageContent(
                digest,
                1,
                1,
                b"",
                {
                    writer.state.default_space_id: RegionEmbeddings(
                        [Box(index, 0, 1, 1) for index in range(len(region_vectors))],
                        region_vectors,
                    )
                },
            )
            for digest, region_vectors in zip(digests, map(np.atleast_2d, vectors), strict=True)
        ]
        writer.add_contents(contents)
        ids = writer.get_content_ids_by_digest(digests)
        writer.add_images(
            [(ids[digest], describe(row)) for digest, row in zip(digests, rows, strict=True)]
        )
