"""Compares the pretrained networks, and their ONNX exports, with those of transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torch.nn import functional

from harness.images import make_collage
from serupa.errors import InvalidValueError
from serupa.models.encoders.encoder import create_encoder
from serupa.models.encoders.preprocessing import preprocess_image
from serupa.models.encoders.registry import is_outdated_export, load_model
from serupa.models.encoders.text_encoder import TextEncoder
from serupa.models.export.quantization import apply_smoothquant
from serupa.models.imaging.synthetic import BATIK_PALETTES, draw_batik_pattern
from serupa.models.networks.dinov2 import Dinov2
from serupa.models.networks.layers import normalize_imagenet, to_unit_range
from serupa.models.networks.resnet import ResNetStem
from serupa.models.networks.siglip import SiglipImageModel
from serupa.models.pretrained import PRETRAINED_ENCODERS, build

pytestmark = pytest.mark.pretrained

PATTERN_IMAGE = draw_batik_pattern(
    "ceplok", np.array(BATIK_PALETTES["indigo"]), np.random.default_rng(0)
)


def make_input_batch(size, image=PATTERN_IMAGE):
    return torch.tensor(preprocess_image(image, size)[None])


def make_product_image(background_color):
    image = Image.new("RGB", (224, 224), background_color)
    image.paste(PATTERN_IMAGE.resize((80, 190)), (72, 17))
    return image


def load_reference_model(model_class, encoder_name):
    spec = PRETRAINED_ENCODERS[encoder_name]
    return model_class.from_pretrained(spec.repository, revision=spec.revision)


def compute_siglip_embedding(reference, image):
    return reference.vision_model(2 * to_unit_range(make_input_batch(224, image)) - 1).pooler_output


@pytest.fixture(scope="module")
def reference_siglip():
    return load_reference_model(transformers.SiglipModel, "semantic")


@pytest.fixture(scope="module")
def text_encoder():
    return TextEncoder.from_model(load_model("semantic"))


@torch.no_grad()
def test_dinov2_matches_transformers():
    reference = load_reference_model(transformers.Dinov2Model, "general")
    pixels = to_unit_range(make_input_batch(168))
    output = reference(normalize_imagenet(pixels), output_hidden_states=True)
    patch_mean = reference.layernorm(output.hidden_states[9])[:, 1:].mean(1)
    weights = build.download_weights("general")
    network = Dinov2(weights, 168, feature_layers=(9,), token_merge_schedule={})
    for actual, expected in zip(network(pixels), (output.pooler_output, patch_mean), strict=True):
        assert torch.allclose(actual, functional.normalize(expected), atol=1e-4)


@torch.no_grad()
def test_resnet_matches_transformers():
    reference = load_reference_model(transformers.ResNetModel, "texture")
    pixels = to_unit_range(make_input_batch(96))
    first_stage, second_stage = reference.encoder.stages[:2]
    expected = second_stage.layers[:2](first_stage(reference.embedder(normalize_imagenet(pixels))))
    actual = ResNetStem(build.download_weights("texture"))(pixels)
    assert torch.allclose(actual, expected, atol=1e-3)


@torch.no_grad()
def test_siglip_matches_transformers_before_and_after_smoothquant(reference_siglip):
    pixels = make_input_batch(224)
    expected = functional.normalize(compute_siglip_embedding(reference_siglip, PATTERN_IMAGE))
    network = SiglipImageModel(build.download_weights("semantic"), token_merge_schedule={})
    assert torch.allclose(network(pixels)[0], expected, atol=1e-4)
    apply_smoothquant(network, torch.cat([pixels.flip(3), 255 - pixels]))
    assert torch.allclose(network(pixels)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("image", "min_similarity"),
    [
        pytest.param(PATTERN_IMAGE, 0.975, id="pattern"),
        pytest.param(make_product_image("white"), 0.98, id="white background"),
        pytest.param(make_product_image("black"), 0.98, id="black background"),
    ],
)
@torch.no_grad()
def test_semantic_export_approximates_transformers(reference_siglip, image, min_similarity):
    expected = compute_siglip_embedding(reference_siglip, image)
    model = load_model("semantic")
    config = model.config.model_copy(update={"trims_border": False})
    vector = create_encoder(replace(model, config=config)).infer(image).vector
    assert functional.cosine_similarity(torch.tensor(vector[None, :768]), expected) > min_similarity


@pytest.mark.parametrize(
    "text",
    [
        "a red bus",
        " A red  BUS " * 20,
        "Красный автобус",
        "赤いバス",
        "حافلة حمراء",
        "red <eos> bus",
    ],
)
@torch.no_grad()
def test_text_encoder_approximates_transformers(reference_siglip, text_encoder, text):
    tokenizer = load_reference_model(transformers.AutoTokenizer, "semantic")
    token_ids = tokenizer(
        [" ".join(text.lower().split()), ""],
        padding="max_length",
        max_length=64,
        split_special_tokens=True,
        return_tensors="pt",
    ).input_ids
    embedding, empty_text_embedding = functional.normalize(
        reference_siglip.text_model(token_ids).pooler_output
    ).numpy()
    vector = text_encoder.infer(text)
    assert np.linalg.norm(vector[:768] - (embedding - 0.5 * empty_text_embedding)) < 0.2
    assert not vector[768:].any()


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [("\uff23\uff21\uff34", "cat"), ("\uff7f\uff9e\uff73", "ゾウ"), ("FİL", "fil")],
)
def test_width_and_case_are_ignored(text_encoder, text, equivalent):
    assert np.array_equal(text_encoder.infer(text), text_encoder.infer(equivalent))


def test_text_with_too_many_tokens_is_rejected(text_encoder):
    with pytest.raises(InvalidValueError, match=r"63 tokens.*got 64"):
        text_encoder.infer("cat " * 64)


@pytest.mark.parametrize("encoder_name", PRETRAINED_ENCODERS)
@torch.no_grad()
def test_export_matches_module(encoder_name):
    module = build.build_image_network(encoder_name, build.download_weights(encoder_name))
    outputs = module(make_input_batch(module.input_size))
    expected = outputs[0] if len(module.output_names) > 1 else outputs
    actual = create_encoder(load_model(encoder_name)).infer(PATTERN_IMAGE).vector
    tolerance = 0.03 if module.uses_int8 else 1e-4
    assert 1 - functional.cosine_similarity(torch.tensor(actual[None]), expected) < tolerance


@pytest.mark.parametrize("encoder_name", PRETRAINED_ENCODERS)
def test_a_plain_border_is_ignored(encoder_name):
    model = load_model(encoder_name)
    content = make_collage(0, (320, 320))
    images = content, ImageOps.expand(content, 160, "black")
    assert not is_outdated_export(model.config)
    assert is_outdated_export(model.config.model_copy(update={"export_version": None}))
    encoder = create_encoder(model)
    assert np.array_equal(*(encoder.infer(image).vector for image in images))


@pytest.mark.parametrize("encoder_name", PRETRAINED_ENCODERS)
def test_vector_is_independent_of_thread_count(encoder_name):
    model = load_model(encoder_name)
    expected = create_encoder(model, thread_count=1).infer(PATTERN_IMAGE).vector
    for thread_count in (2, 3, 4):
        actual = create_encoder(model, thread_count).infer(PATTERN_IMAGE).vector
        assert np.array_equal(actual, expected)
