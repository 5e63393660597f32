"""All that this package uses of PyTorch's private interfaces."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor

BACKEND_NAME = "ccl_session"
#: The name that PyTorch gives to the default group.
WORLD_NAME = "0"
#: The modules whose functions have ``group.WORLD`` as a default argument.
_BINDING_MODULES = (
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.nn.functional",
    "torch.distributed.optim.zero_redundancy_optimizer",
)


class ProcessGroupBase(dist.ProcessGroup):
    """A process group that has no C++ backend, from which PyTorch would get these properties.

    It also maps the names that PyTorch 2.11 calls to those of 2.13, which the subclass defines.
    """

    def __init__(self, rank: int, size: int, name: str, device_types: list[str]) -> None:
        super().__init__(rank, size)
        self._name, self._devices = name, list(map(torch.device, device_types))

    @property
    def group_name(self) -> str:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices

    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    def getGroupName(self) -> str:
        return self._name

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def _allgather_base(self, *args: Any) -> Any:
        return self.all_gather_single(*args)

    def allgather_into_tensor_coalesced(self, *args: Any) -> Any:
        return self.all_gather_single_coalesced(*args)

    def _reduce_scatter_base(self, *args: Any) -> Any:
        return self.reduce_scatter_single(*args)

    def reduce_scatter_tensor_coalesced(self, *args: Any) -> Any:
        return self.reduce_scatter_single_coalesced(*args)

    def alltoall_base(self, *args: Any) -> Any:
        return self.all_to_all_single(*args)


def premul_factor(op: dist.ReduceOp) -> float:
    return float(op.__getstate__()[1])


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor that has memory of its own, and that autograd does not track."""
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"a collective needs plain tensors, not a {type(tensor).__name__}; "
            "for a DTensor, pass its to_local() or use redistribute"
        )
    # A detached sparse tensor would not pass new entries on to the original.
    return tensor if tensor.is_sparse else tensor.detach()


def forget_functional_work(tensor: torch.Tensor) -> None:
    """Remove the tensor's work from the global table of the functional collectives.

    Only waiting does that, so the work must be complete or have failed.
    """
    with suppress(Exception):
        torch.ops._c10d_functional.wait_tensor(tensor)


def is_checkpoint_thread(thread: threading.Thread) -> bool:
    """Return whether ``async_save`` writes in this thread, which ends with its one save."""
    return thread.name.startswith("AsyncCheckpointExecutor")


def is_join_notice(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether this allreduce is the one by which ``join()`` counts the ranks that go on."""
    if len(tensors) != 1 or tensors[0].numel() != 1:
        return False
    callers = islice(traceback.walk_stack(inspect.currentframe()), 10)
    return any(frame.f_code.co_name == "notify_join_context" for frame, _ in callers)


def register_name(group: dist.ProcessGroup) -> None:
    """Let meshes and functional collectives find the group by its own ``group_name``."""
    c10d._unregister_process_group(group.group_name)
    c10d._register_process_group(group.group_name, group)


def unbind_default_arguments(world: dist.ProcessGroup) -> None:
    """Reset the defaults that took this group, because their module was imported inside a block.

    They become None, as after an earlier import, which stands for the default group of the moment.
    """
    for name in sys.modules.keys() & _BINDING_MODULES:
        for member in list(vars(sys.modules[name]).values()):
            function = inspect.unwrap(member.__init__ if inspect.isclass(member) else member)
            if inspect.isfunction(function) and (defaults := function.__defaults__):
                function.__defaults__ = tuple(None if d is world else d for d in defaults)


@contextmanager
def registered_backend(create: Callable[[list[int], Any], dist.ProcessGroup]) -> Iterator[None]:
    """Register ``create(ranks, pg_options)`` as the backend, for as long as the block lasts."""
    dist.Backend.register_backend(
        BACKEND_NAME,
        lambda given, options: create(list(given.global_ranks_in_group), options),
        extended_api=True,
        devices=["cpu", "cuda"],
    )
    try:
        yield
    finally:
        # While any backend is registered, PyTorch sets up "cpu:gloo" groups differently.
        del dist.Backend._plugins[BACKEND_NAME.upper()]
        del dist.Backend.backend_type_map[BACKEND_NAME]
        del dist.Backend.backend_capability[BACKEND_NAME]
        dist.Backend.backend_list.remove(BACKEND_NAME)
        delattr(dist.Backend, BACKEND_NAME.upper())


@contextmanager
def fresh_dtensor_state() -> Iterator[None]:
    """Keep what DTensor remembers of meshes from crossing the block's start and end.

    Its caches take two meshes of one shape for the same, though a worker may have another rank in
    the second. An operation would then compute the wrong shard, without an error.
    """
    tracker = _reset_dtensor(None)
    try:
        yield
    finally:
        _reset_dtensor(tracker)


def _reset_dtensor(rng_tracker: Any) -> Any:
    """Clear the caches, and exchange the tracker of random state."""
    if "torch.distributed.tensor" not in sys.modules:
        return None
    from torch.distributed.tensor import _random, _redistribute

    _redistribute._gen_transform_infos.cache_clear()
    _redistribute._planner_cache.clear()
    _clear_thread_caches()
    if torch.cuda.is_initialized():
        _in_autograd_thread(_clear_thread_caches)
    previous, _random._rng_tracker = _random._rng_tracker, rng_tracker
    return previous


def _clear_thread_caches() -> None:
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_clear()
    torch._C._clear_DTensor_sharding_propagator_cache()


def _in_autograd_thread(function: Callable[[], None]) -> None:
    """Call the function in the thread that runs the current GPU's backward passes."""
    # Empty tensors need no kernel and no memory, so this works while the GPU waits for a peer.
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty(0, device="cuda", requires_grad=True)
        view = leaf.view(0)
        view.register_hook(lambda _: function())
        torch.autograd.grad(view, leaf, torch.empty_like(view))
