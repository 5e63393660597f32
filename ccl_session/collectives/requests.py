"""Tagged messages that are under way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ccl_session.backends.host.transport import Transfer, Transport
from ccl_session.collectives.context import Context
from ccl_session.collectives.journal import Call


class Request:
    """What ``isend`` and ``irecv`` return. Leave their buffer alone until it is complete."""

    def __init__(
        self,
        context: Context,
        call: Call,
        transport: Transport,
        transfer: Transfer,
        deliver: Callable[[], Any],
    ) -> None:
        self._context = context
        self._call = call
        self._transport = transport
        self._transfer: Transfer | None = transfer
        self._deliver = deliver
        self._result = None
        context.requests[self] = None

    def wait(self) -> Any:
        """Blocks until the transfer is complete. Returns ``out`` for ``irecv``."""
        if (transfer := self._transfer) is not None:
            self._transport.alarm.check()
            self._context.wait_in((self._call,), lambda: self._transport.wait([transfer]))
            self._result, self._transfer = self._deliver(), None
            self._context.requests.pop(self, None)
        return self._result

    def test(self) -> bool:
        """Moves the transfer on without blocking, and says whether it is complete."""
        if (transfer := self._transfer) is None:
            return True

        def poll() -> bool:
            while not transfer.poll():
                if not self._transport.progress():
                    return transfer.poll()
            return True

        self._transport.alarm.check()
        complete: bool = self._context.wait_in((self._call,), poll)
        if complete:
            self.wait()
        return complete
