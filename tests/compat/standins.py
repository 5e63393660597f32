"""Stand-ins for RAPIDS's compiled modules, whose handles communicate through a shared library."""

import ctypes
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from tests.ccl.borrower import Borrower

_replaced = {}


class RaftHandle:
    def __init__(self, n_streams=0):
        self.n_streams = n_streams

    def __reduce__(self):  # As cuML's fitted models do, it leaves the communicator behind.
        return RaftHandle, ()


def _inject(handle, nccl, size, rank, verbose):
    import cupy

    library = sys.modules["raft_dask.common.comms_utils"].__file__
    handle.world = Borrower(library, ctypes.c_void_p.from_address(nccl.get_comm()).value, cupy)
    handle.rank = rank


def _init_subcomms(handle, row_size):
    handle.row, handle.col = map(handle.world.split, divmod(handle.rank, row_size))


def add_module(name, **contents):
    _replaced.setdefault(name, sys.modules.get(name))
    sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(contents)
    return module


def install(library):
    ctypes.PyDLL(library)
    for name in ("pylibraft", "pylibcugraph", "cugraph"):
        add_module(name)
    add_module("pylibraft.common.handle", Handle=RaftHandle)
    add_module("pylibcugraph.comms", init_subcomms=_init_subcomms)
    utils = add_module("raft_dask.common.comms_utils", __file__=library)
    utils.inject_comms_on_handle_coll_only = _inject


def uninstall():
    while _replaced:
        name, module = _replaced.popitem()
        del sys.modules[name]
        if module is not None:
            sys.modules[name] = module
