"""What the fork server imports once, so that the many processes that tests start need not."""

import gc
import inspect
from importlib import import_module
from importlib.util import find_spec

from distributed.versions import get_versions

MODULES = ["pytest", "distributed", "ml_dtypes"]
MODULES += ["ccl_session.selftest", "ccl_session.backends.host.fabric"]
# dask.array imports CuPy if it can, and tests/ccl needs processes without the real one.
if find_spec("cupy") is None:
    MODULES += ["dask.dataframe", "networkx", "ccl_session.graph", "ccl_session.ml"]

for module in MODULES:
    import_module(module)

# Dask asks for both in every worker, and their first calls fill caches.
get_versions()
inspect.getmodule(inspect.currentframe())

# Or each process would copy these pages and search them at every full collection.
gc.freeze()
gc.set_threshold(20_000)
