"""torch.distributed's collectives as calls of a ``Communicator``.

PyTorch asks only that the numbers of elements agree, so every tensor is passed flat.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ccl_session import Communicator, ReduceOp, UnsupportedOpError
from ccl_session.torch import _internals

_OPS = {
    "SUM": ReduceOp.SUM,
    "AVG": ReduceOp.AVG,
    "PRODUCT": ReduceOp.PROD,
    "MIN": ReduceOp.MIN,
    "MAX": ReduceOp.MAX,
    "BAND": ReduceOp.BAND,
    "BOR": ReduceOp.BOR,
    "BXOR": ReduceOp.BXOR,
}


class Step(NamedTuple):
    """One call of a communicator's method, and what is left to do with its result."""

    method: str
    arguments: dict[str, Any]
    finish: Callable[[Any], None] = lambda result: None

    def run(self, communicator: object) -> None:
        self.finish(getattr(communicator, self.method)(**self.arguments))


class _Output:
    """One flat buffer for several tensors. It is a view if it can be, and otherwise a temporary."""

    def __init__(self, tensors: Sequence[Tensor], is_input: bool = False) -> None:
        first = _first_of_alike(tensors)
        self.counts = [tensor.numel() for tensor in tensors]
        self._copy_to: Sequence[Tensor] = tensors
        if len(tensors) == 1 and first.is_contiguous() and not (first.is_conj() or first.is_neg()):
            self.flat, self._copy_to = first.view(-1), ()
        else:
            self.flat = _joined(tensors) if is_input else first.new_empty(sum(self.counts))

    def finish(self, result: object = None) -> None:
        if self._copy_to:
            with torch.inference_mode():  # Only in this mode can any tensor be written to.
                for tensor, part in zip(self._copy_to, self.flat.split(self.counts), strict=True):
                    tensor.copy_(part.view(tensor.shape))

    def step(self, method: str, **arguments: Any) -> Step:
        return Step(method, {**arguments, "out": self.flat}, self.finish)


def _first_of_alike(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise UnsupportedOpError("only all_reduce takes sparse tensors; pass to_dense()")
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise TypeError(
                f"the tensors of one call must be alike, but one is {first.dtype} on "
                f"{first.device} and another {tensor.dtype} on {tensor.device}"
            )
    return first


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    first = _first_of_alike(tensors)
    return first.reshape(-1) if len(tensors) == 1 else torch.cat([t.reshape(-1) for t in tensors])


def _reduction(op: dist.ReduceOp) -> dict[str, Any]:
    name = op.op.name
    ours = ReduceOp.premul_sum(_internals.premul_factor(op)) if name == "PREMUL_SUM" else _OPS[name]
    return {"op": ours, "emulate": True}


def _require_one_for_each_rank(comm: Communicator, name: str, parts: Sequence[object]) -> None:
    if len(parts) != comm.size:
        raise ValueError(f"{name} has {len(parts)} entries, but the group has {comm.size} ranks")


def _require_elements(name: str, tensors: Sequence[Tensor], expected: int) -> None:
    for tensor in tensors:
        if tensor.numel() != expected:
            raise ValueError(f"{name} has {tensor.numel()} elements, but needs {expected}")


def allreduce(tensor: Tensor, op: dist.ReduceOp) -> Step:
    if tensor.is_sparse:
        return _sparse_allreduce(tensor, op)
    both = _Output([tensor], is_input=True)
    return both.step("allreduce", x=both.flat, **_reduction(op))


def _sparse_allreduce(tensor: Tensor, op: dist.ReduceOp) -> Step:
    """Gather each entry's indices and values as one row of bytes, and add up the duplicates."""
    if op.op.name != "SUM":
        raise UnsupportedOpError(f"sparse tensors can only be summed, not reduced by {op.op.name}")
    mine = tensor.detach().coalesce()
    parts = mine.indices().T, mine.values()
    widths = [part.shape[1:].numel() * part.element_size() for part in parts]
    rows = [_as_bytes(p).view(len(p), width) for p, width in zip(parts, widths, strict=True)]

    def finish(gathered: Tensor) -> None:
        indices, values = (
            _as_bytes(columns).view(part.dtype).view(len(gathered), *part.shape[1:])
            for columns, part in zip(gathered.split(widths, dim=1), parts, strict=True)
        )
        total = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    return Step("allgatherv", {"x": torch.cat(rows, dim=1)}, finish)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8)


def reduce(comm: Communicator, tensor: Tensor, op: dist.ReduceOp, root: int) -> Step:
    if comm.rank != root:
        return Step("reduce", {"x": _joined([tensor]), "root": root, **_reduction(op)})
    both = _Output([tensor], is_input=True)
    return both.step("reduce", x=both.flat, root=root, **_reduction(op))


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> Step:
    both = _Output([tensor], is_input=comm.rank == root)
    return both.step("broadcast", x=both.flat, root=root)


def allgather(comm: Communicator, output: Tensor, tensor: Tensor) -> Step:
    _require_elements("the output", [output], comm.size * tensor.numel())
    return _Output([output]).step("allgather", x=_joined([tensor]))


