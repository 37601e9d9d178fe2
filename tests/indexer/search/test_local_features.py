"""The local-feature reranker, with a model whose vector and descriptors see separate pixels."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from harness.cluster import start_ray_cluster
from harness.images import encode_image, write_files
from harness.programs import run_cli
from serupa import Collection
from serupa.models.encoders.model import ModelConfig
from serupa.models.export.onnx_graph import serialize_with_model_config

IMAGE_COUNT = 300
PIXELS = np.random.default_rng(0).integers(0, 256, (IMAGE_COUNT, 16, 16, 3), np.uint8)


def write_model(path):
    """The vector is the first 2 rows of pixels. Each other row is a local descriptor."""
    constants = {
        "center": np.float32(127.5),
        "row_shape": np.array([1, 16, 48]),
        "sizes": np.array([2, 14]),
        "projection": np.random.default_rng(1).normal(size=(48, 128)).astype(np.float32),
    }
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["floats", "center"], ["centered"]),
        helper.make_node("Reshape", ["centered", "row_shape"], ["rows"]),
        helper.make_node("Split", ["rows", "sizes"], ["head", "body"], axis=1),
        helper.make_node("Flatten", ["head"], ["vector"]),
        helper.make_node("MatMul", ["body", "projection"], ["tokens"]),
        helper.make_node("LpNormalization", ["tokens"], ["local_descriptors"], axis=2),
    ]
    graph = helper.make_graph(
        nodes,
        "rows",
        [helper.make_tensor_value_info("pixels", TensorProto.UINT8, (1, 16, 16, 3))],
        [
            helper.make_tensor_value_info("vector", TensorProto.FLOAT, (1, 96)),
            helper.make_tensor_value_info("local_descriptors", TensorProto.FLOAT, (1, 14, 128)),
        ],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    config = ModelConfig(architecture="rows", input_size=16, dimension=96, metric="cosine")
    path.write_bytes(serialize_with_model_config(model, config))
    return path


def encode_pixels(pixels):
    return encode_image(Image.fromarray(pixels))


def list_paths(hits):
    return [hit.path for hit in hits]


@pytest.fixture
def model_path(tmp_path):
    return write_model(tmp_path / "rows.onnx")


@pytest.fixture
def image_directory(tmp_path):
    files = {f"{row % 2}/{row}.png": encode_pixels(PIXELS[row]) for row in range(IMAGE_COUNT)}
    return write_files(tmp_path / "images", files)


@pytest.fixture
def indexed(collection, image_directory, model_path):
    collection.index(image_directory, encoder=model_path, ranking="context")
    return collection


def make_query(collection, rank, **options):
    """Return a query, the hit at `rank` whose descriptors it has, and the hits of its vector."""
    pixels = np.random.default_rng(2).integers(0, 256, (16, 16, 3), np.uint8)
    hits = collection.search(vector=collection.embed(encode_pixels(pixels)), k=40, **options)
    source = hits[rank - 1]
    pixels[2:] = PIXELS[int(source.path.removesuffix(".png").partition("/")[2])][2:]
    return encode_pixels(pixels), source, hits


@pytest.mark.parametrize("options", [{}, {"label": "1"}])
def test_shared_descriptors_move_a_candidate_to_the_front(min_recall, indexed, options):
    query, source, vector_hits = make_query(indexed, 16, **options)
    hits = indexed.search(query, k=40, **options)
    assert hits[0].path == source.path
    assert [hit.distance for hit in hits] == pytest.approx([hit.distance for hit in vector_hits])
    assert list_paths(hits[16:]) == list_paths(vector_hits[16:])
    pages = [indexed.search(query, k=8, offset=offset, **options) for offset in range(0, 40, 8)]
    assert [hit.path for page in pages for hit in page] == list_paths(hits)
    assert indexed.search(query, group_by="label", **options)[0].path == source.path
    assert indexed.search(query, ranking="plain", **options)[0].path != source.path


def test_a_candidate_beyond_the_first_16_keeps_its_rank(indexed):
    query, source, _ = make_query(indexed, 17)
    assert indexed.search(query, k=17)[16].path == source.path


def test_an_upload_has_descriptors_as_an_example_and_in_a_copy(indexed, tmp_path):
    query, source, _ = make_query(indexed, 3)
    upload = indexed.add(query, name="query.png")
    assert [hit.id for hit in indexed.search(query, k=2)] == [upload.id, source.id]
    assert indexed.search(like=upload.id)[0].id == source.id
    with Collection(tmp_path / "copy") as copy:
        indexed.copy_to(copy)
        assert copy.search(like=upload.id) == indexed.search(like=upload.id)


@pytest.mark.ray
def test_ray_workers_store_descriptors(image_directory, model_path, tmp_path):
    pytest.importorskip("ray")
    with start_ray_cluster() as cluster:
        options = "--encoder", model_path, "--ranking", "context", "--ray", cluster.address
        run_cli("index", image_directory, *options, collection=tmp_path / "ray")
    with Collection(tmp_path / "ray") as collection:
        query, source, _ = make_query(collection, 9)
        assert collection.search(query)[0].path == source.path
