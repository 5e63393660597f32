"""The one route of every call: find its plan, record it, and run or start it. See dispatch.pyi."""

from operator import index

cimport cython
cimport numpy as cnp
from cpython.pythread cimport PyThread_get_thread_ident

from ccl_session.backends.work cimport Alarm, Schedule, now
from ccl_session.collectives.recorder cimport Call, Recorder, Signature

from ccl_session.collectives.requests import Request
from ccl_session.collectives.streams import refuse_capture

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    bint PyDataType_REFCHK(cnp.dtype)
    object PyArray_IntTupleFromIntp(int, const cnp.npy_intp*)

cdef object _NO_INPUT = object()
NO_INPUT = _NO_INPUT

cdef enum:
    MOST_PLANS = 4096


@cython.final
cdef class Plan:
    cdef readonly Signature signature
    cdef public Schedule schedule
    cdef readonly long long nbytes
    cdef readonly tuple shape
    cdef readonly bint works_in_place
    cdef readonly Signature send_signature
    cdef readonly long long send_nbytes

    def __init__(
        self, signature, schedule, nbytes, shape=None, *, works_in_place=False, send=(None, 0)
    ):
        self.signature, self.schedule, self.nbytes, self.shape = signature, schedule, nbytes, shape
        self.works_in_place = works_in_place
        self.send_signature, self.send_nbytes = send


def whole_number(name, value):
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


cdef struct Extent:
    char* start
    Py_ssize_t nbytes


cdef class Dispatcher:
    cdef readonly object context
    cdef readonly str name
    cdef readonly Py_ssize_t rank, size
    cdef readonly Alarm alarm
    cdef Recorder _journal
    cdef dict _plans
    cdef object _array_type, _empty, _device, _current_stream

    def __init__(self, context, name, rank, size):
        self.context, self.name, self.rank, self.size = context, name, rank, size
        self._journal = context.journal

    def reset(self):
        xp = self.context.fabric.xp
        self.alarm, self._plans = self.context.alarm, {}
        self._array_type, self._empty = xp.ndarray, xp.empty
        self._device = self.context.buffers.device
        self._current_stream = None if self._device is None else xp.cuda.get_current_stream

    def peer(self, name, value):
        rank = value if type(value) is int else whole_number(name, value)
        if not 0 <= rank < self.size:
            raise ValueError(f"{name}={rank} is not a rank of {self.name}, of size {self.size}")
        return rank

    def call(self, planner, bint blocking, x, out, dtype, first=None, second=None):
        cdef Extent source = Extent(NULL, 0), target = Extent(NULL, 0)
        cdef Plan plan
        if self._current_stream is not None:
            stream = self._current_stream().ptr
            if stream:
                refuse_capture(stream)
        x_layout = None if x is _NO_INPUT else self._inspect(x, False, &source)
        if out is x and (self._device is not None or self._is_writeable(out)):
            out_layout, target = x_layout, source
        else:
            out_layout = None if out is None else self._inspect(out, True, &target)
        if dtype is not None or x_layout is False or out_layout is False:
            return self.call_staged(planner, blocking, x, out, dtype, first, second)
        plan = self.plan(planner, x_layout, out_layout, first, second)
        if x is _NO_INPUT:
            x = None
        elif out is None:
            if plan.shape is not None:
                out = self._empty(plan.shape, (<tuple>x_layout)[0])
        elif (
            source.start < target.start + target.nbytes
            and target.start < source.start + source.nbytes
            and not (plan.works_in_place and source.start == target.start)
        ):
            x = x.copy()
        return self.execute(plan, blocking, x, out, None)

    cpdef Plan plan(self, planner, x_layout, out_layout, first, second):
        key = planner, x_layout, out_layout, first, second
        plans = self._plans
        try:
            return plans[key]
        except (KeyError, TypeError):  # The planner says what is wrong with unhashable arguments.
            pass
        plan = self.make_plan(planner, x_layout, out_layout, first, second)
        if len(plans) >= MOST_PLANS:
            plans.clear()
        plans[key] = plan
        return plan

    cpdef execute(self, Plan plan, bint blocking, src, dst, deliver):
        if self._journal.owner == <unsigned long>PyThread_get_thread_ident():
            return self._execute(plan, blocking, src, dst, deliver)
        with self.context.admit():
            return self._execute(plan, blocking, src, dst, deliver)

    cdef _execute(self, Plan plan, bint blocking, src, dst, deliver):
        cdef Recorder journal = self._journal
        cdef Call call, send = None
        if self.alarm.is_rung:
            self.refuse()
        if not blocking:
            return self._start(plan, src, dst, deliver)
        if plan.send_signature is not None:
            send = journal.begin(plan.send_signature, plan.send_nbytes)
        call = journal.begin(plan.signature, plan.nbytes)
        if send is not None:
            call.partner, call.send_tag = send, send.tag
        journal.begin_wait(call, call.started)
        try:
            result = plan.schedule.run(call, src, dst)
        except BaseException as error:
            self.context.cut_short(error)
            raise
        finally:
            call.finished = journal.end_wait(call)
            call.signature.tally.seconds += call.finished - call.started
            if send is not None:
                send.finished = call.finished
        return dst if deliver is None else deliver(result)

    cdef _start(self, Plan plan, src, dst, deliver):
        cdef Signature signature = plan.signature.nonblocking
        if signature is None:
            signature = plan.signature.nonblocking = self.nonblocking_signature(plan.signature)
        cdef Call call = self._journal.begin(signature, plan.nbytes)
        try:
            work = plan.schedule.start(call, src, dst)
        except BaseException as error:
            self.context.cut_short(error)
            raise
        signature.tally.seconds += now() - call.started
        return Request(self.context, self.alarm, call, work, dst, deliver)

    cdef inline bint _is_writeable(self, array):
        return cnp.PyArray_Check(array) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>array)

    cdef _inspect(self, array, bint is_written, Extent* extent):
        """Return the dtype and shape, or False if the backend cannot use the array as it is."""
        if type(array) is not self._array_type:
            return False
        if self._device is not None:
            return self._inspect_on_device(array, extent)
        cdef cnp.ndarray host = <cnp.ndarray>array
        cdef cnp.dtype dtype = <cnp.dtype>cnp.PyArray_DESCR(host)
        cdef int flags = cnp.NPY_ARRAY_CARRAY if is_written else cnp.NPY_ARRAY_CARRAY_RO
        extent[0] = Extent(cnp.PyArray_BYTES(host), cnp.PyArray_NBYTES(host))
        if not (cnp.PyArray_CHKFLAGS(host, flags) and cnp.PyArray_ISNOTSWAPPED(host)):
            return False
        if not extent.nbytes or PyDataType_REFCHK(dtype) or cnp.PyDataType_HASFIELDS(dtype):
            return False
        return dtype, PyArray_IntTupleFromIntp(cnp.PyArray_NDIM(host), cnp.PyArray_DIMS(host))

    cdef _inspect_on_device(self, array, Extent* extent):
        # The strides stand in for the flags, which CuPy is slow to make.
        cdef tuple shape = array.shape, strides = array.strides
        cdef cnp.dtype dtype = array.dtype
        cdef Py_ssize_t axis, nbytes = dtype.itemsize
        for axis in range(len(shape) - 1, -1, -1):
            if <Py_ssize_t>strides[axis] != nbytes:
                return False
            nbytes *= <Py_ssize_t>shape[axis]
        memory = array.data
        if not nbytes or memory.device_id != self._device:
            return False
        extent[0] = Extent(<char*><size_t>memory.ptr, nbytes)
        return dtype, shape