def allgather_list(comm: Communicator, outputs: Sequence[Tensor], tensor: Tensor) -> Step:
    _require_one_for_each_rank(comm, "tensor_list", outputs)
    _require_elements(f"tensor_list[{comm.rank}]", [outputs[comm.rank]], tensor.numel())
    out = _Output(outputs)
    if len(set(out.counts)) == 1:
        return out.step("allgather", x=_joined([tensor]))
    return out.step("allgatherv", x=_joined([tensor]), counts=out.counts)


def gather(comm: Communicator, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> Step:
    if comm.rank != root:
        return Step("gather", {"x": _joined([tensor]), "root": root})
    _require_one_for_each_rank(comm, "gather_list", outputs)
    _require_elements("a tensor of gather_list", outputs, tensor.numel())
    return _Output(outputs).step("gather", x=_joined([tensor]), root=root)


def gather_single(comm: Communicator, output: Tensor, tensor: Tensor, root: int) -> Step:
    if comm.rank != root:
        return gather(comm, [], tensor, root)
    _require_elements("gather_tensor", [output], comm.size * tensor.numel())
    return _Output([output]).step("gather", x=_joined([tensor]), root=root)


def scatter(comm: Communicator, output: Tensor, tensors: Sequence[Tensor], root: int) -> Step:
    if comm.rank != root:
        return _Output([output]).step("scatter", x=None, root=root)
    _require_one_for_each_rank(comm, "scatter_list", tensors)
    _require_elements("a tensor of scatter_list", tensors, output.numel())
    return _Output([output]).step("scatter", x=_joined(tensors), root=root)


def reduce_scatter(comm: Communicator, output: Tensor, tensor: Tensor, op: dist.ReduceOp) -> Step:
    _require_elements("the input", [tensor], comm.size * output.numel())
    return _Output([output]).step("reduce_scatter", x=_joined([tensor]), **_reduction(op))


def reduce_scatter_list(
    comm: Communicator, output: Tensor, tensors: Sequence[Tensor], op: dist.ReduceOp
) -> Step:
    _require_one_for_each_rank(comm, "input_list", tensors)
    _require_elements(f"input_list[{comm.rank}]", [tensors[comm.rank]], output.numel())
    counts = [tensor.numel() for tensor in tensors]
    if len(set(counts)) == 1:
        return reduce_scatter(comm, output, _joined(tensors), op)
    out = _Output([output])
    return out.step("reduce_scatterv", x=_joined(tensors), counts=counts, **_reduction(op))


def alltoall(
    comm: Communicator,
    output: Tensor,
    tensor: Tensor,
    output_rows: Sequence[int] | None,
    input_rows: Sequence[int] | None,
) -> Step:
    sent = _split_counts(comm, "input", tensor, input_rows)
    received = _split_counts(comm, "output", output, output_rows)
    if output_rows or input_rows:
        return _alltoallv(_Output([output]), received, _joined([tensor]), sent)
    _require_elements("the output", [output], tensor.numel())
    return _Output([output]).step("alltoall", x=_joined([tensor]))


def alltoall_list(comm: Communicator, outputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Step:
    _require_one_for_each_rank(comm, "output_tensor_list", outputs)
    _require_one_for_each_rank(comm, "input_tensor_list", tensors)
    out = _Output(outputs)
    return _alltoallv(out, out.counts, _joined(tensors), [tensor.numel() for tensor in tensors])


def _split_counts(
    comm: Communicator, name: str, tensor: Tensor, rows: Sequence[int] | None
) -> list[int]:
    """Return the number of elements for each rank. Without ``rows``, they share equally."""
    if not rows:
        if len(tensor) % comm.size:
            raise ValueError(
                f"the {name} has {len(tensor)} rows, which {comm.size} ranks cannot share "
                f"equally; pass {name}_split_sizes"
            )
        rows = [len(tensor) // comm.size] * comm.size
    _require_one_for_each_rank(comm, f"{name}_split_sizes", rows)
    if sum(rows) != len(tensor):
        raise ValueError(
            f"{name}_split_sizes add up to {sum(rows)}, but the {name} has {len(tensor)} rows"
        )
    return [count * tensor.shape[1:].numel() for count in rows]


def _alltoallv(out: _Output, expected: list[int], flat: Tensor, counts: list[int]) -> Step:
    def finish(result: tuple[Tensor, list[int]]) -> None:
        if result[1] != expected:
            raise ValueError(
                f"the ranks sent {result[1]} elements, but the output expects {expected}"
            )
        out.finish()

    return Step("alltoallv", {"x": flat, "counts": counts, "out": out.flat}, finish)


def send(tensor: Tensor, dest: int) -> Step:
    return Step("send", {"x": _joined([tensor]), "dest": dest})


def recv(tensor: Tensor, source: int) -> Step:
    return _Output([tensor]).step("recv", source=source)


def sendrecv(sending: Step, receiving: Step) -> Step:
    return Step("sendrecv", sending.arguments | receiving.arguments, receiving.finish)
