"""Runs or starts the steps of a call, in the way that suits its tensors and the backend."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from ccl_session import Communicator, UnsupportedOpError
from ccl_session.torch import _internals
from ccl_session.torch._checkpoints import CheckpointCollectives
from ccl_session.torch._messages import HeldMessages
from ccl_session.torch._steps import Step
from ccl_session.torch._streams import Streams
from ccl_session.torch._work import CompletionThread, RequestWork, SessionWork, StreamWork


class Launcher:
    """Makes the calls of all of one rank's process groups. ``cupy`` is None on a host backend."""

    def __init__(self, cupy: ModuleType | None) -> None:
        self.is_gpu = cupy is not None
        self._streams = Streams(cupy)
        self._messages = HeldMessages(self._streams)
        #: For each communicator, the thread that runs the callbacks of its latest future.
        self._completing: dict[Communicator, CompletionThread] = {}
        #: Work that needs a wait before its outputs are complete, and a collective's communicator.
        self._unfinished: dict[SessionWork, Communicator | None] = {}
        self._queued: weakref.WeakSet[SessionWork] = weakref.WeakSet()

    def collective(
        self,
        comm: Communicator,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        plan: Callable[[], list[Step]],
        is_async: bool,
    ) -> SessionWork:
        """Make a collective call. ``plan`` may copy tensors, so it runs on the call's stream."""
        tensors = [*outputs, *inputs]
        device = _device_of(tensors)
        if _internals.is_checkpoint_thread(threading.current_thread()):
            _run(plan(), CheckpointCollectives(comm))
            return SessionWork(outputs)
        self._wait_for_callbacks(comm)
        if self.is_gpu:
            self._messages.launch()
        # A sparse tensor cannot be marked as in use on another stream.
        if device.type == "cuda" and is_async and not any(t.is_sparse for t in tensors):
            with self._streams.communication(device, tensors) as stream:
                _run(plan(), comm)
                self._queued.add(work := StreamWork(outputs, stream))
                return work
        if device.type == "cuda":
            with self._streams.current(device) as stream:
                _run(plan(), comm)
                return StreamWork(outputs, stream)
        if is_async and not (self.is_gpu and tensors):
            return self._start(comm, outputs, plan(), is_collective=True)
        _run(plan(), comm)
        return SessionWork(outputs)

    def barrier(self, comm: Communicator, is_async: bool) -> SessionWork:
        """Make a barrier. As on Gloo and NCCL, it completes the group's earlier collectives too."""
        is_saving = _internals.is_checkpoint_thread(threading.current_thread())
        earlier = [work for work, its in self._unfinished.copy().items() if its is comm]

        def finish(result: None) -> None:
            if not is_saving:
                for work in earlier:
                    work.wait()
                self._streams.wait_for_communication()

        return self.collective(comm, [], [], lambda: [Step("barrier", {}, finish)], is_async)

    def message(
        self, comm: Communicator, tensor: Tensor, plan: Callable[[], Step], tag: int
    ) -> SessionWork:
        _device_of([tensor])
        if self.is_gpu:
            return self._messages.add(comm, tensor, plan)
        step = plan()
        step.arguments["tag"] = tag
        return self._start(comm, [tensor], [step], is_collective=False)

    def finish(self) -> None:
        """Wait for all calls that have been started, and for their callbacks."""
        for comm in list(self._completing):
            self._wait_for_callbacks(comm)
        self._messages.launch()
        for work in [*self._unfinished, *self._queued]:
            work.wait()
            _forget(work)

    def abandon(self) -> None:
        """Give up the calls that have been started. The end of the failed job aborts them."""
        self._messages.abandon()
        for work in [*self._unfinished, *self._queued]:
            work.abandon()
            _forget(work)
        self._unfinished.clear()
        self._queued.clear()
        self._completing.clear()

    def _start(
        self, comm: Communicator, outputs: Sequence[Tensor], steps: list[Step], is_collective: bool
    ) -> SessionWork:
        def note_thread(thread: CompletionThread) -> None:
            if is_collective:
                self._completing[comm] = thread

        def discard(work: SessionWork) -> None:
            self._unfinished.pop(work, None)

        requests = [(getattr(comm, f"i{s.method}")(**s.arguments), s.finish) for s in steps]
        work = RequestWork(outputs, requests, discard, note_thread)
        self._unfinished[work] = comm if is_collective else None
        return work

    def _wait_for_callbacks(self, comm: Communicator) -> None:
        """Let the callbacks of the latest future make their calls first.

        A DDP hook such as PowerSGD communicates from callbacks. If those calls raced with the
        next bucket's, the ranks would make them in different orders.
        """
        thread = self._completing.get(comm)
        if thread is not None and not isinstance(threading.current_thread(), CompletionThread):
            thread.join()
            self._completing.pop(comm, None)


def _run(steps: list[Step], communicator: object) -> None:
    for step in steps:
        step.run(communicator)


def _forget(work: SessionWork) -> None:
    for tensor in work.outputs:
        _internals.forget_functional_work(tensor)


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors} or {torch.device("cpu")}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise ValueError(f"the tensors of one call must be on one device, not on {names}")
    (device,) = devices
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedOpError(f"a tensor is on {device}; move it to the CPU or to a CUDA device")
    return device
