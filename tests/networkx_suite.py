"""``python -m tests.networkx_suite`` runs NetworkX's tests of the functions that we serve.

A call that the backend declines, or does not have, runs in NetworkX. So that this cannot hide a
backend that does nothing, the run fails unless each of our functions has served a call.
Further arguments go to pytest.
"""

import functools
import os
import sys
from collections import Counter
from pathlib import Path

import dask
import pytest

from tests.helpers import LITTLE_MONITORING

#: Under ``networkx``, with ``a/b`` for ``a/tests/test_b.py``.
MODULES = """
    algorithms/centrality/betweenness_centrality algorithms/centrality/closeness_centrality
    algorithms/centrality/degree_centrality algorithms/centrality/eigenvector_centrality
    algorithms/centrality/harmonic_centrality algorithms/centrality/katz_centrality
    algorithms/community/leiden algorithms/community/louvain algorithms/community/quality
    algorithms/components/connected algorithms/components/strongly_connected
    algorithms/components/weakly_connected algorithms/link_analysis/hits
    algorithms/link_analysis/pagerank algorithms/shortest_paths/generic
    algorithms/shortest_paths/unweighted algorithms/shortest_paths/weighted
    algorithms/traversal/bfs algorithms/tree/recognition algorithms/cluster algorithms/core
    algorithms/dag algorithms/efficiency algorithms/isolate algorithms/link_prediction
    algorithms/wiener generators/ego
"""
#: NetworkX's tests reach it only with ``neighbors``, which we decline.
NEVER_DISPATCHED = {"generic_bfs_edges"}


class Dispatches:
    """A pytest plugin that counts the calls that reach the backend."""

    def __init__(self):
        self.served, self.declined = Counter(), Counter()

    def pytest_sessionstart(self, session):
        from ccl_session._networkx import backend
        from ccl_session._networkx.registry import FUNCTIONS

        self.names = set(FUNCTIONS)
        self.can_run = backend.can_run
        for name in FUNCTIONS:
            setattr(backend, name, functools.partial(self.call, name, getattr(backend, name)))
        backend.can_run = self.ask

    def ask(self, name, args, kwargs):
        answer = self.can_run(name, args, kwargs)
        self.declined[name] += answer is not True
        return answer

    def call(self, name, function, /, *args, **kwargs):
        self.served[name] += 1
        return function(*args, **kwargs)


def main(arguments):
    os.environ.update(NETWORKX_TEST_BACKEND="ccl_session", NETWORKX_FALLBACK_TO_NX="True")
    import networkx as nx

    if "ccl_session" not in nx.config.backends:
        return "NetworkX doesn't find the backend's entry points; install the package again"
    root = Path(nx.__file__).parent
    files = [root / m.parent / "tests" / f"test_{m.name}.py" for m in map(Path, MODULES.split())]
    options = ["-q", "-ra", "--timeout=180", "-c", os.devnull, "--rootdir", root]
    options += ["-p", "no:cacheprovider", "-p", "no:xdist"]
    dask.config.set(LITTLE_MONITORING)
    dispatches = Dispatches()
    status = pytest.main([*map(str, options + files), *arguments], plugins=[dispatches])
    served, declined = dispatches.served, dispatches.declined
    print(f"ccl_session served {served.total()} calls, and declined {declined.total()}")
    if missed := sorted(dispatches.names - set(served) - NEVER_DISPATCHED):
        return f"no test was dispatched to: {', '.join(missed)}"
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
