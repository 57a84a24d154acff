"""aiocomm's engine: everything that runs for each message.

It is one extension, because a message's path needs inlining. Its parts are in `_engine/`, and each
may use only those that are included before it. docs/design.md has a map.
"""

cimport cython

import asyncio
import collections
import collections.abc
import concurrent.futures
import contextvars
import copy
import functools
import gc
import logging
import math
import os
import ssl
import time
import traceback
import types
import zlib

import numpy as np

from aiocomm import messages as _messages
from aiocomm._kernels.atomic import ATOMIC_OPS
from aiocomm._kernels.dlpack import is_exported_writable
from aiocomm.arrays import (
    TENSOR_MOVED, DeviceArrayError, as_tensor, build_dtype, check_elements_apart, describe_dtype,
    dtype_of_torch, fingerprint, is_on_device, is_torch_tensor, plain_view, unviewable,
)
from aiocomm.current_streams import with_these_streams
from aiocomm.datatypes.kind import Encoded, Joined
from aiocomm.datatypes.pickled import PICKLED, refusal_to_unpickle
from aiocomm.datatypes.refusals import check_is_plain_container, locate, locate_in_call, unsendable
from aiocomm.datatypes.registry import KIND_OF_CLASS, KIND_OF_NAME, find_kind, kind_named
from aiocomm.errors import (
    AbortedError, AccessError, EndpointClosedError, LimitError, MismatchError, NotSupportedError,
    ProtocolError, RemoteError, StateError, TruncatedError, WouldBlockError, unrun_call,
)
from aiocomm.storages import storage_internals

cnp.import_array()

cdef object log = logging.getLogger("aiocomm.engine")
cdef object ANY = _messages.ANY, Status = _messages.Status, Message = _messages.Message
cdef object Reference = _messages.Reference

include "_engine/base/sections.pxi"
include "_engine/base/queue.pxi"
include "_engine/base/trace.pxi"
include "_engine/base/responder.pxi"

include "_engine/buffers/span.pxi"
include "_engine/buffers/layout.pxi"
include "_engine/buffers/blocks.pxi"
include "_engine/buffers/mapping.pxi"
include "_engine/buffers/loan.pxi"
include "_engine/buffers/dlpack.pxi"
include "_engine/buffers/acquire.pxi"
include "_engine/buffers/packer.pxi"
include "_engine/buffers/unpacker.pxi"
include "_engine/buffers/kinds.pxi"
include "_engine/buffers/encode.pxi"
include "_engine/buffers/decode.pxi"
include "_engine/buffers/operand.pxi"
include "_engine/buffers/device.pxi"

include "_engine/progress/loop_binding.pxi"
include "_engine/progress/waiter.pxi"
include "_engine/progress/patience.pxi"
include "_engine/progress/scheduler.pxi"
include "_engine/progress/operation.pxi"
include "_engine/progress/request.pxi"
include "_engine/progress/inline_task.pxi"
include "_engine/progress/trimmer.pxi"

include "_engine/links/frame_pool.pxi"
include "_engine/links/link.pxi"
include "_engine/links/pickup.pxi"
include "_engine/links/ring_link.pxi"
include "_engine/links/socket_link.pxi"
include "_engine/links/tls_link.pxi"

include "_engine/messages/wire.pxi"
include "_engine/messages/arguments.pxi"
include "_engine/messages/peer.pxi"
include "_engine/messages/credit.pxi"
include "_engine/messages/inbound.pxi"
include "_engine/messages/matching.pxi"
include "_engine/messages/receive.pxi"
include "_engine/messages/receiver.pxi"
include "_engine/messages/outflow.pxi"
include "_engine/messages/flush.pxi"
include "_engine/messages/send.pxi"
include "_engine/messages/sender.pxi"

include "_engine/streams/pace.pxi"
include "_engine/streams/item.pxi"
include "_engine/streams/inlet.pxi"
include "_engine/streams/reader.pxi"
include "_engine/streams/outlet.pxi"
include "_engine/streams/pouring.pxi"
include "_engine/streams/subscriber.pxi"
include "_engine/streams/topic.pxi"
include "_engine/streams/table.pxi"

include "_engine/calls/caller.pxi"
include "_engine/calls/terms.pxi"
include "_engine/calls/allowance.pxi"
include "_engine/calls/callee.pxi"
include "_engine/calls/streaming_caller.pxi"

include "_engine/memory/atomic.pxi"
include "_engine/memory/region.pxi"
include "_engine/memory/access.pxi"

include "_engine/fabric/port.pxi"
include "_engine/fabric/companion.pxi"
include "_engine/fabric/packet_link.pxi"
include "_engine/fabric/fabric_link.pxi"

include "_engine/endpoints/engine.pxi"
include "_engine/endpoints/channel.pxi"
include "_engine/endpoints/worker.pxi"
include "_engine/endpoints/endpoint.pxi"
include "_engine/endpoints/promise.pxi"
include "_engine/endpoints/survey.pxi"

include "_engine/collectives/signature.pxi"
include "_engine/collectives/arithmetic.pxi"
include "_engine/collectives/payload.pxi"
include "_engine/collectives/exchange_plan.pxi"
include "_engine/collectives/sequencer.pxi"
include "_engine/collectives/group.pxi"
include "_engine/collectives/sendrecv.pxi"
include "_engine/collectives/segment.pxi"
include "_engine/collectives/peer_memory.pxi"
include "_engine/collectives/pull_gauge.pxi"
include "_engine/collectives/schedule.pxi"
include "_engine/collectives/records.pxi"
include "_engine/collectives/workspace.pxi"
include "_engine/collectives/step_messages.pxi"
include "_engine/collectives/stall_timer.pxi"
include "_engine/collectives/executor.pxi"
include "_engine/collectives/communicator.pxi"
