"""A shop whose photographs differ from its catalogue in a way that an adapter can learn.

The encoder's vector is the pixels of an 8 x 8 image. A photograph adds a constant cast to its
product, and random amounts of a few fixed patterns, which are stronger than the product itself.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from harness.images import encode_image, write_files
from serupa.models.encoders.model import ModelConfig
from serupa.models.export.onnx_graph import serialize_with_model_config

PRODUCT_COUNT = 40
_SIZE, _PATTERN_COUNT = 8, 4
_DIMENSION = 3 * _SIZE**2
_CAST, *_ = _PATTERNS = np.random.default_rng(0).normal(size=(1 + _PATTERN_COUNT, _DIMENSION))


def write_pixel_model(path, architecture="pixels"):
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["floats", "center"], ["centered"]),
        helper.make_node("Flatten", ["centered"], ["vector"]),
    ]
    graph = helper.make_graph(
        nodes,
        architecture,
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, (1, _SIZE, _SIZE, 3))],
        [helper.make_tensor_value_info("vector", TensorProto.FLOAT, (1, _DIMENSION))],
        [numpy_helper.from_array(np.asarray(np.float32(127.5)), "center")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    config = ModelConfig(
        architecture=architecture, input_size=_SIZE, dimension=_DIMENSION, metric="cosine"
    )
    path.write_bytes(serialize_with_model_config(model, config))
    return path


def make_photograph(product, seed=None):
    """Return a PNG of `product`; without `seed`, the catalogue's. It is enlarged, for JPEG."""
    rng = np.random.default_rng([1, product])
    values = 5 * rng.normal(size=_DIMENSION) + 4 * rng.normal(size=_PATTERN_COUNT) @ _PATTERNS[1:]
    if seed is not None:
        rng = np.random.default_rng([2, product, seed])
        values += 8 * _CAST + 8 * rng.normal(size=_PATTERN_COUNT) @ _PATTERNS[1:]
        values += 16 * rng.normal(size=_DIMENSION)
    pixels = (127.5 + values).clip(0, 255).astype(np.uint8).reshape(_SIZE, _SIZE, 3)
    return encode_image(Image.fromarray(pixels).resize((96, 96), Image.Resampling.NEAREST))


def write_photographs(directory, seeds, products=range(PRODUCT_COUNT)):
    """Write a photograph of each product for each seed, with the product's number as its label."""
    files = {
        f"{product}/{seed}.png": make_photograph(product, seed)
        for product in products
        for seed in seeds
    }
    return write_files(directory, files)


def index_catalogue(collection, directory):
    """Index the products, with their files and their model in `directory`."""
    images = write_photographs(directory / "catalogue", [None])
    collection.index(
        images, encoder=write_pixel_model(directory / "pixels.onnx"), ranking="context"
    )
    return collection


def search_unseen_photographs(collection, products=range(PRODUCT_COUNT), count=3):
    """Return whether each first result is right, and its confidence."""
    hits = [
        (product, collection.search(make_photograph(product, 100 + seed), k=1)[0])
        for product in products
        for seed in range(count)
    ]
    is_right = np.array([hit.label == str(product) for product, hit in hits])
    return is_right, np.array([hit.confidence for _, hit in hits])
