"""Sets up PyTorch's default group, and chooses the communicator for each of its groups."""

from __future__ import annotations

import hashlib
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ccl_session import (
    BackendUnavailableError,
    CommsError,
    Communicator,
    Handle,
    UnsupportedOpError,
)
from ccl_session.torch import _internals
from ccl_session.torch._launcher import Launcher
from ccl_session.torch._process_group import SessionProcessGroup

_STATE_KEY = "ccl_session.torch"
#: Held while a block is open, because a process has only one default group.
_default_group_lock = threading.Lock()


class _NoStore(dist.Store):
    """Refuses the backends that meet through a store, which would otherwise wait for ever."""

    def _refuse(self, *args: object) -> NoReturn:
        raise UnsupportedOpError(
            "a session has no store, through which a Gloo or NCCL group could connect; call "
            "new_group without backend=, and the group takes both CPU and CUDA tensors"
        )

    set = get = add = wait = check = compare_set = _refuse


class _Groups:
    """One rank's process groups.

    They stay in the handle's state, so that a model which holds them works in later jobs.
    """

    def __init__(self, handle: Handle) -> None:
        self.launcher = Launcher(handle.xp if handle.backend in ("nccl", "rccl") else None)
        self.store = _NoStore()
        self.world = SessionProcessGroup(handle.world, _internals.WORLD_NAME, self.launcher)
        self.axes = {name: self._wrap(comm, f"axis {name}") for name, comm in handle.axes.items()}
        self._world = handle.world
        built = dict.fromkeys([*handle.axes.values(), handle.row, handle.col])
        # A new group of all ranks is how programs ask for a private channel, so it shares nothing.
        self._reusable = [comm for comm in built if comm.size < handle.size]
        #: For each list of ranks, how many groups the open block has asked for.
        self.requested: Counter[tuple[int, ...]] = Counter()

    @property
    def is_default(self) -> bool:
        return dist.group.WORLD is self.world

    def create(self, ranks: list[int], options: object) -> SessionProcessGroup:
        """Return the group for ``new_group``, or the existing one that ``options`` is."""
        group = options if isinstance(options, SessionProcessGroup) else self._new_group(ranks)
        if group is not self.world:
            _internals.register_name(group)
        return group

    def _new_group(self, ranks: list[int]) -> SessionProcessGroup:
        number = self.requested[tuple(ranks)]
        existing = [comm for comm in self._reusable if comm.ranks == ranks]
        if number < len(existing):
            comm = existing[number]
        else:
            comm = self._world.group(ranks)
            if number > len(existing):
                comm = comm.dup(f"torch {number}")
        self.requested[tuple(ranks)] += 1
        return self._wrap(comm, f"group {number}")

    def _wrap(self, comm: Communicator, role: str) -> SessionProcessGroup:
        # A mesh finds its groups by name. PyTorch's names are serial numbers, by which a mesh from
        # an earlier block would find the wrong ranks.
        digest = hashlib.sha256(repr((role, comm.ranks)).encode()).hexdigest()[:16]
        return SessionProcessGroup(comm, f"ccl_session_{digest}", self.launcher)


def _groups_of(handle: Handle) -> _Groups:
    if _STATE_KEY not in set(handle.state):  # Asking for a key that a retry has lost is an error.
        handle.state[_STATE_KEY] = _Groups(handle)
    groups: _Groups = handle.state[_STATE_KEY]
    return groups


@contextmanager
def process_group(handle: Handle) -> Iterator[dist.ProcessGroup]:
    groups = _groups_of(handle)
    if groups.is_default:
        yield groups.world
        return
    with ExitStack() as stack:
        if dist.is_initialized() or not _default_group_lock.acquire(blocking=False):
            raise CommsError(
                "this process already has a default process group, and can have only one. Call "
                "destroy_process_group first if you made it, and give each worker a process of "
                "its own if they are threads"
            )
        stack.callback(_default_group_lock.release)
        if groups.launcher.is_gpu and torch.cuda.is_available():
            stack.enter_context(torch.cuda.device(handle.xp.cuda.Device().id))
        stack.enter_context(_internals.fresh_dtensor_state())
        stack.enter_context(_as_default(groups, handle))
        earlier_threads = threading.enumerate()
        try:
            yield groups.world
            groups.launcher.finish()
            for thread in threading.enumerate():
                if _internals.is_checkpoint_thread(thread) and thread not in earlier_threads:
                    thread.join()  # Without the default group, its save would break off.
        except BaseException:
            groups.launcher.abandon()
            raise


@contextmanager
def _as_default(groups: _Groups, handle: Handle) -> Iterator[None]:
    groups.requested.clear()
    excepthook = sys.excepthook  # PyTorch wraps it each time, and never unwraps it.
    with _internals.registered_backend(groups.create):
        try:
            dist.init_process_group(
                _internals.BACKEND_NAME,
                store=groups.store,
                rank=handle.rank,
                world_size=handle.size,
                pg_options=groups.world,
            )
            for name, comm in handle.axes.items():
                # A local group takes no serial number, so the program's own are numbered as usual.
                dist.new_group(
                    comm.ranks, pg_options=groups.axes[name], use_local_synchronization=True
                )
            yield
        finally:
            sys.excepthook = excepthook
            _internals.unbind_default_arguments(groups.world)
            if groups.is_default:  # The program may have destroyed it, as scripts do at their end.
                dist.destroy_process_group()


def device_mesh(handle: Handle, device_type: str | None) -> DeviceMesh:
    groups = _groups_of(handle)
    if not groups.is_default:
        raise CommsError("device_mesh must be called inside 'with process_group(handle):'")
    if device_type is None:
        device_type = "cuda" if groups.launcher.is_gpu else "cpu"
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"device_type must be 'cpu' or 'cuda', not {device_type!r}")
    if device_type == "cuda" and not torch.cuda.is_available():
        raise BackendUnavailableError(
            f"PyTorch {torch.__version__} finds no GPU; install a build for this GPU, or pass "
            "device_type='cpu'"
        )
    shape = [group.size() for group in groups.axes.values()]
    ranks = torch.arange(handle.size, device="cpu").reshape(shape)
    return DeviceMesh.from_group(
        list(groups.axes.values()), device_type, ranks, mesh_dim_names=tuple(groups.axes)
    )
