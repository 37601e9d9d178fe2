"""The baselines. Each peer's module has `export_model(model_directory)` and an `Embedder`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

NAMES = ("SigLIP", "ResNet")
