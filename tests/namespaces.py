"""Several hosts on one machine: network namespaces on a bridge. Making them needs root."""

import subprocess
import uuid
from contextlib import ExitStack, contextmanager

SUBNET = "10.213.7"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextmanager
def bridged_namespaces(hosts):
    """Yields their names. An extra first one has the bridge; number ``n`` has address ``n + 1``."""
    names = [f"ccl-{uuid.uuid4().hex[:8]}-{number}" for number in range(hosts + 1)]
    head = names[0]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        ip("-n", head, "link", "add", "eth0", "type", "bridge")
        for number, name in enumerate(names):
            if name != head:
                pair = f"port{number}", "type", "veth", "peer", "eth0", "netns", name
                ip("-n", head, "link", "add", *pair)
                ip("-n", head, "link", "set", f"port{number}", "master", "eth0", "up")
            ip("-n", name, "address", "add", f"{SUBNET}.{number + 1}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
        yield names
