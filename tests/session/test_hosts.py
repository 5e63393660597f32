"""Several hosts for real: network namespaces on a bridge, with Dask's own commands in them."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.namespaces import SUBNET, bridged_namespaces, ip

pytestmark = [
    pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0, reason="making namespaces needs root on Linux"
    ),
    pytest.mark.skipif(not shutil.which("ip"), reason="iproute2 is not installed"),
]
HOSTS = 3
SCHEDULER = f"tcp://{SUBNET}.1:8786"


@pytest.fixture
def network():
    """The names of the namespaces. The first has the bridge, the scheduler and the client."""
    with ExitStack() as stack:
        try:
            names = stack.enter_context(bridged_namespaces(HOSTS))
        except subprocess.CalledProcessError as error:
            pytest.skip(f"namespaces cannot be made here: {error.stderr.decode().strip()}")
        yield names


def test_pagerank_across_hosts_with_a_cut_link(network):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}

    with ExitStack() as stack:

        def start(namespace, *words, **options):
            command = ["ip", "netns", "exec", namespace, sys.executable, "-m", *words]
            process = subprocess.Popen(
                command, cwd=Path(__file__).parents[2], env=environment, **options
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start(network[0], "dask", "scheduler", "--interface", "eth0", "--no-dashboard")
        for name in network[1:]:
            options = "--interface", "eth0", "--nthreads", "1", "--no-nanny", "--no-dashboard"
            start(name, "dask", "worker", SCHEDULER, *options)
        client = start(network[0], __name__, stdout=subprocess.PIPE)
        output = client.communicate(timeout=150)[0]
        assert client.returncode == 0

    report = json.loads(output.splitlines()[-1])
    assert list(report) == ["tcp", "ucx"]
    for seen in report.values():
        assert seen["hosts"] == [f"{SUBNET}.{number}" for number in (2, 3, 4)]
        assert seen["interfaces"] == ["eth0"] * 3
        assert seen["absent"] == [2]
        assert seen["sizes"] == [3, 2, 3]
        assert max(seen["errors"]) < 1e-6


def drive():
    """Runs in the first namespace."""
    import networkx as nx
    from distributed import Client

    from ccl_session import Comms, CommsTimeoutError, graph
    from tests.helpers import DEADLINE, sums, until

    reference = nx.gnp_random_graph(300, 0.03, seed=1, directed=True)
    right = nx.pagerank(reference, tol=1e-12)
    report = {}
    with Client(SCHEDULER, timeout=DEADLINE) as client:
        client.wait_for_workers(HOSTS, DEADLINE)
        for backend in ("tcp", "ucx"):
            seen = report[backend] = {"sizes": [], "errors": []}

            def rank_pages(comms, seen=seen):
                ranks = graph.pagerank(graph.Graph.from_networkx(comms, reference), tol=1e-8)
                ranks = ranks.compute(workers=comms.worker_addresses)
                assert len(ranks) == len(right)
                seen["sizes"].append(comms.size)
                seen["errors"].append(float((ranks.pagerank - ranks.vertex.map(right)).abs().sum()))

            # Namespaces share memory, which would be used instead of the link that is cut.
            with Comms(client, backend=backend, timeout=DEADLINE, shared_memory=False) as comms:
                seen["hosts"] = [w[6:].partition(":")[0] for w in comms.worker_addresses]
                seen["interfaces"] = [member["interface"] for member in comms.members]
                rank_pages(comms)
                ip("link", "set", f"port{HOSTS}", "down")
                with pytest.raises(CommsTimeoutError) as caught:
                    comms.options(timeout=1).run(sums)
                seen["absent"] = caught.value.ranks
                rank_pages(comms.recover())
                ip("link", "set", f"port{HOSTS}", "up")
                until(lambda comms=comms: comms.recover().size == HOSTS)
                rank_pages(comms)
    print(json.dumps(report))


if __name__ == "__main__":
    drive()
