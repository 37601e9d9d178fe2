"""Downloads files from the Hugging Face Hub, with progress reporting and a size limit."""

import logging
import os
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download
from tqdm import tqdm

from serupa.errors import SerupaError
from serupa.progress import ProgressReporter

MAX_MODEL_MB = 2000
"""An ONNX file is one protobuf message, which is limited to 2 GB."""
_BYTES_PER_MB = 1_000_000
_MIN_REPORTED_DOWNLOAD_MB = 10
_MAX_TIMEOUT_SECONDS = 86_400
"""Since 2.19, the Hub's client httpx2 raises OverflowError for a timeout over about 24 days."""

log = logging.getLogger("serupa")


def download_hub_file(
    repository: str, filename: str, revision: str | None, progress: ProgressReporter
) -> Path:
    """Download `filename` unless it is cached, and return its path in the Hub's cache."""
    # These come from the environment variables of the same names, and override any argument.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    reported_mb: int | None = None

    class ProgressAdapter(tqdm):  # type: ignore[misc]
        """Forwards to `progress`. The Hub may open several bars per file; the maximum counts."""

        def __init__(self, *arguments: Any, total: int | None = None, **options: Any) -> None:
            self._total_mb = round((total or 0) / _BYTES_PER_MB)
            super().__init__(*arguments, total=total, **options | {"file": null_stream})
            check_model_size(repository, total or 0)

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal reported_mb
            if self._total_mb < _MIN_REPORTED_DOWNLOAD_MB:
                return
            downloaded_mb = min(round(self.n / _BYTES_PER_MB), self._total_mb)
            if reported_mb is None:
                log.info("Downloading %d MB from huggingface.co/%s.", self._total_mb, repository)
            elif downloaded_mb <= reported_mb:
                return
            reported_mb = downloaded_mb
            progress("Downloading, MB", downloaded_mb, self._total_mb)

    with open(os.devnull, "w") as null_stream:
        path = hf_hub_download(repository, filename, revision=revision, tqdm_class=ProgressAdapter)
    return Path(path)


def check_model_size(model_name: str, size_bytes: int) -> None:
    """Raise SerupaError if `size_bytes` exceeds `MAX_MODEL_MB`."""
    if size_bytes > MAX_MODEL_MB * _BYTES_PER_MB:
        raise SerupaError(
            f"{model_name} has {size_bytes // _BYTES_PER_MB} MB of weights, which exceeds the "
            f"limit of {MAX_MODEL_MB} MB; choose a smaller model."
        )
