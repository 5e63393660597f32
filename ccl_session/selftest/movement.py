"""The suite's calls that only move data, which must keep every bit."""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session.collectives.dtypes import DType
from ccl_session.selftest.checker import Checker, rank_slice


def check_movement(checker: Checker, dtype: DType) -> None:
    comm, counts, keywords = checker.comm, checker.counts, checker.keywords(dtype)
    rank, size, evenly = comm.rank, comm.size, [2] * comm.size
    shape = size, max(2 * size, sum(counts)), checker.width
    name = dtype.name
    bits = checker.random(name).integers(0, 256, (*shape, dtype.itemsize), np.uint8)
    inputs = bits[..., 0] < 128 if dtype.kind == "b" else bits.view(dtype)[..., 0]
    x = checker.wrap(inputs[rank])

    def compare(call: str, result: Any, expected: Any) -> None:
        checker.compare(f"{call} of {name}", result, x, expected)

    def zeros_like(like: Any) -> Any:
        return checker.wrap(np.zeros_like(like))

    all_rows = np.concatenate(inputs)
    some_rows = np.concatenate([rows[:count] for rows, count in zip(inputs, counts, strict=True)])
    mine = x[: counts[rank]]
    compare("allgather", comm.allgather(x, **keywords), all_rows)
    compare("allgatherv", comm.allgatherv(mine, **keywords), some_rows)
    compare("allgatherv with counts", comm.allgatherv(mine, counts, **keywords), some_rows)

    for root in checker.roots():
        at_root, theirs = rank == root, inputs[root]
        compare(
            f"broadcast from {root}",
            comm.broadcast(x if at_root else None, root, **keywords),
            theirs,
        )
        out = zeros_like(theirs)
        comm.broadcast(x, root, out=out, **keywords)
        compare(f"broadcast from {root} into out", out, theirs)
        result = comm.scatter(x[: 2 * size] if at_root else None, root, **keywords)
        compare(f"scatter from {root}", result, rank_slice(theirs, evenly, rank))
        expected = rank_slice(theirs, counts, rank)
        result = comm.scatterv(x[: sum(counts)], counts, root, out=zeros_like(expected), **keywords)
        compare(f"scatterv from {root}", result, expected)
        compare(
            f"gather to {root}", comm.gather(x, root, **keywords), all_rows if at_root else None
        )
        result = comm.gatherv(mine, root=root, **keywords)
        compare(f"gatherv to {root}", result, some_rows if at_root else None)
        result = comm.gatherv(mine, counts if at_root else None, root, **keywords)
        compare(f"gatherv to {root} with counts there", result, some_rows if at_root else None)

    expected = np.concatenate([rank_slice(rows, evenly, rank) for rows in inputs])
    compare("alltoall", comm.alltoall(x[: 2 * size], **keywords), expected)
    table = [counts[sender:] + counts[:sender] for sender in range(size)]
    result, received = comm.alltoallv(x[: sum(counts)], table[rank], **keywords)
    expected = np.concatenate(
        [rank_slice(inputs[sender], table[sender], rank) for sender in range(size)]
    )
    compare("alltoallv", result, expected)
    checker.check_equal("alltoallv's counts", received, [sent[rank] for sent in table])

    after, before = (rank + 1) % size, (rank - 1) % size
    out = zeros_like(inputs[before])
    compare("sendrecv", comm.sendrecv(x, after, out, before, **keywords), inputs[before])
    source, dest = comm.shift(-1)
    out = zeros_like(inputs[rank])
    expected = inputs[rank + 1] if rank < size - 1 else np.zeros_like(inputs[rank])
    compare("sendrecv by shift", comm.sendrecv(x, dest, out, source, **keywords), expected)
    if rank > 0:
        for rows in (slice(1), slice(1, None)):
            expected = inputs[before, rows]
            compare("recv", comm.recv(zeros_like(expected), before, **keywords), expected)
    if rank < size - 1:
        comm.send(x[:1], after, **keywords)
        comm.send(x[1:], after, **keywords)

    if checker.handle._context.fabric.tagged_p2p is not None:
        sends = [comm.isend(x[tag : tag + 1], after, tag, **keywords) for tag in (0, 1)]
        for tag in (1, 0):
            expected = inputs[before, tag : tag + 1]
            compare(
                "irecv", comm.irecv(zeros_like(expected), before, tag, **keywords).wait(), expected
            )
        for request in sends:
            request.wait()
    compare("the input after all calls", x, inputs[rank])
