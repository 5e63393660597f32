"""A rank's state as raft-dask keeps it, and the pylibraft ``Handle`` in it."""

from __future__ import annotations

import ctypes
import importlib.util
import re
import weakref
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from distributed import get_worker

from ccl_session import Comms, Handle

_STATE_KEY = "ccl_session.compat"
_REGISTRATION_KEY = "ccl_session.compat.registration"


class _NcclVariable:
    """Holds an ``ncclComm_t``. RAFT's injector takes the variable's address, not its value."""

    def __init__(self, native: int) -> None:
        self._variable = ctypes.c_void_p(native)

    def get_comm(self) -> int:
        return ctypes.addressof(self._variable)


class Bridge:
    """Keeps a pylibraft ``Handle`` on the session's blocking communicator."""

    def __init__(self, handle: Handle, verbose: bool, p2p: bool) -> None:
        self._handle = handle
        self._p2p = p2p
        self._verbose = verbose
        self._has_subcommunicators = False
        self._built_at: int | None = None
        self._raft_handle: Any = None

    def raft_handle(self) -> Any:
        """Return the pylibraft handle, building a new one if the communicators were rebuilt.

        A rebuild ends the old one's communicator. Building is collective, so all ranks must call.
        """
        if self._built_at != self._handle.rebuilds:
            self._raft_handle = self._build()
            self._built_at = self._handle.rebuilds
        return self._raft_handle

    def add_subcommunicators(self, package: str) -> None:
        """Split this and later handles as cuGraph does, if all ranks have the package."""
        if self._has_subcommunicators:
            return
        # Splitting is collective, so it is for all ranks or none.
        if self._handle.world.allreduce(int(bool(importlib.util.find_spec(package))), "min"):
            self._split(self.raft_handle())
            self._has_subcommunicators = True

    def _split(self, raft_handle: Any) -> None:
        comms = importlib.import_module("pylibcugraph.comms")
        comms.init_subcomms(raft_handle, self._handle.shape[1])

    def _build(self) -> Any:
        handle_type, utils = _load_raft()
        handle = self._handle
        # RAFT's communicator is compiled into this module, also for cuML's and cuGraph's calls.
        native = handle.blocking_native_handle(getattr(utils, "__file__", None))
        raft_handle = handle_type(n_streams=len(handle.streams))
        variable, place = _NcclVariable(native), (handle.size, handle.rank, self._verbose)
        if self._p2p:
            worker, pointers = handle.native_ucx_handles()
            endpoints = [SimpleNamespace(ucxx_endpoint=pointer) for pointer in pointers]
            utils.inject_comms_on_handle(raft_handle, variable, True, worker, endpoints, *place)
        else:
            utils.inject_comms_on_handle_coll_only(raft_handle, variable, *place)
        if self._has_subcommunicators:
            self._split(raft_handle)
        return raft_handle


class RaftState(UserDict[str, Any]):
    """raft-dask's state dict. Only reading "handle" may communicate; "wid" is always local."""

    bridge: Bridge | None = None

    def __getitem__(self, key: str) -> Any:
        if key == "handle" and self.bridge is not None:
            return self.bridge.raft_handle()
        return super().__getitem__(key)


def _new_state(handle: Handle) -> RaftState:
    return RaftState(wid=handle.rank, nworkers=handle.size, handle=handle)


def state_of(handle: Handle) -> RaftState:
    state: RaftState = handle.state.setdefault(_STATE_KEY, _new_state(handle))
    return state


class _Registration:
    """Lists a state where raft-dask looks for it, until ``Handle.state`` drops this object."""

    def __init__(self, session_id: bytes, state: RaftState) -> None:
        states = vars(get_worker()).setdefault("_raft_comm_state", {})
        states[session_id] = state
        weakref.finalize(self, _unregister, states, session_id, state).atexit = False


def _unregister(states: dict[bytes, Any], session_id: bytes, state: RaftState) -> None:
    if states.get(session_id) is state:
        del states[session_id]


def _open(handle: Handle, session_id: bytes, with_raft: bool, verbose: bool, p2p: bool) -> int:
    present = set(handle.state)  # Asking for a key that a retry has lost would be an error.
    if _STATE_KEY not in present:
        handle.state[_STATE_KEY] = _new_state(handle)
    state = state_of(handle)
    if _REGISTRATION_KEY not in present:
        handle.state[_REGISTRATION_KEY] = _Registration(session_id, state)
    if with_raft:
        bridge = state.bridge or Bridge(handle, verbose, p2p)
        bridge.raft_handle()
        # Given a session, cuGraph's initialize leaves this step out.
        bridge.add_subcommunicators("cugraph")
        state.bridge = bridge
    return len(handle.streams)


def open_on_ranks(comms: Comms, with_raft: bool, verbose: bool = False) -> int:
    """Fill each member's state, which may be repeated. Return the number of streams in a handle."""
    arguments = comms.sessionId, with_raft, verbose, comms.ucx_initialized
    return comms.options(name="raft-handle").run(_open, *arguments)[0]


def find_obstacle(comms: Comms) -> tuple[str | None, bool]:
    """Return why no pylibraft handle can be made, if so, and whether any worker has pylibraft."""
    if comms.backend != "nccl":
        return (
            f"a pylibraft Handle needs the nccl backend, but this session has {comms.backend}",
            False,
        )
    installed, problems = zip(*comms.run(_probe), strict=True)
    reasons = [
        f"on {worker}, {problem}"
        for worker, problem in zip(comms.worker_addresses, problems, strict=True)
        if problem
    ]
    message = "\n".join(["no pylibraft Handle can be made:", *reasons])
    return message if reasons else None, any(installed)


def _probe(handle: Handle) -> tuple[bool, str | None]:
    """Return whether pylibraft is installed, and why it can't be used, if so. This is a job."""
    installed = importlib.util.find_spec("pylibraft") is not None
    try:
        _load_raft()
    except (ImportError, OSError) as error:
        return installed, f"{error}; install pylibraft and raft-dask there"
    if len(copies := _loaded_nccl_libraries()) > 1:
        return installed, (
            f"RAFT and this session have loaded different copies of NCCL, {sorted(copies)}; "
            "set ccl-session.library to RAFT's, and restart the workers"
        )
    return installed, None


def _load_raft() -> tuple[Any, Any]:
    from pylibraft.common.handle import Handle as RaftHandle

    return RaftHandle, importlib.import_module("raft_dask.common.comms_utils")


def _loaded_nccl_libraries() -> set[str]:
    """Return the paths of the loaded copies of NCCL. One copy's communicator crashes another."""
    return set(re.findall(r"/.*/libnccl\.so[.\d]*", Path("/proc/self/maps").read_text()))
