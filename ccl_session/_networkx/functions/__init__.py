"""NetworkX's functions, by family. Each has NetworkX's signature, and ``G`` is an ``Operand``."""

from ccl_session._networkx.functions import (  # noqa: F401
    centrality,
    clustering,
    communities,
    components,
    cores,
    degrees,
    iterations,
    link_prediction,
    paths,
    traversal,
)
