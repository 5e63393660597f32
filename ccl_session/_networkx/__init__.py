"""The NetworkX backend. NetworkX loads ``backend`` through an entry point, at its first use."""

from ccl_session._networkx.interface import Backend

backend = Backend()
