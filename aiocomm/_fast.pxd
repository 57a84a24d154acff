# What the engine's parts declare, in the order of _fast.pyx.

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE, PyBuffer_FillInfo, PyObject_CheckBuffer
from cpython.bytes cimport (
    PyBytes_AS_STRING, PyBytes_CheckExact, PyBytes_FromStringAndSize, PyBytes_GET_SIZE,
)
from cpython.contextvars cimport PyContext_Copy, PyContext_Enter, PyContext_Exit, PyContextVar_Set
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE, PyList_New
from cpython.long cimport (
    PyLong_AsLongAndOverflow, PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLong,
    PyLong_CheckExact,
)
from cpython.memoryview cimport (
    PyMemoryView_FromMemory, PyMemoryView_FromObject, PyMemoryView_GET_BUFFER,
)
from cpython.number cimport PyNumber_Index
from cpython.object cimport PyObject, PyObject_GenericSetAttr, PyTypeObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE, PyTuple_New
from cpython.unicode cimport PyUnicode_AsEncodedString, PyUnicode_DecodeUTF8, PyUnicode_FromObject
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport (
    UINT32_MAX, UINT64_MAX, int8_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t,
)
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcmp, memcpy, memmove, memset
from posix.uio cimport iovec
from posix.unistd cimport getpid

from aiocomm._kernels.atomic cimport (
    ATOMIC_READ, FIRST_COMPARING_ATOMIC, atomic_function, find_atomic_kernel,
)
from aiocomm._kernels.copy cimport bulk_copy_kernel, copy_function
from aiocomm._kernels.reduce cimport Reduction, find_reduction
from aiocomm._system.cpython.awaiting cimport (
    accept_yielded, aio_install_await, aio_is_async_iterable, aio_is_awaitable, aio_is_task_wakeup,
)
from aiocomm._system.cpython.objects cimport (
    PyDict_GET_SIZE, ascii_of, deque_length, fill_new_sequence, is_unheld, new_record,
)
from aiocomm._system.cpython.sections cimport (
    aio_escape_finalizer, aio_in_section, aio_suspension, drop_after_section, enter_section,
    leave_section, prepare_sections, require_section, resume_sections, suspend_sections, thread_id,
)
from aiocomm._system.linux.clock cimport (
    aio_clock, aio_fence, aio_now, aio_recent, aio_relax, yield_to_other_processes,
)
from aiocomm._system.linux.doorbell cimport clear_doorbell, ring_doorbell
from aiocomm._system.linux.pages cimport (
    advise_huge_pages, discard_pages, map_aligned_pages, map_pages, populate_pages, unmap_pages,
)
from aiocomm._system.linux.process_memory cimport read_marked_memory, read_process_memory
from aiocomm._system.linux.responder cimport aio_start_responding, aio_stop_responding
from aiocomm._system.linux.socket_io cimport (
    has_unacknowledged_bytes, socket_cork, socket_receive, socket_send, socket_send_parts,
    socket_shut_down,
)

include "_engine/base/units.pxd"
include "_engine/base/sections.pxd"
include "_engine/base/queue.pxd"
include "_engine/base/trace.pxd"

include "_engine/buffers/span.pxd"
include "_engine/buffers/layout.pxd"
include "_engine/buffers/blocks.pxd"
include "_engine/buffers/mapping.pxd"
include "_engine/buffers/loan.pxd"
include "_engine/buffers/dlpack.pxd"
include "_engine/buffers/acquire.pxd"
include "_engine/buffers/msgpack.pxd"
include "_engine/buffers/packer.pxd"
include "_engine/buffers/unpacker.pxd"
include "_engine/buffers/kinds.pxd"
include "_engine/buffers/encode.pxd"
include "_engine/buffers/decode.pxd"
include "_engine/buffers/operand.pxd"
include "_engine/buffers/device.pxd"

include "_engine/progress/loop_binding.pxd"
include "_engine/progress/waiter.pxd"
include "_engine/progress/patience.pxd"
include "_engine/progress/scheduler.pxd"
include "_engine/progress/operation.pxd"
include "_engine/progress/request.pxd"
include "_engine/progress/inline_task.pxd"
include "_engine/progress/trimmer.pxd"

include "_engine/links/frame.pxd"
include "_engine/links/frame_pool.pxd"
include "_engine/links/link.pxd"
include "_engine/links/pickup.pxd"
include "_engine/links/ring_link.pxd"
include "_engine/links/socket_link.pxd"
include "_engine/links/tls_link.pxd"

include "_engine/messages/wire.pxd"
include "_engine/messages/arguments.pxd"
include "_engine/messages/peer.pxd"
include "_engine/messages/credit.pxd"
include "_engine/messages/inbound.pxd"
include "_engine/messages/matching.pxd"
include "_engine/messages/receive.pxd"
include "_engine/messages/receiver.pxd"
include "_engine/messages/outflow.pxd"
include "_engine/messages/flush.pxd"
include "_engine/messages/send.pxd"
include "_engine/messages/sender.pxd"

include "_engine/streams/pace.pxd"
include "_engine/streams/item.pxd"
include "_engine/streams/inlet.pxd"
include "_engine/streams/reader.pxd"
include "_engine/streams/outlet.pxd"
include "_engine/streams/pouring.pxd"
include "_engine/streams/subscriber.pxd"
include "_engine/streams/topic.pxd"
include "_engine/streams/table.pxd"

include "_engine/calls/caller.pxd"
include "_engine/calls/terms.pxd"
include "_engine/calls/allowance.pxd"
include "_engine/calls/callee.pxd"
include "_engine/calls/streaming_caller.pxd"

include "_engine/memory/atomic.pxd"
include "_engine/memory/region.pxd"
include "_engine/memory/access.pxd"

include "_engine/fabric/port.pxd"
include "_engine/fabric/companion.pxd"
include "_engine/fabric/packet_link.pxd"
include "_engine/fabric/fabric_link.pxd"

include "_engine/endpoints/engine.pxd"
include "_engine/endpoints/channel.pxd"
include "_engine/endpoints/worker.pxd"
include "_engine/endpoints/endpoint.pxd"
include "_engine/endpoints/promise.pxd"

include "_engine/collectives/signature.pxd"
include "_engine/collectives/arithmetic.pxd"
include "_engine/collectives/payload.pxd"
include "_engine/collectives/exchange_plan.pxd"
include "_engine/collectives/sequencer.pxd"
include "_engine/collectives/group.pxd"
include "_engine/collectives/sendrecv.pxd"
include "_engine/collectives/segment.pxd"
include "_engine/collectives/peer_memory.pxd"
include "_engine/collectives/pull_gauge.pxd"
include "_engine/collectives/schedule.pxd"
include "_engine/collectives/records.pxd"
include "_engine/collectives/workspace.pxd"
include "_engine/collectives/step_messages.pxd"
include "_engine/collectives/stall_timer.pxd"
include "_engine/collectives/executor.pxd"
include "_engine/collectives/communicator.pxd"
