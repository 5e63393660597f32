"""The ``Work`` that each call returns, and its future."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ccl_session import CommsError, CommsTimeoutError, Request
from ccl_session.torch._streams import using_stream

_POLL_SECONDS = 0.001
#: A thread costs more than a call of few elements, so such a call first gets this long to complete.
_FEW_ELEMENTS, _GRACE_SECONDS = 1 << 18, 0.001


class SessionWork(dist.Work):
    """A call that is complete. Subclasses are for calls that may not be."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.outputs = list(outputs)
        self.error: Exception | None = None
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._poll(timeout.total_seconds())
        self._raise_error()
        self._wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        self._raise_error()
        return self._test()

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Exception | None:
        return self.error

    def result(self) -> list[Tensor]:
        self._raise_error()
        return self.outputs

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._raise_error()
            self._future = self._make_future()
        return self._future

    def abandon(self) -> None:
        """Make later waits raise, and not wait for ranks that may never make the call."""
        self.error = self.error or CommsError("the block that started this call has failed")

    def _wait(self) -> None:
        pass

    def _test(self) -> bool:
        return True

    def _make_future(self) -> Future[list[Tensor]]:
        """Return a complete future. With GPU tensors, its users wait for the current stream."""
        self._wait()
        future = self._new_future()
        future.set_result(self.outputs)
        return future

    def _new_future(self) -> Future[list[Tensor]]:
        return Future(devices=list({tensor.device for tensor in self.outputs if tensor.is_cuda}))

    def _raise_error(self) -> None:
        if self.error is not None:
            raise self.error

    def _poll(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_completed():
            if time.monotonic() > deadline:
                raise CommsTimeoutError(f"the call was not complete after {seconds:g} s")
            time.sleep(_POLL_SECONDS)


class StreamWork(SessionWork):
    """A call that has just been queued on a CUDA stream."""

    def __init__(self, outputs: Sequence[Tensor], stream: torch.cuda.Stream) -> None:
        super().__init__(outputs)
        self._stream, self._event = stream, stream.record_event()

    def _wait(self) -> None:
        torch.cuda.current_stream(self._stream.device_index).wait_event(self._event)

    def _test(self) -> bool:
        return bool(self._event.query())

    def _make_future(self) -> Future[list[Tensor]]:
        # On the call's own stream, so that the caller's stream goes on computing.
        with using_stream(self._stream):
            return super()._make_future()


class CompletionThread(threading.Thread):
    """Waits for one call, and completes its future, which runs the future's callbacks."""


class RequestWork(SessionWork):
    """Calls that were started as requests, each with a function that finishes it.

    ``on_finished`` is given the work, and ``on_thread`` the thread that completes its future.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor],
        requests: list[tuple[Request, Callable[[Any], None]]],
        on_finished: Callable[[SessionWork], None],
        on_thread: Callable[[CompletionThread], None] = lambda thread: None,
    ) -> None:
        super().__init__(outputs)
        self._requests, self._on_finished, self._on_thread = requests, on_finished, on_thread
        self._finishing = threading.Lock()

    def _wait(self) -> None:
        requests = self._requests
        try:
            results = [request.wait() for request, _ in requests]
            with self._finishing:
                if self._requests:
                    for (_, finish), result in zip(requests, results, strict=True):
                        finish(result)
                    self._requests = []
        except Exception as error:
            self.error = error
            raise
        finally:
            self._on_finished(self)

    def _test(self) -> bool:
        if not all(request.test() for request, _ in self._requests):
            return False
        self._wait()
        return True

    def _make_future(self) -> Future[list[Tensor]]:
        if isinstance(threading.current_thread(), CompletionThread) or self._completes_soon():
            return super()._make_future()
        outcome = self._new_future()
        # C++ code, such as DDP's, would take what set_exception stores for a result, and crash.
        # It does see an error that a callback raises.
        future: Future[list[Tensor]] = outcome.then(lambda _: self.result())
        thread = CompletionThread(target=self._complete, args=(outcome,), daemon=True)
        thread.start()
        self._on_thread(thread)
        return future

    def _completes_soon(self) -> bool:
        if sum(tensor.numel() for tensor in self.outputs) > _FEW_ELEMENTS:
            return False
        deadline = time.monotonic() + _GRACE_SECONDS
        while not self._test():
            if time.monotonic() > deadline:
                return False
            time.sleep(0)  # Some calls need the GIL between their rounds.
        return True

    def _complete(self, outcome: Future[list[Tensor]]) -> None:
        with suppress(Exception):  # The error is kept, and result() raises it.
            self._wait()
        outcome.set_result(self.outputs)
