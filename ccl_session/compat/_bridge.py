"""A rank's state as raft-dask keeps it, and the pylibraft ``Handle`` in it. Runs on workers."""

from __future__ import annotations

import ctypes
import importlib.util
import re
from collections import UserDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ccl_session import Handle

_STATE_KEY = "ccl_session.compat"


class _NcclVariable:
    """RAFT's injector wants the address of an ``ncclComm_t`` variable, not its value."""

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
        self._additions: list[Callable[[Any, Handle], None]] = []
        self._built_at: int | None = None
        self._raft_handle: Any = None

    def raft_handle(self) -> Any:
        """A rebuild frees the communicator, so the next use makes a new one, on all ranks."""
        if self._built_at != self._handle.rebuilds:
            self._raft_handle = self._build(self._handle.blocking_native_handle())
            self._built_at = self._handle.rebuilds
        return self._raft_handle

    def add(self, addition: Callable[[Any, Handle], None]) -> None:
        """Applies it to the present RAFT handle and to each later one."""
        if addition not in self._additions:
            addition(self.raft_handle(), self._handle)
            self._additions.append(addition)

    def _build(self, native: int) -> Any:
        handle_type, utils = _load_raft()
        handle = self._handle
        raft_handle = handle_type(n_streams=len(handle.streams))
        variable, place = _NcclVariable(native), (handle.size, handle.rank, self._verbose)
        if self._p2p:
            worker, pointers = handle.native_ucx_handles()
            endpoints = [SimpleNamespace(ucxx_endpoint=pointer) for pointer in pointers]
            utils.inject_comms_on_handle(raft_handle, variable, True, worker, endpoints, *place)
        else:
            utils.inject_comms_on_handle_coll_only(raft_handle, variable, *place)
        for addition in self._additions:
            addition(raft_handle, handle)
        return raft_handle


class RaftState(UserDict[str, Any]):
    """Only reading "handle" may communicate, so one rank can always ask for "wid" by itself."""

    bridge: Bridge | None = None

    def __getitem__(self, key: str) -> Any:
        if key == "handle" and self.bridge is not None:
            return self.bridge.raft_handle()
        return super().__getitem__(key)


def state_of(handle: Handle) -> RaftState:
    fresh = RaftState(wid=handle.rank, nworkers=handle.size, handle=handle)
    state: RaftState = handle.state.setdefault(_STATE_KEY, fresh)
    return state


def open_bridge(handle: Handle, verbose: bool, p2p: bool) -> None:
    """A job."""
    state = state_of(handle)
    bridge = state.bridge or Bridge(handle, verbose, p2p)
    bridge.raft_handle()
    state.bridge = bridge


def survey(handle: Handle) -> tuple[bool, str | None]:
    """A job: whether pylibraft is installed, and what keeps the bridge from working."""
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
    """A communicator of one copy would crash the other."""
    return set(re.findall(r"/.*/libnccl\.so[.\d]*", Path("/proc/self/maps").read_text()))
