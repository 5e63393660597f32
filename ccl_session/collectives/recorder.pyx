"""The compiled part of the flight recorder, which makes recording cheap. See recorder.pyi."""

import os
import sys

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport PyObject
from cpython.unicode cimport PyUnicode_Tailmatch

from ccl_session.backends.work cimport now

cdef extern from "Python.h":
    ctypedef struct PyFrameObject
    ctypedef struct PyCodeObject:
        PyObject* co_filename
    PyFrameObject* PyEval_GetFrame()
    PyFrameObject* PyFrame_GetBack(PyFrameObject*)
    PyCodeObject* PyFrame_GetCode(PyFrameObject*)
    int PyFrame_GetLasti(PyFrameObject*)
    void Py_DecRef(PyObject*)
    const Py_ssize_t PY_SSIZE_T_MAX

cdef uint64_t MULTIPLIER = 0x9E3779B97F4A7C15
cdef str PACKAGE = os.path.dirname(__file__) + os.sep
cdef str TORCH_ADAPTER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "torch", "")
# Cached file names: the last one that was passed over, and the last one that was a call site.
cdef object inside_file = None, outside_file = None


@cython.final
cdef class CallStats:
    pass


@cython.final
cdef class History:
    def __init__(self, seed):
        self.digest = seed

    cpdef void add(self, uint64_t fingerprint) noexcept:
        self.count += 1
        self.digest = self.digest * MULTIPLIER + fingerprint


@cython.final
cdef class Signature:
    def __init__(self, name, terms, end, parties, fingerprint, stats):
        self.name, self.terms, self.end, self.parties = name, terms, end, parties
        self.fingerprint, self.stats = fingerprint, stats


@cython.final
@cython.no_gc
cdef class Call(CallHeader):
    def add_bytes(self, long long nbytes):
        self.nbytes += nbytes
        self.signature.stats.bytes += nbytes


cdef bint is_passed_over(filename) except -1:
    """Return whether the file makes calls only on behalf of its caller, as PyTorch's files do."""
    if PyUnicode_Tailmatch(filename, PACKAGE, 0, PY_SSIZE_T_MAX, -1):
        return True
    if PyUnicode_Tailmatch(filename, TORCH_ADAPTER, 0, PY_SSIZE_T_MAX, -1):
        return True
    torch = getattr(sys.modules.get("torch"), "__file__", None)
    return torch is not None and filename.startswith(torch.removesuffix("__init__.py"))


cdef int note_call_site(Call call) except -1:
    """Store the innermost frame of the program itself as the call's site."""
    global inside_file, outside_file
    cdef PyFrameObject* frame = PyEval_GetFrame()
    cdef PyCodeObject* code
    while frame != NULL:
        code = PyFrame_GetCode(frame)
        call.code, call.offset = <object><PyObject*>code, PyFrame_GetLasti(frame)
        Py_DecRef(<PyObject*>code)
        if code.co_filename == <PyObject*>outside_file:
            break
        if code.co_filename != <PyObject*>inside_file:
            if not is_passed_over(<object>code.co_filename):
                outside_file = <object>code.co_filename
                break
            inside_file = <object>code.co_filename
        frame = PyFrame_GetBack(frame)
        Py_DecRef(<PyObject*>frame)  # A running frame stays alive.
    return 0


cdef class Recorder:
    def __init__(self, capacity):
        self.histories, self._other_waits = {}, []
        self._ring = [None] * capacity

    def recent(self):
        ordered = self._ring[self._next:] + self._ring[:self._next]
        return [call for call in ordered if call is not None]

    cdef Call begin(self, Signature signature, long long nbytes):
        cdef Call call = Call.__new__(Call)
        cdef History history
        if signature._job is not self.histories:
            signature._history = self.history_of(signature)
            signature._job = self.histories
        note_call_site(call)
        self._ring[self._next] = None
        # From here on no Python code runs, so calls reach the backend in the order of their tags.
        history = signature._history
        history.add(signature.fingerprint)
        call.signature, call.number, call.nbytes = signature, history.count, nbytes
        call.tag = call.send_tag = history.digest
        call.started = now()
        signature.stats.calls += 1
        signature.stats.bytes += nbytes
        self._ring[self._next] = call
        self._next += 1
        if self._next == len(self._ring):
            self._next = 0
        return call

    @property
    def waits(self):
        return self._other_waits + ([] if self._wait is None else [self._wait])

    def begin_wait(self, Call call, double since):
        self.enter(call, since)

    def end_wait(self, Call call):
        return self.leave(call)

    cdef int enter(self, Call call, double since) except -1:
        call.thread, call.waiting_since = PyThread_get_thread_ident(), since
        if self._wait is None:
            self._wait = call
        else:
            self._other_waits.append(call)
        return 0

    cdef double leave(self, Call call) except -1:
        if self._wait is call:
            self._wait = None
        else:
            self._other_waits.remove(call)
        return now()
