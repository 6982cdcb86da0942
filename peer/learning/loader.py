"""Reads a data set's samples ahead, in worker processes. They give what this process would."""

import fcntl
import io
import logging
import multiprocessing
import os
import pickle
import signal
import stat
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from peer.learning.partition import Indices
from peer.learning.seeding import seeded

# Each with a seed of its own, so the workers share a batch and their number changes nothing.
_PARTS_PER_BATCH = 4
_BATCHES_AHEAD = 2
_log = logging.getLogger(__name__)
_workers_dataset: Dataset[Any]


class Loader:
    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset
        self._pool: ProcessPoolExecutor | None = None

    def start_workers(self, count: int) -> None:
        """It forks, so call it before gRPC, CUDA and OpenMP's threads have started."""
        fork = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, fork, _become_worker, (self.dataset,))
        self._pool.submit(int).result()

    def load(self, batches: Sequence[Indices], seed: int) -> Iterator[list[Any]]:
        ahead: deque[list[tuple[Indices, Future[bytes] | None]]] = deque()
        for number in range(len(batches)):
            for indices in batches[number + len(ahead) : number + _BATCHES_AHEAD + 1]:
                parts = np.array_split(indices, min(_PARTS_PER_BATCH, len(indices)))
                ahead.append([(part, self._ask(part, seed)) for part in parts])
            yield [
                each for part, asked in ahead.popleft() for each in self._take(part, seed, asked)
            ]

    def _ask(self, indices: Indices, seed: int) -> Future[bytes] | None:
        with suppress(RuntimeError):  # the pool is broken, as `_take` is about to find
            return self._pool.submit(_read_and_pack, indices, seed) if self._pool else None
        return None

    def _take(self, indices: Indices, seed: int, asked: Future[bytes] | None) -> list[Any]:
        """A mistake in the task's code shows here again, with its traceback."""
        if asked is not None and not asked.exception():
            samples: list[Any] = pickle.loads(asked.result())  # from this process's own child
            return samples
        samples = _read(self.dataset, indices, seed)
        if asked is not None and self._pool is not None:
            _log.warning("loading goes on without workers: %r", asked.exception())
            self._pool.shutdown(wait=False)
            self._pool = None
        return samples


def _read(dataset: Any, indices: Indices, seed: int) -> list[Any]:
    with seeded(xxhash.xxh32_intdigest(indices.tobytes(), seed)):
        if getattr(dataset, "__getitems__", None):
            return list(dataset.__getitems__(indices.tolist()))
        return [dataset[index] for index in indices.tolist()]


class _Packer(pickle.Pickler):
    """Tensors go as arrays: torch's own ways are slow, or need scarce shared memory."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            with suppress(TypeError, RuntimeError):
                return torch.from_numpy, (value.numpy().copy(),)
        return NotImplemented


def _read_and_pack(indices: Indices, seed: int) -> bytes:
    _Packer(packed := io.BytesIO()).dump(_read(_workers_dataset, indices, seed))
    return packed.getvalue()


def _become_worker(dataset: Dataset[Any]) -> None:
    global _workers_dataset
    _workers_dataset = dataset
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _stop_sharing_descriptors()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _stop_sharing_descriptors() -> None:
    """Workers that share a file's position, or a connection, would read each other's samples."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with suppress(OSError):
            mode = os.fstat(descriptor).st_mode if descriptor > 2 else 0
            if stat.S_ISREG(mode):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                own = os.open(f"/proc/self/fd/{descriptor}", flags)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            elif stat.S_ISSOCK(mode):
                own = os.open(os.devnull, os.O_RDWR)
            else:
                continue
            os.dup2(own, descriptor)
            os.close(own)


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(0)
