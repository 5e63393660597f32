"""Lends a blocking communicator to a shared library, such as RAFT's, and supervises its calls.

RAFT keeps its communicator between jobs, splits others from it, and aborts them on an error. NCCL
reports none of that, and any use of a freed communicator may crash. So the library gets a *proxy*,
an address that is never reused, and its calls of NCCL come here first.

Each call waits here for its kernels. cuGraph keeps the GIL while it waits for the GPU, so if a
kernel were stuck then, no thread of this process could stop it.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p
from typing import Any, NamedTuple

from ccl_session.backends.ccl.binding import INVALID_USAGE, REQUIRED, SUCCESS, Library
from ccl_session.backends.ccl.driver import Driver
from ccl_session.backends.ccl.linking import redirect_imports
from ccl_session.backends.ccl.native_comm import NativeComm
from ccl_session.backends.pacing import pause
from ccl_session.backends.work import clock
from ccl_session.errors import CommsError

#: Their last two arguments are the communicator and the stream.
_OPERATIONS = (
    *("ncclAllReduce", "ncclReduce", "ncclReduceScatter"),
    *("ncclBroadcast", "ncclAllGather", "ncclSend", "ncclRecv"),
)
#: A proxy points to zeros, which NCCL's own check refuses in a function that is not redirected.
_PROXY_BYTES = 64
_NOT_READY = 600  # In CUDA and HIP.
_DEFAULT_STREAMS = 0, 1  # The null and the legacy stream.


class _Proxy(NamedTuple):
    loan: weakref.ref[Loan]
    comm: NativeComm
    memory: Any


#: By address. Entries stay for good, because the library may keep a proxy for any time.
_proxies: dict[int, _Proxy] = {}


class _Operation(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    comm: NativeComm
    stream: int | None


class Loan:
    """The communicators that one rank has lent. They belong to its driver like all others."""

    def __init__(self, driver: Driver, cupy: Any) -> None:
        self._driver, self._runtime = driver, cupy.cuda.runtime
        self._signal = driver.launcher.abort_signal
        self._addresses: dict[NativeComm, int] = {}

    def lend(self, comm: NativeComm, path: str) -> int | None:
        """Return the proxy of ``comm``, or None if ``path`` does not call the driver's library."""
        hooks = _hooks_for(self._driver.library)
        return self._proxy_of(comm) if redirect_imports(path, hooks.replacements) else None

    def _proxy_of(self, comm: NativeComm) -> int:
        if comm not in self._addresses:
            memory = ctypes.create_string_buffer(_PROXY_BYTES)
            self._addresses[comm] = address = ctypes.addressof(memory)
            _proxies[address] = _Proxy(weakref.ref(self), comm, memory)
        return self._addresses[comm]

    def supervise(self, comms: Sequence[NativeComm], action: Callable[[], object]) -> int:
        """Do what the library has asked for, and return its status. A failure aborts the rank."""
        try:
            with self._driver.lent_call(comms):
                action()
        except BaseException as error:
            self._signal.set(error)
            # The library will free its buffers next, which waits for any stuck kernel.
            self._driver.stop_and_wait()
            return INVALID_USAGE
        return SUCCESS

    def launch(self, hooks: _Hooks, operations: Sequence[_Operation]) -> None:
        """Make the operations as one group, and wait until they have completed."""
        library, statuses = self._driver.library, []
        hooks.real["ncclGroupStart"]()
        for name, arguments, comm, stream in operations:
            statuses.append(hooks.real[name](*arguments, comm.handle, stream))
        statuses.append(hooks.real["ncclGroupEnd"]())
        for status in statuses:
            library.check(status, "a call by native code")
        comms, started = {operation.comm for operation in operations}, clock()
        for stream in {operation.stream or 0 for operation in operations}:
            while not self._is_idle(stream):
                self._signal.check()
                for comm in comms:
                    self._driver.launcher.check_state(comm)
                pause(clock() - started)

    def split(self, hooks: _Hooks, parent: NativeComm, *arguments: Any) -> None:
        color, key, out, config = arguments
        # The driver needs the size only to know whether a call may wait for peers.
        child = self._driver.adopt(NativeComm(parent.size, True))
        variable = ctypes.addressof(child.variable)
        status = hooks.real["ncclCommSplit"](parent.handle, color, key, variable, config)
        self._driver.library.check(status, "a split by native code")
        child.is_ready = True
        c_void_p.from_address(out).value = child.handle and self._proxy_of(child)

    def query(self, hooks: _Hooks, comm: NativeComm, name: str, out: int) -> None:
        library = self._driver.library
        library.check(hooks.real[name](comm.handle, out), name)
        if name == "ncclCommGetAsyncError":
            library.check(c_int.from_address(out).value, "a call by native code")

    def abort(self, hooks: _Hooks, comm: NativeComm) -> None:
        raise CommsError("native code has aborted its communicator")

    def _is_idle(self, stream: int) -> bool:
        can_capture = stream not in _DEFAULT_STREAMS and not self._runtime.is_hip
        if can_capture and self._runtime.streamIsCapturing(stream):
            return True  # Nothing runs yet, and a query would end the capture.
        status = self._runtime.streamQuery(stream)
        if status not in (0, _NOT_READY):
            raise CommsError(f"the GPU failed with runtime error {status} in a call by native code")
        return not status


