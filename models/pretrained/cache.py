"""The cache of exported pretrained models. A subprocess exports each one on first use."""

import os
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

import platformdirs
from filelock import FileLock

from serupa.errors import SerupaError
from serupa.models.encoders.model import get_text_model_path, get_vocabulary_path
from serupa.models.pretrained import PRETRAINED_ENCODERS
from serupa.progress import ProgressReporter, ignore_progress
from serupa.subprocess_call import call_in_subprocess

_HUB_EXPORT_VERSION = 1
"""The equivalent of `PretrainedSpec.version` for all `hf:` models."""


def ensure_model_exported(encoder_name: str, progress: ProgressReporter = ignore_progress) -> Path:
    """Return the cached model file of a pretrained or `hf:` encoder; export it on a cache miss."""
    cache_directory = Path(os.environ.get("SERUPA_CACHE") or platformdirs.user_cache_path("serupa"))
    spec = PRETRAINED_ENCODERS.get(encoder_name)
    version = spec.version if spec else _HUB_EXPORT_VERSION
    model_path = cache_directory / f"{quote(encoder_name, safe='')}-{version}.onnx"
    required_paths = [model_path]
    if spec and spec.supports_text:
        required_paths += [get_text_model_path(model_path), get_vocabulary_path(model_path)]
    if not all(map(Path.exists, required_paths)):
        _check_export_dependencies(encoder_name)
        cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory / "export.lock"):
            # Another process may have exported it while this one waited for the lock.
            if not all(map(Path.exists, required_paths)):
                export_in_subprocess(encoder_name, model_path, progress)
    return model_path


def export_in_subprocess(encoder_name: str, output_path: Path, progress: ProgressReporter) -> None:
    """Export a pretrained or `hf:` encoder without importing torch into this process."""
    _check_export_dependencies(encoder_name)
    module_name = "build" if encoder_name in PRETRAINED_ENCODERS else "from_transformers"
    function_name = f"serupa.models.pretrained.{module_name}:export_model_file"
    call_in_subprocess(function_name, encoder_name, output_path, progress=progress)


def _check_export_dependencies(encoder_name: str) -> None:
    if encoder_name not in PRETRAINED_ENCODERS and find_spec("transformers") is None:
        raise SerupaError(
            f"Exporting {encoder_name} requires transformers; install Serupa with the `hf` extra."
        )
    if find_spec("torch") is None:
        raise SerupaError(f"Exporting {encoder_name} requires PyTorch; run `pip install torch`.")
