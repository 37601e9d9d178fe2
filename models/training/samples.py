"""Training samples, stored in a temporary file so that memory use is independent of their count."""

import math
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor


class TrainingSamples:
    """Arrays of one shape and dtype, each with a class index."""

    def __init__(self, labeled_samples: Iterable[tuple[np.ndarray, int]]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (it has the lifetime of this object)
        labels = []
        for sample, label in labeled_samples:
            self._file.write(sample.tobytes())
            self._shape, self._dtype = sample.shape, sample.dtype
            labels.append(label)
        self.labels = torch.tensor(labels)

    def __len__(self) -> int:
        return len(self.labels)

    def iter_batches(self, max_batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield one shuffled epoch of (inputs, labels). Batch sizes differ by at most one."""
        for indices in torch.randperm(len(self)).tensor_split(self.count_batches(max_batch_size)):
            inputs = np.empty((len(indices), *self._shape), self._dtype)
            for buffer, index in zip(inputs, indices.tolist(), strict=True):
                self._file.seek(index * buffer.nbytes)
                self._file.readinto(buffer.data)
            yield torch.from_numpy(inputs), self.labels[indices]

    def count_batches(self, max_batch_size: int) -> int:
        return math.ceil(len(self) / max_batch_size)