class _OpenGroup(threading.local):
    """A thread's operations on proxies are held back, so that each group is one supervised call."""

    def __init__(self) -> None:
        self.depth = 0
        self.operations: list[tuple[_Proxy, _Operation]] = []


class _Hooks:
    """The functions that replace those of one copy of NCCL. Other communicators pass through."""

    def __init__(self, library: Library) -> None:
        #: NCCL's own functions. All their arguments are integers or pointers.
        self.real: dict[str, Any] = {}
        self.replacements: dict[int, int] = {}
        self._library, self._group = library, _OpenGroup()
        for name in _OPERATIONS:
            self._add(name, len(REQUIRED[name]), functools.partial(self._operate, name))
        self._add("ncclGroupStart", 0, self._start_group)
        self._add("ncclGroupEnd", 0, self._end_group)
        self._add("ncclCommDestroy", 1, self._destroy)
        self._add_method("ncclCommSplit", 5, Loan.split)
        self._add_method("ncclCommAbort", 1, Loan.abort)
        for name in ("ncclCommCount", "ncclCommUserRank", "ncclCommGetAsyncError"):
            self._add_method(name, 2, Loan.query, name)

    def _add(self, name: str, arity: int, function: Callable[..., int]) -> None:
        if not self._library.has(name):
            return
        prototype = ctypes.CFUNCTYPE(c_int, *[c_void_p] * arity)
        address, hook = _address_of(getattr(self._library.api, name)), prototype(function)
        # A C++ destructor may still call it while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(hook))
        self.real[name], self.replacements[address] = prototype(address), _address_of(hook)

    def _add_method(self, name: str, arity: int, method: Callable[..., None], *first: str) -> None:
        """Hook a function whose first argument is the communicator."""

        def hook(address: int, *arguments: Any) -> int:
            if (proxy := _proxies.get(address)) is None:
                return int(self.real[name](address, *arguments))
            if (loan := proxy.loan()) is None:
                return INVALID_USAGE
            action = functools.partial(method, loan, self, proxy.comm, *first, *arguments)
            return loan.supervise([proxy.comm], action)

        self._add(name, arity, hook)

    def _destroy(self, address: int) -> int:
        # It would wait for peers that may be gone. The driver frees it with the others.
        return SUCCESS if address in _proxies else int(self.real["ncclCommDestroy"](address))

    def _operate(self, name: str, *arguments: Any) -> int:
        *first, address, stream = arguments
        if (proxy := _proxies.get(address)) is None:
            return int(self.real[name](*arguments))
        self._group.operations.append((proxy, _Operation(name, tuple(first), proxy.comm, stream)))
        return SUCCESS if self._group.depth else self._launch()

    def _start_group(self) -> int:
        self._group.depth += 1
        return int(self.real["ncclGroupStart"]())

    def _end_group(self) -> int:
        self._group.depth = max(self._group.depth - 1, 0)
        status = int(self.real["ncclGroupEnd"]())
        return status if self._group.depth else self._launch() or status

    def _launch(self) -> int:
        held, self._group.operations = self._group.operations, []
        if not held:
            return SUCCESS
        loan, *others = {proxy.loan() for proxy, _ in held}
        if loan is None or others:
            return INVALID_USAGE
        operations = [operation for _, operation in held]
        comms = list({operation.comm for operation in operations})
        return loan.supervise(comms, functools.partial(loan.launch, self, operations))


#: By the address of one function, as a copy of NCCL may be loaded under several names.
_hooks: dict[int, _Hooks] = {}


def _hooks_for(library: Library) -> _Hooks:
    key = _address_of(library.api.ncclCommAbort)
    return _hooks.get(key) or _hooks.setdefault(key, _Hooks(library))


def _address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
