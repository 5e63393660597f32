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
        self._hooks: list[Callable[[Any, Handle], None]] = []
        self._built_at: int | None = None
        self._raft_handle: Any = None

    def raft_handle(self) -> Any:
        """Return the pylibraft handle, building a new one if the communicators were rebuilt.

        A rebuild frees the old one's communicator. Building is collective, so all ranks must call.
        """
        if self._built_at != self._handle.rebuilds:
            self._raft_handle = self._build(self._handle.blocking_native_handle())
            self._built_at = self._handle.rebuilds
        return self._raft_handle

    def add_hook(self, hook: Callable[[Any, Handle], None]) -> None:
        """Apply ``hook`` to the current RAFT handle and to each later one."""
        if hook not in self._hooks:
            hook(self.raft_handle(), self._handle)
            self._hooks.append(hook)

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
        for hook in self._hooks:
            hook(raft_handle, handle)
        return raft_handle


class RaftState(UserDict[str, Any]):
    """raft-dask's state dict. Only reading "handle" may communicate; "wid" is always local."""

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
    """Build this rank's pylibraft handle. This is a job."""
    state = state_of(handle)
    bridge = state.bridge or Bridge(handle, verbose, p2p)
    bridge.raft_handle()
    state.bridge = bridge


def probe(handle: Handle) -> tuple[bool, str | None]:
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
