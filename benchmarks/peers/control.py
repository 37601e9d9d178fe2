"""Runs a peer (program.py) in a subprocess."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import platformdirs
from joblib import cpu_count

from benchmarks.measuring import measure_command
from harness.programs import find_free_port, is_listening, wait_until

_EXPORT_VERSION = 2
"""Increment it whenever a peer's model changes."""
CORE_COUNT = cpu_count()
THREAD_COUNTS = sorted({1, CORE_COUNT})


class IndexingConfig(NamedTuple):
    batch_size: int
    thread_count: int
    """The model's intra-op threads."""
    worker_count: int
    """The threads that call the model concurrently, which also parallelizes decoding."""


INDEXING_CONFIGS = [
    IndexingConfig(batch_size, thread_count, worker_count)
    for batch_size in (1, 8, 32)
    for thread_count, worker_count in ((CORE_COUNT, 1), (1, CORE_COUNT))
]


class Peer:
    def __init__(self, name: str):
        self.name = name

    @cached_property
    def model_directory(self) -> Path:
        """The cache of the peer's model and index. The first access exports the model."""
        path = platformdirs.user_cache_path(f"serupa-peers/{self.name}", ensure_exists=True)
        marker = path / f"exported-{_EXPORT_VERSION}"
        if not marker.exists():
            subprocess.run(self._build_command("export", path), check=True, capture_output=True)
            marker.touch()
        return path

    def _build_command(self, subcommand: str, *arguments) -> list[str]:
        module = "benchmarks.peers.program"
        return [sys.executable, "-m", module, subcommand, self.name, *map(str, arguments)]

    def measure_indexing_seconds(self, image_directory: Path, config: IndexingConfig) -> float:
        """Replace the peer's index with one of `image_directory`, and return the wall time."""
        command = self._build_command("index", self.model_directory, image_directory, *config)
        return measure_command(*command).seconds

    def compute_vectors(self, image_directory: Path):
        """Return the vector of each JPEG in `image_directory`, by its path."""
        import faiss

        self.measure_indexing_seconds(image_directory, IndexingConfig(1, 1, CORE_COUNT))
        vectors = faiss.read_index(str(self.model_directory / "index.faiss")).reconstruct_n()
        paths = json.loads((self.model_directory / "paths.json").read_text())
        return dict(zip(paths, vectors, strict=True))

    @contextmanager
    def start_server(self, thread_count: int):
        """Serve the images that were indexed last, and yield the port."""
        port = find_free_port()
        command = self._build_command("serve", self.model_directory, port, thread_count)
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield port
            finally:
                process.terminate()
