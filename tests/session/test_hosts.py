"""Several hosts for real: network namespaces on a bridge, with Dask's own commands in them."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(
        sys.platform != "linux" or os.geteuid() != 0, reason="making namespaces needs root on Linux"
    ),
    pytest.mark.skipif(not shutil.which("ip"), reason="iproute2 is not installed"),
]
HOSTS = 3
SUBNET = "10.213.7"
SCHEDULER = f"tcp://{SUBNET}.1:8786"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def network():
    """The names of the namespaces. The first has the bridge, the scheduler and the client."""
    names = [f"ccl-{uuid.uuid4().hex[:8]}-{number}" for number in range(HOSTS + 1)]
    head = names[0]
    with ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"namespaces cannot be made here: {error.stderr.decode().strip()}")
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", head, "link", "add", "eth0", "type", "bridge")
        for number, name in enumerate(names):
            if name != head:
                ip(
                    "-n",
                    head,
                    "link",
                    "add",
                    f"port{number}",
                    "type",
                    "veth",
                    "peer",
                    "eth0",
                    "netns",
                    name,
                )
                ip("-n", head, "link", "set", f"port{number}", "master", "eth0", "up")
            ip("-n", name, "address", "add", f"{SUBNET}.{number + 1}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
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
