"""ResNet-50 through FastEmbed."""

import json

import numpy as np

_PREPROCESSOR_CONFIG = {
    "image_processor_type": "ConvNextFeatureExtractor",
    "size": {"shortest_edge": 224},
    "crop_pct": 0.875,
    "resample": 3,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.485, 0.456, 0.406],
    "image_std": [0.229, 0.224, 0.225],
}


def export_model(model_directory):
    import torch
    from transformers import ResNetModel

    from benchmarks.peers.exporting import export_pooled_output

    network = ResNetModel.from_pretrained("microsoft/resnet-50")
    export_pooled_output(network, torch.zeros(2, 3, 224, 224), model_directory / "model.onnx")
    (model_directory / "preprocessor_config.json").write_text(json.dumps(_PREPROCESSOR_CONFIG))


class Embedder:
    def __init__(self, model_directory, thread_count):
        from fastembed import ImageEmbedding

        self._model = ImageEmbedding(
            "Qdrant/resnet50-onnx", specific_model_path=str(model_directory), threads=thread_count
        )

    def embed_images(self, images, batch_size):
        return np.array(list(self._model.embed(images, batch_size)))
