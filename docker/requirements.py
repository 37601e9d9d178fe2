"""Prints the requirements of a Serupa that indexes and serves, but never trains or exports."""

import re
import tomllib
from pathlib import Path

TRAINING_ONLY = {"httpx2", "huggingface-hub", "onnx", "onnxscript", "safetensors", "torch", "tqdm"}

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["postgres"] + extras["s3"]:
    if re.split(r"[^\w-]", requirement)[0] not in TRAINING_ONLY:
        print(requirement)
