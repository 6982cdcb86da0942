"""Captures a whole update once and replays it: on a GPU, a small model waits for kernel launches.

A replay runs none of the task's Python code. So an update is captured only if its trial runs show
no sign of depending on any, and kept only if a replay gives what they gave.
"""

import logging
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from peer.learning.algorithm import Update, trainable
from peer.learning.sam import restored, same_randomness, total_norm
from peer.wire.tensors import copy_all

Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]
_PLAIN_LEAVES = Tensor | int | float | str | None
_MAX_GRAPHS = 4
# A larger update keeps the GPU busy anyway, and its graph would hold that memory between visits.
_MAX_WORKING_BYTES = 2**30
_MAX_DEVIATION = 0.01  # of a replay from an eager update, relative to the update
_log = logging.getLogger(__name__)


class NotCapturableError(Exception):
    pass


class _Graph(NamedTuple):
    replay: Work
    inputs: list[Tensor]
    memory: Sequence[Tensor]  # of the visit that captured it


class Replayer:
    def __init__(self, model: nn.Module, capture: Capture | None) -> None:
        """Without `capture`, every update is eager."""
        self._model, self._capture = model, capture
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._addresses: object = None

    @contextmanager
    def repeating(
        self, update: Update, memory: Sequence[Tensor], kind: Hashable
    ) -> Iterator[Update]:
        """As `Site.repeating`."""
        if self._capture is None:
            yield update
            return
        if self._addresses != (addresses := _addresses_of(self._model)):
            self._graphs, self._addresses = {}, addresses
        current = memory

        def move_to(target: Sequence[Tensor]) -> None:
            nonlocal current
            if target is not current:
                copy_all(target, current)
                current = target

        def step(*inputs: Any) -> Tensor:
            key = (kind, _signature(inputs))
            # The tensors inside an object of another kind could not be renewed.
            is_open = all(isinstance(leaf, _PLAIN_LEAVES) for leaf in tree_leaves(inputs))
            if is_open and key not in self._graphs and len(self._graphs) < _MAX_GRAPHS:
                move_to(memory)
                self._graphs[key] = self._try_capturing(update, memory, inputs)
            if (graph := self._graphs.get(key)) is None:
                move_to(memory)
                return update(*inputs)
            move_to(graph.memory)
            copy_all(graph.inputs, _tensors_in(inputs))
            return graph.replay().clone()

        yield step
        move_to(memory)

    def _try_capturing(
        self, update: Update, memory: Sequence[Tensor], inputs: Any
    ) -> _Graph | None:
        assert self._capture is not None
        own_inputs = tree_map_only(Tensor, torch.clone, inputs)
        work, model = partial(update, *own_inputs), self._model
        results = [*(weights := trainable(model)), *model.buffers(), *memory]
        changing = [*results, *_tensors_in(own_inputs)]

        def changes_by(run: Callable[[], object]) -> list[Tensor]:
            with same_randomness(changing[0].device), restored(changing):
                run()
                after = [tensor.detach().double() + 0 for tensor in results]
            pairs = zip(after, (tensor.detach().double() for tensor in results), strict=True)
            return [(new - old).masked_fill(new == old, 0) for new, old in pairs]

        try:
            expected = changes_by(work)  # which also builds what is built on first use
            python_state, traces = _python_state(model), [_Trace(changing[0].device) for _ in "12"]
            for trace in traces:
                changes_by(partial(trace.follow, work))
            if traces[0].calls != traces[1].calls or python_state != _python_state(model):
                raise NotCapturableError("it depends on Python's state or random numbers")
            with same_randomness(changing[0].device), restored(changing):
                replay = self._capture(work)
            deviations = list(torch._foreach_sub(changes_by(replay), expected))
            # Apart too, since large counts would hide the others.
            for part in (slice(len(weights)), slice(-len(memory), None), slice(None)):
                if not total_norm(deviations[part]) <= _MAX_DEVIATION * total_norm(expected[part]):
                    raise NotCapturableError("a replay gives another result")
        except Exception as error:
            _log.info("the update runs without a CUDA graph: %s", error)
            return None
        return _Graph(replay, _tensors_in(own_inputs), memory)


def cuda_graph(work: Work) -> Work:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(stream):  # cuBLAS has to have met the stream before the capture
        work()
    torch.cuda.synchronize()
    if torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() > _MAX_WORKING_BYTES:
        raise NotCapturableError("it is too large to gain from one")
    # Another thread may be coding a hop.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        loss = work()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


class _Trace(TorchDispatchMode):
    """Stops at what would break a capture, which CUDA does not always recover from."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.calls: list[object] = []

    def follow(self, work: Work) -> None:
        with self:
            work()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = _tensors_in((args, kwargs))
        is_lookup = func is torch.ops.aten.index.Tensor and torch.bool not in [
            t.dtype for t in tensors
        ]
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
        devices = {tensor.device.type for tensor in tensors} | {self._device.type}
        if (waits and not is_lookup) or len(devices) > 1 or any(t.is_sparse for t in tensors):
            raise NotCapturableError(f"{func} needs the CPU")
        self.calls.append((func, _signature((args, kwargs))))
        return result


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _signature(tree: Any) -> Hashable:
    leaves, structure = tree_flatten(tree)
    about = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
    return str(structure), tuple(about)


def _addresses_of(model: nn.Module) -> object:
    loose = (
        v for module in model.modules() for v in vars(module).values() if isinstance(v, Tensor)
    )
    tensors = (*model.parameters(), *model.buffers(), *loose)
    return [(t.data_ptr(), t.stride()) if t.layout == torch.strided else id(t) for t in tensors]


def _python_state(model: nn.Module) -> object:
    attributes = (value for module in model.modules() for value in vars(module).values())
    numbers = [value for value in attributes if isinstance(value, int | float)]
    return numbers, _addresses_of(model), random.getstate(), repr(np.random.get_state())
