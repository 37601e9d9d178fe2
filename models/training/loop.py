"""The training loop, and the `Learner` interface that each trainable encoder implements."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from joblib import cpu_count
from PIL import Image
from torch import Tensor, nn

from serupa.models.encoders.metric import Metric
from serupa.models.encoders.model import FeatureStep
from serupa.models.encoders.preprocessing import preprocess_image
from serupa.models.export import torch_export
from serupa.models.training.samples import TrainingSamples
from serupa.progress import ProgressReporter

_MAX_LOSS_LOG_COUNT = 10
"""The maximum number of times that one run logs its loss."""
_LOSS_AVERAGE_STEPS = 20
"""The time constant of the logged loss's exponential moving average."""

log = logging.getLogger("serupa")


@dataclass(frozen=True)
class TrainingSchedule:
    epochs: int
    learning_rate: float
    batch_size: int = 32
    weight_decay: float = 0.0
    one_cycle: bool = True
    """If true, `learning_rate` is the peak of a one-cycle schedule; otherwise, it is constant."""


PAPER_SCHEDULE = TrainingSchedule(epochs=200, learning_rate=1e-4, one_cycle=False)
"""For the `paper` recipe of `cnn` and `cae`, with the learning rate of Prasetyo and Akardihas."""
FITTING_BATCH_SIZE = 64
"""The batch size for the closed-form fits in `Learner.on_train_end`."""


class Learner(nn.Module):
    """A network with its loss and training schedule. `forward` defines the exported graph."""

    schedule: TrainingSchedule
    input_size: int
    sample_size: int
    """The edge length of a training sample; above `input_size` if augmentation crops heavily."""
    metric: Metric
    features: tuple[FeatureStep, ...] = ()
    source: str | None = None

    def prepare_sample(self, image: Image.Image) -> np.ndarray:
        """Return the array that `TrainingSamples` stores for `image`. Must be thread-safe."""
        return preprocess_image(image, self.sample_size)

    def on_train_start(self, samples: TrainingSamples) -> None:
        """Compute any statistics that the first training step requires."""

    def compute_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the loss for a batch of prepared samples and their class indices."""
        raise NotImplementedError

    def on_train_end(self, samples: TrainingSamples) -> None:
        """Fit any closed-form layers to the trained network's features."""

    def export_graph(self, output_names: tuple[str, ...]) -> onnx.ModelProto:
        example_inputs = torch_export.make_example_input(self.input_size)
        return torch_export.export_onnx_graph(self, example_inputs, output_names)


def make_autocast_context(device: torch.device) -> torch.autocast:
    """Enable bfloat16 only if `device` supports it natively, since emulation gives no speedup."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bfloat16)


def run_training_loop(
    learner: Learner, samples: TrainingSamples, epochs: int, progress: ProgressReporter
) -> None:
    """Train `learner` in place with AdamW, and leave it on the CPU in evaluation mode.

    Reports each step to `progress`, and periodically logs the moving average of the loss.
    """
    torch.set_num_threads(cpu_count())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    schedule = learner.schedule
    with torch.no_grad():
        learner.on_train_start(samples)
    learner.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(
        learner.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    step_count = epochs * samples.count_batches(schedule.batch_size)
    scheduler = (
        torch.optim.lr_scheduler.OneCycleLR(optimizer, schedule.learning_rate, step_count)
        if schedule.one_cycle
        else torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1)
    )
    batches = (batch for _ in range(epochs) for batch in samples.iter_batches(schedule.batch_size))
    log_interval = math.ceil(step_count / _MAX_LOSS_LOG_COUNT)
    average_loss = 0.0
    for step, (inputs, labels) in enumerate(batches, start=1):
        with make_autocast_context(device):
            loss = learner.compute_loss(inputs.to(device), labels.to(device))
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        scheduler.step()
        average_loss += (loss.item() - average_loss) / min(step, _LOSS_AVERAGE_STEPS)
        progress("Training", step, step_count)
        if step % log_interval == 0 or step == step_count:
            log.info("Training, loss %.4f, step %d of %d", average_loss, step, step_count)
    learner.cpu().eval()
    with torch.no_grad():
        learner.on_train_end(samples)
