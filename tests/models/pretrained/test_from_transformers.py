"""Compares the exports of `hf:` encoders with the embeddings of transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from harness.images import encode_image, make_noise_image
from serupa.errors import SerupaError
from serupa.models.encoders.encoder import compute_decode_min_edge, create_encoder
from serupa.models.encoders.registry import load_model
from serupa.models.imaging import Decoder
from serupa.models.pretrained import from_transformers, hub
from serupa.progress import ignore_progress

TINY_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


@torch.no_grad()
def assert_matches_transformers(model, location, compute_expected):
    processor = AutoImageProcessor.from_pretrained(location, backend="pil")
    reference = transformers.AutoModel.from_pretrained(location)
    encoder, min_edge = create_encoder(model), compute_decode_min_edge(model.config.input_size)
    for size in ((301, 200), (120, 333), (224, 224)):
        image = make_noise_image(size[0], size)
        inputs = processor(image, return_tensors="pt")
        expected = compute_expected(reference, inputs).flatten().numpy()
        actual = encoder.infer(Decoder().decode(encode_image(image), min_edge).pixels).vector
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def compute_pooler_output(reference, inputs):
    return reference(**inputs).pooler_output


def compute_cls_token(reference, inputs):
    return reference(**inputs).last_hidden_state[:, 0]


def compute_image_features(reference, inputs):
    return reference.get_image_features(**inputs).pooler_output


def export_in_process(directory):
    return from_transformers._export_checkpoint(directory, "hf:custom", "custom", ignore_progress)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("repository", "compute_expected"),
    [
        ("facebook/dinov2-base", compute_pooler_output),
        ("microsoft/resnet-50", compute_pooler_output),
        # This checkpoint has no pooler, which transformers would initialize randomly.
        ("google/vit-base-patch16-224", compute_cls_token),
    ],
)
def test_hub_model_matches_transformers_and_is_cached(repository, compute_expected):
    model = load_model(f"hf:{repository}")
    assert_matches_transformers(model, repository, compute_expected)
    assert model.config.source.startswith(f"{repository}@")
    assert model.config.get_default_ranking() == "context"
    events = []
    assert load_model(f"hf:{repository}", lambda *event: events.append(event)) == model
    assert events == []


@pytest.mark.slow
def test_image_text_model_exports_image_features(tmp_path):
    config = transformers.CLIPConfig(
        text_config=TINY_CONFIG, vision_config=TINY_CONFIG, projection_dim=8
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path)
    transformers.CLIPImageProcessorPil().save_pretrained(tmp_path)
    model = load_model(f"hf:{tmp_path}")
    assert_matches_transformers(model, tmp_path, compute_image_features)
    assert model.config.dimension == 8


@pytest.mark.slow
def test_export_reproduces_bgr_preprocessing(tmp_path):
    config = transformers.ViTConfig(**TINY_CONFIG, image_size=256)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    transformers.MobileViTImageProcessorPil(size={"shortest_edge": 288}).save_pretrained(tmp_path)
    assert_matches_transformers(export_in_process(tmp_path), tmp_path, compute_pooler_output)


@pytest.mark.slow
def test_pickled_weights_and_remote_code_are_rejected(tmp_path):
    network = transformers.ViTModel(transformers.ViTConfig(**TINY_CONFIG))
    network.config.save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil().save_pretrained(tmp_path)
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(SerupaError, match=r"no model\.safetensors.*Pickled"):
        load_model(f"hf:{tmp_path}")

    network.save_pretrained(tmp_path)
    marker_path = tmp_path / "executed"
    (tmp_path / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    config = {"model_type": "custom", "auto_map": auto_map}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SerupaError, match="remote code"):
        load_model(f"hf:{tmp_path}")
    assert not marker_path.exists()


@pytest.mark.slow
def test_model_with_random_masking_is_rejected(tmp_path):
    transformers.ViTMAEModel(transformers.ViTMAEConfig(**TINY_CONFIG)).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil().save_pretrained(tmp_path)
    with pytest.raises(SerupaError, match="not deterministic"):
        export_in_process(tmp_path)


@pytest.mark.pretrained
def test_download_enforces_size_limit_and_reports_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    arguments, events = ("facebook/dinov2-small", "model.safetensors", None), []
    with monkeypatch.context() as patch:
        patch.setattr(hub, "MAX_MODEL_MB", 50)
        with pytest.raises(SerupaError, match="88 MB of weights"):
            hub.download_hub_file(*arguments, ignore_progress)
    with caplog.at_level("INFO", "serupa"):
        hub.download_hub_file(*arguments, lambda *event: events.append(event))
    assert (events[0], events[-1]) == (("Downloading, MB", 0, 88), ("Downloading, MB", 88, 88))
    assert caplog.text.count("Downloading 88 MB") == 1


@pytest.mark.parametrize("encoder_name", ["hf:", "hf:resnet", "hf:../x/y", "hf:a/b c"])
def test_invalid_repository_id_is_rejected(encoder_name):
    with pytest.raises(SerupaError, match="facebook/dinov2-base"):
        load_model(encoder_name)
