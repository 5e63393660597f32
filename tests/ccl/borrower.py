"""A shared library that is linked to NCCL, and makes its calls as RAFT and cuGraph do."""

import ctypes
import os
import subprocess
from ctypes import byref, c_int, c_size_t, c_void_p

from tests.ccl.standin import SOURCES

FLOAT64, SUM = 8, 0


def build_borrower(nccl, folder):
    path = str(folder / "libborrower.so")
    flags = "-shared", "-fPIC", "-Wl,-z,relro,-z,now", "-o", path
    subprocess.check_call([os.environ.get("CC", "cc"), *flags, SOURCES / "borrower.c", nccl])
    return path


class Borrower:
    """A communicator as the library holds it. Like cuGraph's, its calls keep the GIL."""

    def __init__(self, path, comm, xp):
        self.path, self.api, self.comm, self.xp = path, ctypes.PyDLL(path), c_void_p(comm), xp

    def call(self, name, *arguments):
        return getattr(self.api, f"call_nccl{name}")(*arguments)

    def start_sum(self, x):
        data = c_void_p(x.data.ptr)
        return self.call("AllReduce", data, data, c_size_t(1), FLOAT64, SUM, self.comm, None)

    def sum(self, value):
        if status := self.start_sum(x := self.xp.full(1, value, "float64")):
            raise RuntimeError(f"NCCL's result is {status}")
        return x.item()

    def split(self, color):
        child = c_void_p()
        if status := self.call("CommSplit", self.comm, color, 0, byref(child), None):
            raise RuntimeError(f"NCCL's result is {status}")
        return Borrower(self.path, child.value, self.xp)

    def query(self, name):
        answer = c_int()
        return self.call(name, self.comm, byref(answer)), answer.value
