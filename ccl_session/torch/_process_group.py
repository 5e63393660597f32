"""A ``Communicator`` as a ``torch.distributed.ProcessGroup``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from ccl_session import CommsError, Communicator, UnsupportedOpError
from ccl_session.torch import _steps
from ccl_session.torch._internals import ProcessGroupBase, is_join_notice, plain_tensor
from ccl_session.torch._launcher import Launcher
from ccl_session.torch._short_forms import with_short_form
from ccl_session.torch._steps import Step
from ccl_session.torch._work import SessionWork

Tensors = Sequence[Tensor]


def _plain(tensors: Tensors) -> list[Tensor]:
    return list(map(plain_tensor, tensors))


def _op(opts: Any) -> dist.ReduceOp:
    op: dist.ReduceOp = (opts or dist.AllreduceOptions()).reduceOp
    return op


def _is_async(opts: Any) -> bool:
    return opts is None or bool(opts.asyncOp)


class SessionProcessGroup(ProcessGroupBase):
    """The methods that torch.distributed calls, from Python and from C++, with its conventions.

    A list of tensors, or of lists of tensors, is the old form for several GPUs in one process. It
    has one entry, or none on a rank that is not the root. ``opts`` holds the call's options.
    """

    def __init__(self, communicator: Communicator, name: str, launcher: Launcher) -> None:
        devices = ["cpu", "cuda"] if launcher.is_gpu else ["cpu"]
        super().__init__(communicator.rank, communicator.size, name, devices)
        self._comm, self._launcher = communicator, launcher
        self._join_work: SessionWork | None = None

    def __repr__(self) -> str:
        return f"<ProcessGroup of {self._comm!r}>"

    @with_short_form([1], "op")
    def allreduce(self, tensors: Tensors, opts: Any) -> SessionWork:
        both, op = _plain(tensors), _op(opts)
        work = self._call(opts, both, [], lambda: [_steps.allreduce(t, op) for t in both])
        if is_join_notice(both):
            # DDP holds this work only in C++, where it would lose the methods that are in Python.
            self._join_work = work
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> SessionWork:
        return self.allreduce(tensors, opts or dist.AllreduceOptions())

    @with_short_form([1], "root", "op")
    def reduce(self, tensors: Tensors, opts: Any) -> SessionWork:
        (both,), comm, root = _plain(tensors), self._comm, opts.rootRank
        return self._call(opts, [both], [], lambda: [_steps.reduce(comm, both, _op(opts), root)])

    @with_short_form([1], "root")
    def broadcast(self, tensors: Tensors, opts: Any) -> SessionWork:
        (both,), root = _plain(tensors), opts.rootRank
        return self._call(opts, [both], [], lambda: [_steps.broadcast(self._comm, both, root)])

    @with_short_form([2, 1])
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> SessionWork:
        (outs,), (x,) = map(_plain, outputs), _plain(inputs)
        return self._call(opts, outs, [x], lambda: [_steps.allgather_list(self._comm, outs, x)])

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> SessionWork:
        by_rank, xs = list(map(_plain, outputs)), _plain(inputs)

        def plan() -> list[Step]:
            pairs = zip(zip(*by_rank, strict=True), xs, strict=True)
            return [_steps.allgather_list(self._comm, outs, x) for outs, x in pairs]

        return self._call(opts, [*chain(*by_rank)], xs, plan)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> SessionWork:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> SessionWork:
        outs, xs = _plain(outputs), _plain(inputs)
        pairs = zip(outs, xs, strict=True)
        return self._call(opts, outs, xs, lambda: [_steps.allgather(self._comm, *p) for p in pairs])

    @with_short_form([2, 1], "root")
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> SessionWork:
        outs, (x,), root = _plain([*chain(*outputs)]), _plain(inputs), opts.rootRank
        return self._call(opts, outs, [x], lambda: [_steps.gather(self._comm, outs, x, root)])

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> SessionWork:
        (out, x), comm, root = _plain([output, tensor]), self._comm, opts.rootRank
        return self._call(opts, [out], [x], lambda: [_steps.gather_single(comm, out, x, root)])

    @with_short_form([1, 2], "root")
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> SessionWork:
        (out,), xs, root = _plain(outputs), _plain([*chain(*inputs)]), opts.rootRank
        return self._call(opts, [out], xs, lambda: [_steps.scatter(self._comm, out, xs, root)])

    @with_short_form([1, 2], "op")
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> SessionWork:
        (out,), (xs,), comm, op = _plain(outputs), map(_plain, inputs), self._comm, _op(opts)
        return self._call(opts, [out], xs, lambda: [_steps.reduce_scatter_list(comm, out, xs, op)])

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> SessionWork:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> SessionWork:
        outs, xs = _plain(outputs), _plain(inputs)

        def plan() -> list[Step]:
            pairs = zip(outs, xs, strict=True)
            return [_steps.reduce_scatter(self._comm, out, x, _op(opts)) for out, x in pairs]

        return self._call(opts, outs, xs, plan)

    @with_short_form([1, 1])
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> SessionWork:
        outs, xs = _plain(outputs), _plain(inputs)
        return self._call(opts, outs, xs, lambda: [_steps.alltoall_list(self._comm, outs, xs)])

    @with_short_form([0, 0, 0, 0])
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int] | None,
        input_rows: Sequence[int] | None,
        opts: Any,
    ) -> SessionWork:
        (out, x), rows = _plain([output, tensor]), (output_rows, input_rows)
        return self._call(opts, [out], [x], lambda: [_steps.alltoall(self._comm, out, x, *rows)])

    @with_short_form([])
    def barrier(self, opts: Any) -> SessionWork:
        return self._checked_launcher().barrier(self._comm, _is_async(opts))

    def send(self, tensors: Tensors, dest: int, tag: int = 0) -> SessionWork:
        (x,), dest = _plain(tensors), self._peer(dest)
        return self._checked_launcher().message(self._comm, x, lambda: _steps.send(x, dest), tag)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> SessionWork:
        (out,), source = _plain(tensors), self._peer(source)
        return self._checked_launcher().message(
            self._comm, out, lambda: _steps.recv(out, source), tag
        )

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        raise UnsupportedOpError(
            "a tensor cannot be received from any rank, as on NCCL; pass src, or use "
            "Communicator.recv_object with ANY_SOURCE"
        )

    def _peer(self, rank: int) -> int:
        if not 0 <= rank < self._comm.size:
            raise ValueError(f"{rank} is not a rank of this group, of size {self._comm.size}")
        return rank

    def _call(
        self, opts: Any, outputs: Tensors, inputs: Tensors, plan: Callable[[], list[Step]]
    ) -> SessionWork:
        launcher = self._checked_launcher()
        return launcher.collective(self._comm, outputs, inputs, plan, _is_async(opts))

    def _checked_launcher(self) -> Launcher:
        default = dist.group.WORLD
        if isinstance(default, SessionProcessGroup) and default._launcher is not self._launcher:
            raise CommsError(
                "this process group belongs to another session, or to this one before it was "
                "recovered. Take the group in the block that uses it, not when a module is imported"
            )
        return self._launcher
