"""Makes the processes of one machine believe that they are on several hosts."""

from contextlib import contextmanager
from unittest import mock

from distributed import WorkerPlugin

from ccl_session.backends.host import fabric, shared_memory

#: The host of each rank. Hosts differ in size, and their ranks are not neighbours.
HOSTS = [0, 1, 0, 1, 0, 2]


def on_hosts(hosts):
    """A patch under which rank ``r`` shares memory only with ranks of ``hosts[r]``."""

    def share_memory(transport, allgather):
        def with_host(own):
            is_identity = own == shared_memory.host_identity()
            return allgather(own + bytes([hosts[transport.rank]]) * is_identity)

        return shared_memory.share_memory(transport, with_host)

    return mock.patch.object(fabric, "share_memory", share_memory)


class _SeveralHosts(WorkerPlugin):
    name = "several-hosts"

    def setup(self, worker):
        self.patch = on_hosts(HOSTS)
        self.patch.start()

    def teardown(self, worker):
        self.patch.stop()


@contextmanager
def topology_of(client, backend):
    """Inside it, sessions of a backend whose name ends in "-mixed" connect as ``HOSTS`` says."""
    if not backend.endswith("-mixed"):
        yield
        return
    client.register_plugin(_SeveralHosts())
    try:
        yield
    finally:
        client.unregister_worker_plugin(_SeveralHosts.name)


def hosts_of(handle):
    return list(handle._context.fabric.transport.host_of)
