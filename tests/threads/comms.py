"""The part of the ``Comms`` API that algorithms use, on ranks that are threads."""

import queue
import threading
import time
import uuid
import weakref
from concurrent.futures import Future, wait
from functools import partial

import dask

from ccl_session import CollectiveMismatchError, Comms, CommsTimeoutError, SessionClosedError
from tests.helpers import DEADLINE
from tests.threads import internals, shards

_sessions = weakref.WeakValueDictionary()


def _find_session(session_id):
    return _sessions[session_id]


def _settle(future, function, *args):
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)
    return future


class InlineClient:
    """Runs each task at once, in the caller's thread."""

    asynchronous = False

    def submit(self, function, *args, **placement):
        def task():
            return function(*(arg.result() if isinstance(arg, Future) else arg for arg in args))

        return _settle(Future(), task)

    def persist(self, collections):
        return dask.persist(*collections, scheduler="sync")


class RankThread:
    """A daemon, unlike an executor's threads: a job that never ends must not keep the process."""

    def __init__(self, name):
        self._inbox = queue.SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, function, *args):
        """Takes no lock, so a finalizer may call it."""
        self._inbox.put((future := Future(), function, *args))
        return future

    def close(self):
        self._inbox.put(None)

    def _serve(self):
        while (work := self._inbox.get()) is not None:
            _settle(*work)
            del work


class ThreadComms(Comms):
    """A live session of ``prows * pcols`` threads. ``submit`` waits for its job, as ``run`` does.

    When a rank fails, the others get ``grace`` seconds to end by themselves, and are then stopped.
    If they all end after the same calls, the communicators are kept, as in a real session.
    """

    # These replace the base class's properties.
    backend, generation, retries, client = "tcp", 0, 0, InlineClient()
    session_id = shape = size = status = worker_addresses = None

    def __init__(self, prows, pcols=1, *, mesh=None, timeout=DEADLINE, grace=1.0):
        self.session_id, self.status = uuid.uuid4().hex, "live"
        self.shape, self.size = (prows, pcols), prows * pcols
        self.worker_addresses = [f"rank-{rank}" for rank in range(self.size)]
        self._timeout, self._grace = timeout, grace
        #: By the name of a Dask array, the rank for each of its chunks.
        self.pinned = {}
        self._errors = []
        self.replicas = internals.ReplicasInMemory(self.size)
        #: What jobs are told: the checkpoint to resume from, and whether to save new ones.
        self.checkpoint, self.can_retry = None, False
        self._ranks = [
            internals.Rank(
                self.session_id, rank, self.shape, mesh, self._errors.append, self.replicas
            )
            for rank in range(self.size)
        ]
        self._threads = list(map(RankThread, self.worker_addresses))
        self._lock = threading.Lock()
        _sessions[self.session_id] = self
        self._connect()

    def __getattr__(self, name):
        raise AttributeError(f"threaded ranks have no {name}; mark the test with 'cluster'")

    def __reduce__(self):
        return _find_session, (self.session_id,)

    def __repr__(self):
        return "<ThreadComms: {}x{}>".format(*self.shape)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.destroy()

    def options(self, *, name=None):
        return self

    def run(self, fn, /, *args, **kwargs):
        jobs = internals.pack(
            self.session_id, self.size, (fn, args, kwargs), self.checkpoint, self.can_retry
        )
        with self._lock:
            try:
                results = self._on_ranks(internals.Rank.run, jobs)
                if not internals.can_go_on(self._ranks):
                    raise CollectiveMismatchError("the ranks did not make the same calls")
            except Exception:
                if self.status == "live" and not internals.can_go_on(self._ranks):
                    self._connect()
                raise
        return [result.load(copy=True) for result in results]

    def submit(self, fn, /, *args, **kwargs):
        job = _settle(Future(), partial(self.run, fn, *args, **kwargs))
        return [self.client.submit(list.__getitem__, job, rank) for rank in range(self.size)]

    def distribute(self, data, like=None, *, layout=None, join=True, owner="shards"):
        placed = shards.distribute(self, data, like, layout)
        return placed if join else shards.ThreadPieces(self, placed._chunks, placed.owners)

    def with_retries(self, function, /, *args, **kwargs):
        return function(*args, **kwargs)

    def collect(self, futures, like=None):
        return shards.collect(self, [future.result() for future in futures], like)

    def resumed(self, number, prows, pcols):
        """Returns a new session, whose jobs find this one's checkpoint of that number."""
        comms = ThreadComms(prows, pcols)
        comms.replicas.values = self.replicas.values
        comms.checkpoint = self.replicas.checkpoints[number]
        return comms

    def keep_rows(self, key, parts):
        for thread, rank, part in zip(self._threads, self._ranks, parts, strict=True):
            thread.submit(rank.keep_rows, key, part)

    def release(self, key):
        for thread, rank in zip(self._threads, self._ranks, strict=True):
            thread.submit(rank.release, key)

    def stats(self):
        return [rank.stats() for rank in self._ranks]

    def destroy(self):
        if self.status == "live":
            self._on_ranks(internals.Rank.close)
        self.status = "closed"
        for thread in self._threads:
            thread.close()

    def _connect(self):
        peer_infos = self._on_ranks(internals.Rank.prepare)
        self._on_ranks(internals.Rank.connect, internals.bootstrap(self.session_id, peer_infos))

    def _on_ranks(self, method, *per_rank):
        """Calls the method in every rank's thread, and raises the first error."""
        if self.status != "live":
            raise SessionClosedError(f"the session is {self.status}")
        self._errors.clear()
        futures = [
            thread.submit(method, *args)
            for thread, *args in zip(self._threads, self._ranks, *per_rank, strict=True)
        ]
        try:
            self._wait(futures)
        finally:
            self._stop_unfinished(futures)
        if self._errors:
            raise self._errors[0]
        return [future.result() for future in futures]

    def _wait(self, futures):
        deadline = time.monotonic() + self._timeout
        while wait(futures, timeout=0.02).not_done:
            self._errors += filter(None, (f.exception() for f in futures if f.done()))
            if self._errors:
                wait(futures, timeout=self._grace)
                return
            if time.monotonic() > deadline:
                late = [rank for rank, future in enumerate(futures) if not future.done()]
                raise CommsTimeoutError(f"ranks {late} have not ended after {self._timeout:g} s")

    def _stop_unfinished(self, futures):
        if all(future.done() for future in futures):
            return
        for rank in self._ranks:
            rank.stop()
        if wait(futures, timeout=self._timeout).not_done:
            self.status = "broken"  # Nothing can end a thread that makes no call.
