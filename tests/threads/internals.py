"""Every use of ccl_session's private interfaces by the threaded ranks."""

import pickle
from types import SimpleNamespace

from ccl_session.backends.introductions import introduce
from ccl_session.collectives.diagnosis import ledgers_agree
from ccl_session.session import payload
from ccl_session.session.dask_internals import frame_of_tasks
from ccl_session.session.failure import Failure
from ccl_session.session.messages import Order, Seat
from ccl_session.session.rows import assemble, common_meta, describe, take
from ccl_session.session.settings import Settings
from ccl_session.session.worker.member import Member

__all__ = [
    "Rank",
    "RowsOnRanks",
    "assemble",
    "can_go_on",
    "common_meta",
    "describe",
    "frame_of_tasks",
    "introduce",
    "pack",
    "take",
]


class RowsOnRanks:
    """Makes a subclass of ``Shards`` reach each rank as the rows that it keeps under ``key``."""

    def _locate(self, session_id):
        return self.key_in(session_id), []


def pack(session_id, size, call):
    """Pickles ``(function, args, kwargs)`` as a session does, into one message for each rank."""
    packed = payload.pack(session_id, size, call)
    return [
        Order(
            timeout=0,
            shared=packed.shared,
            own=own,
            returns=True,
            counted=True,
            show_progress=False,
        )
        for own in packed.own or [None] * size
    ]


def can_go_on(ranks):
    """Whether the ranks made the same calls in the last job, and none of those was cut short."""
    contexts = [rank.member.context for rank in ranks]
    is_interrupted = any(context.interrupted for context in contexts)
    return not is_interrupted and ledgers_agree(context.journal.ledger() for context in contexts)


class Rank:
    """A worker's part in a session. Only ``stop`` and ``stats`` may be called from any thread."""

    def __init__(self, rank, shape, on_error):
        worker = SimpleNamespace(
            address=f"inproc://rank-{rank}", thread_id=None, state=SimpleNamespace(nthreads=1)
        )
        seat = Seat(Settings.resolve(backend="tcp"), "tcp", shape, 0, rank)

        def report(error, raised):
            on_error(Failure.of(error, f"Raised on rank {rank}.").unpack())

        self.member = Member(worker, seat, report)

    def prepare(self):
        """Drops any connections, and returns this rank's entry for ``introduce``."""
        return self.member.prepare()

    def connect(self, job_id, introduction):
        self.member.connect(job_id, introduction)

    def run(self, job_id, message):
        """Returns the pickled result. An error goes to ``on_error`` instead."""
        return self.member.run(job_id, message, {}, None)

    def keep_rows(self, key, rows):
        self.member.shards[key] = rows

    def release(self, key):
        self.member.release(pickle.dumps(key))

    def stop(self):
        """Ends the rank's waits. It must then connect anew."""
        self.member.abort()

    def stats(self):
        return self.member.stats()

    def close(self):
        self.member.close()
