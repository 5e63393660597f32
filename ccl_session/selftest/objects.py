"""The suite's calls on pickled objects."""

from __future__ import annotations

import cloudpickle

from ccl_session import ANY_SOURCE, ANY_TAG
from ccl_session.selftest.checker import Checker


def check_objects(checker: Checker) -> None:
    comm = checker.comm
    objects = [{"from": rank, "text": "é" * 400 * rank} for rank in comm.ranks]
    checker.check_equal("allgather_object", comm.allgather_object(objects[comm.rank]), objects)
    for root in checker.roots():
        result = comm.broadcast_object(objects[comm.rank], root)
        checker.check_equal(f"broadcast_object from {root}", result, objects[root])
        gathered = comm.gather_object(objects[comm.rank], root)
        expected = objects if comm.rank == root else None
        checker.check_equal(f"gather_object to {root}", gathered, expected)
        result = comm.scatter_object(expected, root)
        checker.check_equal(f"scatter_object from {root}", result, objects[comm.rank])
    swapped = comm.alltoall_object([(comm.rank, obj) for obj in objects])
    checker.check_equal(
        "alltoall_object", swapped, [(r, objects[comm.rank]) for r in range(comm.size)]
    )
    comm.barrier()


def check_object_messages(checker: Checker) -> None:
    comm = checker.comm
    source, dest = comm.shift(1)
    for tag in (1, 2, 1):
        comm.send_object((comm.rank, tag), dest, tag)
    received = [comm.recv_object(source, tag) for tag in (2, ANY_TAG, 1)]
    expected = [None if source is None else (source, tag) for tag in (2, 1, 1)]
    checker.check_equal("recv_object", received, expected)

    # The last rank's message is too large for any transport's buffers.
    last = comm.size - 1
    notes = [bytes([rank % 256]) * (1 << 22 if rank == last else rank) for rank in range(last + 1)]
    comm.send_object(notes[comm.rank], 0, 10 + comm.rank)
    if comm.rank == 0:
        found = []
        for _ in notes:
            status = comm.probe()
            checker.check_equal("iprobe", comm.iprobe(status.source), status)
            found.append(
                (*status, comm.recv_object(ANY_SOURCE, status.tag) == notes[status.source])
            )
        sent = [(r, 10 + r, len(cloudpickle.dumps(note)), True) for r, note in enumerate(notes)]
        checker.check_equal("probe", sorted(found), sent)
        checker.check_equal("iprobe without a message", comm.iprobe(), None)
