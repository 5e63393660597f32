"""The path of every call: find its plan, record it, and run or start it. See dispatch.pyi."""

from operator import index
from threading import Lock

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.number cimport PyNumber_Index
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport PyObject
from libc.string cimport memcmp, memset

from ccl_session.backends.work cimport AbortSignal, Schedule, now
from ccl_session.collectives.recorder cimport Call, Recorder, Signature

from ccl_session.backends.composite import HostCompositeSchedule
from ccl_session.collectives.channels import Wildcard
from ccl_session.collectives.requests import Request
from ccl_session.collectives.streams import refuse_capture

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    bint PyDataType_REFCHK(cnp.dtype)
    object PyArray_IntTupleFromIntp(int, const cnp.npy_intp*)

WILDCARD_ADVICE = "; only recv_object, probe and iprobe take source=ANY_SOURCE and tag=ANY_TAG"
cdef object _NO_INPUT = object()
NO_INPUT = _NO_INPUT

cdef enum:
    # The size of the plan cache. A schedule grows with its data, so each 4 MiB counts as a plan.
    MAX_PLANS = 4096
    # Arrays of more dimensions than this are staged, which flattens them.
    MAX_AXES = 6
    RECENT_PLANS = 64


cdef struct ArrayKey:
    PyObject* dtype  # NULL if there is no array.
    Py_ssize_t ndim
    cnp.npy_intp shape[MAX_AXES]


# A call's arguments, compared by identity, which is much faster than by value.
cdef struct Key:
    PyObject* planner
    PyObject* arguments[3]
    ArrayKey x, out


cdef struct Extent:
    char* start
    Py_ssize_t nbytes


@cython.final
cdef class Plan:
    cdef readonly Signature signature
    cdef public Schedule schedule
    cdef readonly long long nbytes
    cdef readonly tuple shape
    cdef readonly bint works_in_place
    cdef readonly Signature send_signature
    cdef readonly long long send_nbytes
    # The key of the last call that used this plan. key_objects keeps the objects that the key
    # points to alive, so that their addresses are not reused.
    cdef Key key
    cdef tuple key_objects
    cdef bint is_cached

    def __init__(
        self, signature, schedule, nbytes, shape=None, *, works_in_place=False, send=(None, 0)
    ):
        self.signature, self.schedule, self.nbytes, self.shape = signature, schedule, nbytes, shape
        self.works_in_place = works_in_place
        self.send_signature, self.send_nbytes = send


def as_integer(name, value):
    try:
        return index(value)
    except TypeError:
        advice = WILDCARD_ADVICE if isinstance(value, Wildcard) else ""
        raise TypeError(f"{name} must be an integer, not {value!r}{advice}") from None


