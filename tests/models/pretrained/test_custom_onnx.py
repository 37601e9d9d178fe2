"""Tests `serupa.make_model` with PyTorch modules and with ONNX files."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import serupa
from harness import programs
from harness.images import make_noise_image
from serupa.models.encoders.encoder import create_encoder
from serupa.models.encoders.registry import read_model_file

NORMALIZATION = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
TEST_IMAGE = make_noise_image(1, (90, 60))


def embed_test_image(model_path):
    return create_encoder(read_model_file(model_path)).infer(TEST_IMAGE).vector


def normalize_pixels(image):
    return np.float32((np.asarray(image) / 255 - NORMALIZATION["mean"]) / NORMALIZATION["std"])


def write_onnx_file(directory, signature, body):
    header, path = '<ir_version: 8, opset_import: ["": 13]>', directory / "network.onnx"
    onnx.save(onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}"), path)
    return path


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.slow
def test_model_matches_module_and_module_stays_in_training_mode(output_path):
    module = nn.Sequential(
        nn.Conv2d(3, 8, 5), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    )
    model_path = serupa.make_model(module, out=output_path, size=32, resize=40, **NORMALIZATION)
    assert module.training
    center_crop = TEST_IMAGE.resize((60, 40), Image.Resampling.BICUBIC).crop((14, 4, 46, 36))
    inputs = torch.tensor(normalize_pixels(center_crop)).permute(2, 0, 1)[None]
    expected = module.eval()(inputs).flatten().detach().numpy()
    assert embed_test_image(model_path) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("shape", "axes"), [("N,3,16,16", "2,3"), ("1,16,16,3", "1,2")])
def test_onnx_file_may_be_channels_first_or_last(tmp_path, output_path, shape, axes):
    network_path = write_onnx_file(
        tmp_path,
        f"(float[{shape}] pixels) => (float[?,?,?,?] vector, float[?,?,?,?] maximum)",
        f"vector = ReduceMean<axes=[{axes}]>(pixels) maximum = ReduceMax<axes=[{axes}]>(pixels)",
    )
    with pytest.raises(serupa.InvalidValueError, match="outputs: vector, maximum"):
        serupa.make_model(network_path, out=output_path, **NORMALIZATION)
    model_path = serupa.make_model(network_path, out=output_path, output="maximum", **NORMALIZATION)
    expected = normalize_pixels(TEST_IMAGE.resize((16, 16), Image.Resampling.BICUBIC)).max((0, 1))
    assert embed_test_image(model_path) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("shape", "body", "expected_message"),
    [
        ("1,3,16,16", "y = Identity(x)", "add a pooling layer"),
        ("1,1,16,16", "y = Flatten(x)", "three channels"),
        ("1,3,16,24", "y = Flatten(x)", "16 x 24"),
        ("1,3,H,W", "y = GlobalMaxPool(x)", "such as 224"),
        ("1,3,16,16", "f = Flatten(x) y = Log(f)", "finite"),
        ("1,3,16,16", "f = Flatten(x) y = Sub(f, f)", "same vector"),
    ],
)
def test_unsuitable_network_is_rejected(tmp_path, output_path, shape, body, expected_message):
    network_path = write_onnx_file(tmp_path, f"(float[{shape}] x) => (float[] y)", body)
    with pytest.raises(serupa.InvalidValueError, match=expected_message):
        serupa.make_model(network_path, out=output_path, **NORMALIZATION)
    assert not output_path.exists()


def test_pickled_checkpoint_is_neither_loaded_nor_overwritten(tmp_path, output_path):
    checkpoint_path = tmp_path / "checkpoint.pt"
    torch.save(nn.Linear(2, 2), checkpoint_path)
    with pytest.raises(serupa.InvalidValueError, match="not an ONNX file"):
        serupa.make_model(checkpoint_path, out=output_path, **NORMALIZATION)
    with pytest.raises(serupa.InvalidValueError, match="overwrite"):
        serupa.make_model(checkpoint_path, out=checkpoint_path, **NORMALIZATION)


@pytest.mark.slow
def test_documented_example_produces_searchable_model(sample, tmp_path):
    documentation = (programs.PROJECT_ROOT / "docs/encoders.md").read_text()
    [script] = re.findall(r"```python\n(.*?)```", documentation, re.DOTALL)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    shutil.copytree(sample, tmp_path / "images")
    programs.run_cli("index", "images", "--encoder", "mine.onnx", cwd=tmp_path)
    query_path = "images/parang/generated-soga-1.jpg"
    output = json.loads(programs.run_cli("search", query_path, "--json", cwd=tmp_path).stdout)
    top_result = output["results"][0]
    assert output["encoder"] == "mine"
    assert (f"images/{top_result['path']}", top_result["distance"]) == (query_path, 0)
