"""The training loop."""

import re

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from serupa.models.training.loop import Learner, TrainingSchedule, run_training_loop
from serupa.models.training.samples import TrainingSamples


class LinearLearner(Learner):
    schedule = TrainingSchedule(epochs=1, learning_rate=0.1, batch_size=1)

    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(5, 5)

    def compute_loss(self, inputs, labels):
        return functional.cross_entropy(self.classifier(inputs), labels)


def test_training_reports_every_step_and_logs_loss_through_last_step(caplog):
    torch.manual_seed(0)
    samples = TrainingSamples(zip(np.eye(5, dtype=np.float32), range(5), strict=True))
    events = []
    with caplog.at_level("INFO", "serupa"):
        run_training_loop(LinearLearner(), samples, 5, lambda *event: events.append(event))
    assert events == [("Training", step, 25) for step in range(1, 26)]
    losses, steps = zip(*re.findall(r"loss ([\d.]+), step (\d+) of 25", caplog.text), strict=True)
    assert list(map(int, steps)) == [*range(3, 25, 3), 25]
    assert float(losses[-1]) < float(losses[0])
