"""Training and exporting the papers' encoders."""

import sys

import numpy as np
import pytest
import torch
from torch import nn

from harness.images import make_noise_image, write_files
from harness.programs import PROJECT_ROOT
from serupa.errors import SerupaError
from serupa.indexer.evaluation.dataset import read_dataset
from serupa.indexer.evaluation.train import train_encoder
from serupa.indexer.metadata.reader import read_metadata_file
from serupa.models.encoders.encoder import create_encoder
from serupa.models.encoders.model import TrainingMetadata
from serupa.models.encoders.preprocessing import preprocess_image
from serupa.models.imaging import Decoder
from serupa.models.networks import batik_cnn, cnn_slt
from serupa.models.training import trainer
from serupa.models.training.options import TrainingConfig
from serupa.progress import ignore_progress

TRAINING_IMAGES = [make_noise_image(seed, (128, 128)) for seed in range(6)]
TRAINING_METADATA = TrainingMetadata(
    recipe="serupa", epochs=2, seed=0, holdout=0, parts=(), image_digests=()
)


def list_output_widths(network, layer_type):
    return [
        layer.out_features if layer_type is nn.Linear else layer.out_channels
        for layer in network.modules()
        if type(layer) is layer_type
    ]


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "model.onnx"


def test_cnn_layers_match_paper():
    network = batik_cnn.BatikCnn(97, batch_norm=False)
    assert list_output_widths(network, nn.Conv2d) == [8, 16, 32, 64, 128, 256]
    assert list_output_widths(network, nn.Linear) == [256, 97]


def test_cae_layers_match_paper():
    network = batik_cnn.BatikAutoencoder(batch_norm=False, dropout=0.1)
    assert list_output_widths(network, nn.Conv2d) == [32, 64, 64, 128]
    assert list_output_widths(network, nn.ConvTranspose2d) == [128, 64, 64, 32, 3]
    code, _ = network(torch.zeros(1, 3, 128, 128))
    assert code.shape == (1, 128, 4, 4)
    assert network.decoder(code).shape == (1, 3, 128, 128)


def test_cnn_slt_layers_match_paper():
    network = cnn_slt.CnnSlt(10, slantlet=True)
    assert list_output_widths(network, nn.Conv2d) == [32, 32, 64, 64] * 2
    assert list_output_widths(network, nn.Linear) == [256, 128, 10]


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        *(TrainingConfig(encoder, epochs=2) for encoder in ("cnn", "cae", "cnn-slt")),
        pytest.param(TrainingConfig("dpml", epochs=2), marks=pytest.mark.pretrained),
        *(TrainingConfig(encoder, "paper", epochs=2) for encoder in ("cnn", "cae")),
    ],
    ids=lambda config: f"{config.encoder}-{config.recipe}",
)
def test_exported_model_matches_learner(config):
    classes = ["a", "b"] if config.needs_labels else []
    learner = trainer.create_learner(len(classes), config)
    labeled_samples = [
        (learner.prepare_sample(image), index % 2) for index, image in enumerate(TRAINING_IMAGES)
    ]
    trainer.train_learner(learner, labeled_samples, config, ignore_progress)
    model = trainer.export_learner(learner, config.encoder, classes, TRAINING_METADATA)
    image = make_noise_image(9, (200, 150))
    learner_input = (
        learner.prepare_sample(image)[0]
        if config.encoder == "dpml"
        else preprocess_image(image, learner.input_size)
    )
    with torch.no_grad():
        learner_output = learner(torch.tensor(learner_input[None]))
    expected_outputs = learner_output if classes else [learner_output]
    for actual, expected in zip(create_encoder(model).infer(image), expected_outputs, strict=False):
        assert actual == pytest.approx(expected[0].numpy(), abs=1e-3)
    assert str(PROJECT_ROOT).encode() not in model.graph


@pytest.mark.slow
def test_a_model_at_chance_level_is_reported(tmp_path, output_path, caplog):
    files = {f"{seed % 4}/{seed}.png": seed for seed in range(48)}
    dataset = read_dataset(write_files(tmp_path / "noise", files), None, Decoder(), ignore_progress)
    train_encoder(dataset, TrainingConfig("cnn", epochs=1), output_path)
    assert "no better than chance" in caplog.text
    assert f"12 queries, and a random order gives {11 / 47:.2f}" in caplog.text


@pytest.mark.slow
def test_training_converges_reproducibly_without_importing_faiss(sample, output_path, caplog):
    dataset = read_dataset(sample, None, Decoder(), ignore_progress)
    config = TrainingConfig("cnn", epochs=25)
    model, evaluation = train_encoder(dataset, config, output_path)
    retrained_model, _ = train_encoder(dataset, config, output_path)
    assert evaluation.classifier_scores.accuracy > 0.6  # Chance accuracy is 0.17.
    assert evaluation.primary_scores["map"] > 0.9
    assert len(model.config.training.image_digests) == 36
    assert np.array_equal(
        create_encoder(model).infer(TRAINING_IMAGES[0]).vector,
        create_encoder(retrained_model).infer(TRAINING_IMAGES[0]).vector,
    )
    assert "faiss" not in sys.modules
    assert "chance" not in caplog.text


@pytest.mark.slow
def test_metadata_file_provides_labels_and_unlabeled_images_are_excluded(sample, output_path):
    metadata_path = output_path.with_name("metadata.csv")
    metadata_path.write_text("path,label\nkawung,round\nceplok,round\nparang,slanted\n")
    dataset = read_dataset(sample, read_metadata_file(metadata_path), Decoder(), ignore_progress)
    config = TrainingConfig("cnn", epochs=1, holdout=0)
    model, evaluation = train_encoder(dataset, config, output_path)
    assert model.config.classes == ("round", "slanted")
    assert len(model.config.training.image_digests) == len(evaluation.examples) == 24


@pytest.mark.slow
def test_unlabeled_directory_is_rejected_by_cnn_and_accepted_by_cae(sample, output_path):
    dataset = read_dataset(sample / "kawung", None, Decoder(), ignore_progress)
    with pytest.raises(SerupaError, match=r"two classes.*`cae`.*`semantic`"):
        train_encoder(dataset, TrainingConfig("cnn"), output_path)
    model, evaluation = train_encoder(dataset, TrainingConfig("cae", epochs=1), output_path)
    assert len(model.config.training.image_digests) == 8
    assert evaluation is None
