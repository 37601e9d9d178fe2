"""A peer as a standalone program: its model, a flat FAISS index, and two minimal routes."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from io import BytesIO
from pathlib import Path


def export_model(peer, model_directory):
    peer.export_model(model_directory)


def build_index(peer, model_directory, image_directory, batch_size, thread_count, worker_count):
    """Embed the files on `worker_count` threads, with `thread_count` intra-op threads."""
    import faiss
    import numpy as np

    embedder = peer.Embedder(model_directory, int(thread_count))
    files = sorted(Path(image_directory).rglob("*.jpg"))
    with ThreadPoolExecutor(int(worker_count)) as pool:
        partitions = np.array_split(np.array(files), int(worker_count))
        vector_batches = pool.map(
            lambda paths: embedder.embed_images(list(paths), int(batch_size)), partitions
        )
        vectors = np.concatenate(list(vector_batches))
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    faiss.write_index(index, f"{model_directory}/index.faiss")
    (model_directory / "paths.json").write_text(json.dumps(list(map(str, files))))


def run_server(peer, model_directory, port, thread_count):
    import faiss
    import uvicorn
    from fastapi import FastAPI, UploadFile
    from PIL import Image

    app, embedder = FastAPI(), peer.Embedder(model_directory, int(thread_count))
    index = faiss.read_index(f"{model_directory}/index.faiss")
    paths = json.loads((model_directory / "paths.json").read_text())

    def find_nearest(query_vectors):
        faiss.omp_set_num_threads(1)
        [scores], [rows] = index.search(query_vectors, 16)
        return [
            {"path": paths[row], "score": float(score)}
            for score, row in zip(scores, rows, strict=True)
        ]

    @app.post("/search")
    def search_image(file: UploadFile):
        return find_nearest(embedder.embed_images([Image.open(BytesIO(file.file.read()))], 1))

    @app.get("/search")
    def search_text(text: str):
        return find_nearest(embedder.embed_texts([text]))

    uvicorn.run(app, port=int(port), log_level="warning")


def main():
    subcommands: dict = {"export": export_model, "index": build_index, "serve": run_server}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subcommand", choices=subcommands)
    parser.add_argument("peer", type=lambda name: import_module(f"benchmarks.peers.{name.lower()}"))
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("values", nargs="*", help="the remaining arguments of the subcommand")
    arguments = parser.parse_args()
    subcommands[arguments.subcommand](arguments.peer, arguments.model_directory, *arguments.values)


if __name__ == "__main__":
    main()