cdef inline size_t slot_of(Key* key) noexcept:
    cdef size_t i, mixed = 0
    for i in range(sizeof(Key) // sizeof(size_t)):
        mixed += (<size_t*>key)[i] * (2 * i + 1)
    return <size_t>(mixed * 0x9E3779B97F4A7C15ULL >> 32) % RECENT_PLANS


cdef spec_of(ArrayKey* spec):
    if spec.dtype == NULL:
        return None
    return <object>spec.dtype, PyArray_IntTupleFromIntp(spec.ndim, spec.shape)


cdef class Dispatcher:
    cdef readonly object context
    cdef readonly str name
    cdef readonly Py_ssize_t rank, size
    cdef public AbortSignal abort_signal
    cdef Recorder _recorder
    cdef dict _plans
    cdef list _recent
    cdef long long _plans_weight
    cdef object _starting
    cdef object _array_type, _empty, _device, _current_stream

    def __init__(self, context, name, rank, size):
        self.context, self.name, self.rank, self.size = context, name, rank, size
        self._recorder, self._starting = context.recorder, Lock()

    def reset(self):
        xp = self.context.fabric.xp
        self.abort_signal = self.context.abort_signal
        self._plans, self._recent = {}, [None] * RECENT_PLANS
        self._array_type, self._empty = xp.ndarray, xp.empty
        self._device = self.context.buffers.device
        self._current_stream = None if self._device is None else xp.cuda.get_current_stream

    def parse_peer(self, name, value):
        return None if value is None else self.parse_rank(name, value)

    cpdef parse_rank(self, name, value):
        cdef int overflow
        if type(value) is int and 0 <= PyLong_AsLongAndOverflow(value, &overflow) < self.size:
            return value
        rank = as_integer(name, value)
        if not 0 <= rank < self.size:
            raise ValueError(f"{name}={rank} is not a rank of {self.name}, of size {self.size}")
        return rank

    def parse_counts(self, counts, total=None):
        cdef tuple parsed
        try:
            is_array = type(counts) is not list and hasattr(counts, "tolist")
            parsed = tuple([PyNumber_Index(n) for n in (counts.tolist() if is_array else counts)])
        except TypeError:
            raise TypeError(f"counts must be a sequence of integers, not {counts!r}") from None
        if len(parsed) != self.size:
            raise ValueError(f"counts has {len(parsed)} entries for {self.size} ranks")
        for count in parsed:
            if count < 0:
                raise ValueError(f"counts must not be negative: {list(parsed)}")
        if total is not None and sum(parsed) != total:
            raise ValueError(f"counts add up to {sum(parsed)}, but x has {total} rows")
        return parsed

    def call(self, planner, bint blocking, x, out, dtype, first=None, second=None, third=None):
        cdef Extent source = Extent(NULL, 0), target = Extent(NULL, 0)
        cdef Key key
        cdef Plan plan
        if self._current_stream is not None:
            stream = self._current_stream().ptr
            if stream:
                refuse_capture(stream)
        memset(&key, 0, sizeof(Key))
        # These variables keep the dtypes alive, because the key only points to them.
        x_dtype = None if x is _NO_INPUT else self._inspect(x, False, &key.x, &source)
        if out is x and self._device is not None:
            out_dtype, key.out, target = x_dtype, key.x, source
        else:
            out_dtype = None if out is None else self._inspect(out, True, &key.out, &target)
        if dtype is not None or x_dtype is False or out_dtype is False:
            return self.call_staged(planner, blocking, x, out, dtype, first, second, third)
        key.planner, key.arguments[0] = <PyObject*>planner, <PyObject*>first
        key.arguments[1], key.arguments[2] = <PyObject*>second, <PyObject*>third
        recent = self._recent
        plan = <Plan>recent[slot_of(&key)]
        if plan is None or memcmp(&plan.key, &key, sizeof(Key)):
            plan = self.plan(
                planner, spec_of(&key.x), spec_of(&key.out), first, second, third
            )
            if plan.is_cached:
                plan.key = key
                plan.key_objects = planner, first, second, third, x_dtype, out_dtype
                recent[slot_of(&key)] = plan
        if x is _NO_INPUT:
            x = None
        elif out is None:
            if plan.shape is not None:
                out = self._empty(plan.shape, x_dtype)
        elif (
            source.start < target.start + target.nbytes
            and target.start < source.start + source.nbytes
            and not (plan.works_in_place and source.start == target.start)
        ):
            x = x.copy()
        return self._admit(plan, blocking, x, out, None)

    cpdef Plan plan(self, planner, x_spec, out_spec, first, second, third):
        cdef Plan plan
        key = planner, x_spec, out_spec, first, second, third
        plans, is_hashable = self._plans, True
        try:
            return plans[key]
        except KeyError:
            pass
        except TypeError:  # An unhashable argument. If it is invalid, the planner raises.
            is_hashable = False
        plan = self.make_plan(*key)
        if is_hashable:
            if self._plans_weight >= MAX_PLANS:
                plans.clear()
                self._plans_weight = 0
            self._plans_weight += 1 + (plan.nbytes >> 22)
            plans[key], plan.is_cached = plan, True
        return plan

    def execute(self, Plan plan, bint blocking, src, dst, deliver):
        return self._admit(plan, blocking, src, dst, deliver)

    cdef _admit(self, Plan plan, bint blocking, src, dst, deliver):
        if self._recorder.owner == <unsigned long>PyThread_get_thread_ident():
            return self._execute(plan, blocking, src, dst, deliver)
        with self.context.admit():
            return self._execute(plan, blocking, src, dst, deliver)

    cdef _execute(self, Plan plan, bint blocking, src, dst, deliver):
        cdef Recorder recorder = self._recorder
        cdef AbortSignal abort_signal = self.abort_signal
        cdef Call call, send = None
        if abort_signal.is_set:
            self.raise_if_aborted()
        if not blocking:
            if type(plan.schedule) is not HostCompositeSchedule:
                return self._start(plan, abort_signal, src, dst, deliver)
            # Starting runs Python code, so only a lock keeps the calls in the order of their tags.
            with self._starting:
                return self._start(plan, abort_signal, src, dst, deliver)
        if plan.send_signature is not None:
            send = recorder.begin(plan.send_signature, plan.send_nbytes)
        call = recorder.begin(plan.signature, plan.nbytes)
        if send is not None:
            call.partner, call.send_tag = send, send.tag
        recorder.enter(call, call.started)
        try:
            result = plan.schedule.run(call, src, dst)
        except BaseException as error:
            self.context.fail_call(abort_signal, error)
            raise
        finally:
            call.finished = recorder.leave(call)
            call.signature.stats.seconds += call.finished - call.started
            if send is not None:
                send.finished = call.finished
        return dst if deliver is None else deliver(result)

    cdef _start(self, Plan plan, AbortSignal abort_signal, src, dst, deliver):
        cdef Signature signature = plan.signature.nonblocking
        if signature is None:
            signature = plan.signature.nonblocking = self.nonblocking_signature(plan.signature)
        cdef Call call = self._recorder.begin(signature, plan.nbytes)
        try:
            work = plan.schedule.start(call, src, dst)
        except BaseException as error:
            self.context.fail_call(abort_signal, error)
            raise
        signature.stats.seconds += now() - call.started
        return Request(self.context, abort_signal, call, work, dst, deliver)

    cdef _inspect(self, array, bint is_written, ArrayKey* spec, Extent* extent):
        """Return the dtype, or False if the backend cannot use the array as it is."""
        if type(array) is not self._array_type:
            return False
        if self._device is not None:
            return self._inspect_on_device(array, spec, extent)
        cdef cnp.ndarray host = <cnp.ndarray>array
        cdef cnp.dtype dtype = <cnp.dtype>cnp.PyArray_DESCR(host)
        cdef int flags = cnp.NPY_ARRAY_CARRAY if is_written else cnp.NPY_ARRAY_CARRAY_RO
        cdef Py_ssize_t axis, nbytes = cnp.PyArray_ITEMSIZE(host)
        spec.dtype, spec.ndim = <PyObject*>dtype, cnp.PyArray_NDIM(host)
        if not (cnp.PyArray_CHKFLAGS(host, flags) and cnp.PyArray_ISNOTSWAPPED(host)):
            return False
        if spec.ndim > MAX_AXES or PyDataType_REFCHK(dtype) or cnp.PyDataType_HASFIELDS(dtype):
            return False
        for axis in range(spec.ndim):
            spec.shape[axis] = cnp.PyArray_DIM(host, axis)
            nbytes *= spec.shape[axis]
        extent[0] = Extent(cnp.PyArray_BYTES(host), nbytes)
        return dtype if nbytes else False

    cdef _inspect_on_device(self, array, ArrayKey* spec, Extent* extent):
        # Check contiguity by the strides, because CuPy is slow to build the flags.
        cdef tuple shape = array.shape, strides = array.strides
        cdef cnp.dtype dtype = array.dtype
        cdef Py_ssize_t axis, nbytes = dtype.itemsize
        spec.dtype, spec.ndim = <PyObject*>dtype, len(shape)
        if spec.ndim > MAX_AXES:
            return False
        for axis in range(spec.ndim - 1, -1, -1):
            if <Py_ssize_t>strides[axis] != nbytes:
                return False
            spec.shape[axis] = shape[axis]
            nbytes *= spec.shape[axis]
        memory = array.data
        if not nbytes or memory.device_id != self._device:
            return False
        extent[0] = Extent(<char*><size_t>memory.ptr, nbytes)
        return dtype
