"""Every use of ccl_session's private interfaces by the threaded ranks."""

import itertools
import pickle
import secrets
import threading
from concurrent.futures import Future
from types import SimpleNamespace

from ccl_session.backends.bootstrap import make_bootstrap_infos
from ccl_session.collectives.diagnosis import digests_agree
from ccl_session.collectives.rank_state import RankState
from ccl_session.session import messages, payload
from ccl_session.session.dask_internals import frame_of_tasks
from ccl_session.session.rows import (
    assemble,
    common_meta,
    describe,
    join_columns,
    take,
    take_columns,
)
from ccl_session.session.settings import Settings
from ccl_session.session.worker.attempt import Attempt
from ccl_session.session.worker.member import FAILED, Member

__all__ = [
    "Rank",
    "ReplicasInMemory",
    "RowsOnRanks",
    "assemble",
    "bootstrap",
    "can_go_on",
    "common_meta",
    "describe",
    "frame_of_tasks",
    "join_columns",
    "pack",
    "take",
    "take_columns",
]

_attempts = itertools.count()


class ReplicasInMemory:
    """Stands in for the workers' stores and the scheduler's directory of a session's ranks."""

    def __init__(self, size):
        #: Each complete checkpoint's keys, in order.
        self.checkpoints = []
        self.values = {}
        self._size, self._lock, self._requests = size, threading.Lock(), {}

    def put(self, key, value):
        self.values[key] = value
        return messages.Stored(key, value.nbytes, None)

    def fetch(self, key):
        (future := Future()).set_result(self.values[key])
        return future

    def save_checkpoint(self, request):
        with self._lock:
            future = self._requests[request] = Future()
            if len(self._requests) == self._size:
                requests, self._requests = self._requests, {}
                (shared,) = (each.shared.key for each in requests if each.shared)
                parts = {each.rank: each.part.key for each in requests if each.part}
                self.checkpoints.append(messages.CheckpointKeys(shared, parts))
                for waiting in requests.values():
                    waiting.set_result(self.checkpoints[-1])
        return future

    def nbytes(self):
        return 0


class RowsOnRanks:
    """Makes a subclass of ``Shards`` reach each rank as the rows that it keeps under ``key``."""

    def _key_in(self, session_id):
        return self.key_in(session_id)


def bootstrap(session_id, peer_infos):
    """Returns the message with which each rank connects."""
    attempt, infos = next(_attempts), make_bootstrap_infos(peer_infos, secrets.token_bytes())
    return [messages.Connect(session_id, attempt, info) for info in infos]


def pack(session_id, size, call, checkpoint, can_retry):
    """Pickles ``(function, args, kwargs)`` as a session does, into one message for each rank."""
    attempt, packed = next(_attempts), payload.pack(session_id, size, call)
    return [
        messages.RankJob(
            session_id,
            attempt,
            job_id=f"job-{attempt}",
            key="",
            timeout=0,
            shared_payload=packed.shared,
            rank_payload=own,
            returns_results=True,
            is_counted=True,
            show_progress=False,
            checkpoint=checkpoint,
            can_retry=can_retry,
        )
        for own in packed.by_rank or [None] * size
    ]


def can_go_on(ranks):
    """Whether the ranks made the same calls in the last job, and none of those was interrupted."""
    contexts = [rank.member.context for rank in ranks]
    are_idle = all(context.state is RankState.IDLE for context in contexts)
    return are_idle and digests_agree(context.recorder.digests() for context in contexts)


class Rank:
    """A worker's part in a session. Only ``stop`` and ``stats`` may be called from any thread."""

    def __init__(self, session_id, rank, shape, mesh, on_error, replicas):
        worker = SimpleNamespace(
            address=f"inproc://rank-{rank}",
            thread_id=None,
            memory_manager=SimpleNamespace(memory_limit=0),
            state=SimpleNamespace(nthreads=1),
            active_threads={},
            active_threads_lock=threading.Lock(),
        )
        spec = messages.RankSpec(Settings.resolve(backend="tcp", mesh=mesh), "tcp", shape, 0, rank)

        def notify(message):
            if isinstance(message, messages.AttemptFailed):
                on_error(message.failure.unpack())

        self.member = Member(worker, session_id, spec, notify, replicas)

    def prepare(self):
        """Drops any connections, and returns this rank's entry for ``bootstrap``."""
        return self.member.prepare()

    def connect(self, message):
        self.member.connect(message)

    def run(self, job):
        """Returns the ``Pickled`` result. An error goes to ``on_error`` instead."""
        member = self.member
        member.attempt = Attempt(job.attempt)
        member.context.reserve_for_job()
        result = member.run(job, {})
        member.end_job(result is not FAILED, None)
        member.attempt = None
        return result

    def keep_rows(self, key, rows):
        self.member.shards[key] = rows

    def release(self, key):
        self.member.release(pickle.dumps(key))

    def stop(self):
        """Ends the rank's waits. It must then connect anew."""
        self.member.abort_communicators()

    def stats(self):
        return self.member.stats()

    def close(self):
        self.member.close()
