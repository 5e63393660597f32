"""Messages over a non-blocking socket: each is its tag and its size, and then its bytes."""

import ssl

from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EAGAIN, ECONNRESET, EINTR, EIO, errno
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, memmove

from ccl_session.backends.host.link cimport POLLIN, POLLOUT, OrderedLink, Transfer, pollfd

cdef extern from "<sys/socket.h>" nogil:
    enum:
        MSG_NOSIGNAL
    ssize_t socket_send "send" (int fd, const void* data, size_t nbytes, int flags)
    ssize_t socket_recv "recv" (int fd, void* data, size_t nbytes, int flags)

cdef enum:
    # Up to this size, copying the data next to the header is cheaper than a second system call.
    JOINED_BYTES = 16384
    HEADER_BYTES = 16
    # Some systems refuse to transfer more than this in one call.
    MAX_CALL_BYTES = 1 << 30


cdef class SocketLink(OrderedLink):
    cdef readonly object sock
    cdef int _fd
    # The header of the outbox's first message, with its data if that is short.
    cdef char _outgoing[HEADER_BYTES + JOINED_BYTES]
    cdef size_t _outgoing_start, _outgoing_end
    # Bytes that were read together with a header, and are not consumed yet.
    cdef char _incoming[HEADER_BYTES + JOINED_BYTES]
    cdef size_t _incoming_start, _incoming_end

    def __init__(self, int peer):
        self.peer, self._fd = peer, -1

    def attach(self, sock):
        self.sock, self._fd = sock, sock.fileno()

    cdef bint progress(self, bint drain) noexcept nogil:
        cdef bint moved = self.write()
        return self._read(drain) or moved

    cdef bint prepare_sleep(self, pollfd* watched, bint drain) noexcept nogil:
        watched.events = (POLLIN if drain or self.receives else 0) | (POLLOUT if self.sends else 0)
        if watched.events:
            watched.fd = self._fd
        return True

    cdef bint write(self) noexcept nogil:
        cdef Transfer* transfer
        cdef size_t sent
        cdef bint moved = False
        while self.outbox.head != NULL and self._fd >= 0:
            transfer = self.outbox.head
            if not self._outgoing_end:
                self._stage(transfer)
            if self._outgoing_start < self._outgoing_end:
                sent = self.send_bytes(
                    self._outgoing + self._outgoing_start, self._outgoing_end - self._outgoing_start
                )
                self._outgoing_start += sent
            else:
                sent = self.send_bytes(
                    transfer.data + transfer.offset,
                    min(transfer.nbytes - transfer.offset, <size_t>MAX_CALL_BYTES),
                )
                transfer.offset += sent
            if not sent:
                break
            moved = True
            if self._outgoing_start == self._outgoing_end and transfer.offset == transfer.nbytes:
                self._outgoing_start = self._outgoing_end = 0
                self.complete_send()
        return moved

    cdef void _stage(self, Transfer* transfer) noexcept nogil:
        cdef uint64_t header[2]
        header[0], header[1] = transfer.tag, transfer.nbytes
        memcpy(self._outgoing, header, HEADER_BYTES)
        if 0 < transfer.nbytes <= JOINED_BYTES:
            memcpy(self._outgoing + HEADER_BYTES, transfer.data, transfer.nbytes)
            transfer.offset = transfer.nbytes
        self._outgoing_end = HEADER_BYTES + transfer.offset

    cdef bint _read(self, bint drain) noexcept nogil:
        cdef uint64_t header[2]
        cdef Transfer* transfer
        cdef size_t held, missing, received
        cdef bint moved = False
        while (self.receives or drain) and self._fd >= 0 and not self.error:
            transfer, held = self.arriving, self._incoming_end - self._incoming_start
            if transfer == NULL and held >= HEADER_BYTES:
                memcpy(header, self._incoming + self._incoming_start, HEADER_BYTES)
                self._incoming_start += HEADER_BYTES
                self.begin_arrival(header[0], header[1])
            elif transfer == NULL:
                memmove(self._incoming, self._incoming + self._incoming_start, held)
                received = self.receive_bytes(self._incoming + held, sizeof(self._incoming) - held)
                self._incoming_start, self._incoming_end = 0, held + received
                if not received:
                    break
            else:
                missing = transfer.nbytes - transfer.offset
                if held or not missing:
                    held = min(held, missing)
                    self.consume(transfer, self._incoming + self._incoming_start, held)
                    self._incoming_start += held
                else:
                    received = self.receive_bytes(
                        transfer.data + transfer.offset, min(missing, <size_t>MAX_CALL_BYTES)
                    )
                    transfer.offset += received
                    if not received:
                        break
                if transfer.offset == transfer.nbytes:
                    self.complete_receive(transfer)
            moved = True
        return moved

    # Both return 0 if the socket would block, and after a failure.

    cdef size_t send_bytes(self, char* data, size_t nbytes) noexcept nogil:
        return self._outcome(socket_send(self._fd, data, nbytes, MSG_NOSIGNAL))

    cdef size_t receive_bytes(self, char* data, size_t nbytes) noexcept nogil:
        return self._outcome(socket_recv(self._fd, data, nbytes, 0))

    cdef size_t _outcome(self, ssize_t moved) noexcept nogil:
        if moved == 0:
            self.error = ECONNRESET
        elif moved < 0 and errno != EAGAIN and errno != EINTR:
            self.error = errno
        return max(moved, 0)

    def close(self):
        OrderedLink.close(self)
        self._fd = -1
        if self.sock is not None:
            self.sock.close()


cdef class TlsLink(SocketLink):
    """A link over TLS. It goes through Python's ssl module, so each transfer takes the GIL."""

    cdef object _failure

    cdef size_t send_bytes(self, char* data, size_t nbytes) noexcept nogil:
        with gil:
            return self._move(self.sock.send, PyMemoryView_FromMemory(data, nbytes, PyBUF_READ))

    cdef size_t receive_bytes(self, char* data, size_t nbytes) noexcept nogil:
        with gil:
            view = PyMemoryView_FromMemory(data, nbytes, PyBUF_WRITE)
            return self._move(self.sock.recv_into, view)

    cdef size_t _move(self, method, view) noexcept:
        try:
            return self._outcome(method(view))
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except BaseException as error:
            self.error, self._failure = EIO, str(error)
        return 0

    def describe_failure(self):
        if self._failure is None:
            return SocketLink.describe_failure(self)
        return f"the connection to rank {self.peer} failed: {self._failure}"
