"""The labeled datasets. Their collections and the peers' vectors are cached between runs."""

import hashlib
import os
import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import serupa
from benchmarks import peers
from benchmarks.peers.control import Peer
from serupa.concurrency import map_in_threads
from serupa.indexer.embedding.embedder import Embedder
from serupa.models.encoders.encoder import InferenceResult
from serupa.models.encoders.registry import load_model
from serupa.models.imaging import Decoder

DATASET_NAMES = ("groceries", "motifs", "ucmerced", "caltech101", "wang", "batik97")


class LabeledDataset(NamedTuple):
    """Images in a subdirectory for each class."""

    name: str
    image_directory: Path
    query_directory: Path | None
    """Separate query photographs. Without them, each indexed image is also a query."""
    cache_directory: Path

    def list_indexed_files(self) -> list[Path]:
        return sorted(self.image_directory.glob("*/*"))

    def list_query_files(self) -> list[Path]:
        return sorted(self.query_directory.glob("*/*")) if self.query_directory else []

    def compute_class_indices(self) -> np.ndarray:
        """Return the class index of each indexed file, followed by that of each query file."""
        files = self.list_indexed_files() + self.list_query_files()
        return np.unique([file.parent.name for file in files], return_inverse=True)[1]

    def open_collection(self, *extra_encoders: str) -> serupa.Collection:
        """Return the dataset's collection, after indexing whatever it lacks."""
        collection = serupa.Collection(self.cache_directory / self.name)
        collection.index(self.image_directory)
        for encoder in extra_encoders:
            collection.add_encoder(encoder)
        return collection

    def compute_embeddings(self, encoder: str) -> tuple[np.ndarray, list[bytes]]:
        """Return the vectors and local descriptors of the indexed files, then of any queries."""
        indexed_files, query_files = self.list_indexed_files(), self.list_query_files()
        if encoder in peers.NAMES:
            vectors, descriptors = embed_files(encoder, indexed_files, self.cache_directory)
        else:
            with self.open_collection(encoder) as collection:
                vectors, descriptors = self._read_embeddings(collection, encoder)
        if not query_files:
            return vectors, descriptors
        query_vectors, query_descriptors = embed_files(encoder, query_files, self.cache_directory)
        return np.vstack([vectors, query_vectors]), descriptors + query_descriptors

    def _read_embeddings(self, collection, encoder: str) -> tuple[np.ndarray, list[bytes]]:
        with collection.catalog.read_transaction() as reader:
            images, space = reader.list_images(0, 10**6), reader.get_space(encoder)
            ids_by_path = {self.image_directory / image.path: image.content_id for image in images}
            content_ids = [ids_by_path[file] for file in self.list_indexed_files()]
            vectors = reader.vectors.get_global_vectors(space, content_ids)
            descriptors = reader.vectors.get_local_descriptors(space, content_ids)
        return np.array([vectors[content_id] for content_id in content_ids]), descriptors


def embed_files(encoder: str, files: list[Path], cache_directory: Path):
    """Return the vectors and the local descriptors of `files`. `encoder` may name a peer."""
    model = None if encoder in peers.NAMES else load_model(encoder)
    key = hashlib.sha256(repr((model and model.fingerprint, files)).encode()).hexdigest()[:16]
    cache_path = cache_directory / f"{encoder} {key}.pickle"
    if not cache_path.exists():
        if model is None:
            vectors_by_path = Peer(encoder).compute_vectors(Path(os.path.commonpath(files)))
            results = [InferenceResult(vectors_by_path[str(file)]) for file in files]
        else:
            embed_image = partial(Embedder(model, False, Decoder()).run_inference, box=None)
            results = list(map_in_threads(embed_image, map(Path.read_bytes, files)))
        cache_path.write_bytes(pickle.dumps(results))
    results = pickle.loads(cache_path.read_bytes())
    vectors = np.array([result.vector for result in results])
    return vectors, [result.local_descriptors for result in results]


def iter_datasets(data_directory, cache_directory, names=None) -> Iterator[LabeledDataset]:
    """Yield the datasets in `data_directory` that have these `names`, or else all of them."""
    cache_directory = Path(cache_directory)
    cache_directory.mkdir(exist_ok=True)
    for name in names or DATASET_NAMES:
        root = Path(data_directory, name)
        if (root / "snapshots").is_dir():
            yield LabeledDataset(name, root / "catalogue", root / "snapshots", cache_directory)
        else:
            yield LabeledDataset(name, root, None, cache_directory)
