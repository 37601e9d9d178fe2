"""SigLIP 2 base from transformers, run by ONNX Runtime."""

from functools import cached_property
from itertools import batched

import numpy as np
import onnxruntime
from PIL import Image

_CHECKPOINT = "google/siglip2-base-patch16-224"
_REVISION = "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
_IMAGE_MODEL_FILE = "image.onnx"
_TEXT_MODEL_FILE = "text.onnx"


def export_model(model_directory):
    import torch
    from tokenizers import Tokenizer
    from transformers import SiglipModel

    from benchmarks.peers.exporting import export_pooled_output

    model = SiglipModel.from_pretrained(_CHECKPOINT, revision=_REVISION)
    export_pooled_output(
        model.vision_model, torch.zeros(2, 3, 224, 224), model_directory / _IMAGE_MODEL_FILE
    )
    export_pooled_output(
        model.text_model, torch.ones(2, 64).long(), model_directory / _TEXT_MODEL_FILE
    )
    tokenizer = Tokenizer.from_pretrained(_CHECKPOINT, _REVISION)
    tokenizer.save(str(model_directory / "tokenizer.json"))


def _preprocess_image(source):
    image = source if isinstance(source, Image.Image) else Image.open(source)
    resized = image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32).transpose(2, 0, 1) / 127.5 - 1


class Embedder:
    def __init__(self, model_directory, thread_count):
        self._model_directory = model_directory
        self._session_options = onnxruntime.SessionOptions()
        self._session_options.intra_op_num_threads = thread_count
        self._image_session = self._create_session(_IMAGE_MODEL_FILE)

    def _create_session(self, file_name):
        return onnxruntime.InferenceSession(
            self._model_directory / file_name, self._session_options
        )

    @cached_property
    def _text_session(self):
        return self._create_session(_TEXT_MODEL_FILE)

    @cached_property
    def _tokenizer(self):
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self._model_directory / "tokenizer.json"))

    def embed_images(self, images, batch_size):
        inputs = (
            np.stack([*map(_preprocess_image, batch)]) for batch in batched(images, batch_size)
        )
        return np.concatenate(
            [self._image_session.run(None, {"input": pixels})[0] for pixels in inputs]
        )

    def embed_texts(self, texts):
        token_ids = np.array([self._tokenizer.encode(text.lower()).ids for text in texts])
        return self._text_session.run(None, {"input": token_ids})[0]
