"""As much of CuPy as aiocomm and its tests use, on host memory and threads.

Streams really run later than their callers. Device addresses are invalid on the host, and freed
memory is overwritten, so a read of the wrong memory or at the wrong time shows. It also keeps these
rules of CUDA:

- The current device and stream belong to a thread, and using a device opens a context there.
- A stream is destroyed with its object.
"""

import concurrent.futures
import ctypes
import itertools
import threading
import types
import weakref

import numpy as np

DEVICE_SHIFT = 56
_ADDRESS_BITS = (1 << DEVICE_SHIFT) - 1


def bytes_at(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address & _ADDRESS_BITS))


class Allocation(np.ndarray):
    def __del__(self):
        if self.base is None:
            ctypes.memset(self.ctypes.data, 0xEE, self.nbytes)


class Machine(threading.local):
    device = 0
    has_context = False
    streams = ()


def make_cupy(stack):
    """The module `cupy`, with `contexts` added. Closing `stack` ends its threads."""
    local, contexts, counter = Machine(), set(), itertools.count(3)
    streams, events = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()

    def use_device(number=None):
        local.device, local.has_context = local.device if number is None else number, True
        contexts.add(local.device)
        return local.device

    class Device:
        def __init__(self, number):
            self.id, self.pci_bus_id = number, f"0000:{number:02}:00.0"

        def __enter__(self):
            self._outer = local.device
            use_device(self.id)

        def __exit__(self, *exception):
            use_device(self._outer)

    class Event:
        def __init__(self, block=False, disable_timing=False):
            use_device()
            self.ptr = next(counter)
            events[self.ptr] = self

        @property
        def done(self):
            use_device()
            return self.passed.done()

        def synchronize(self):
            use_device()
            self.passed.result()

    class Stream:
        def __init__(self, non_blocking=False):
            self.ptr = next(counter)
            self.submit = stack.enter_context(concurrent.futures.ThreadPoolExecutor(1)).submit
            streams[self.ptr] = self

        @staticmethod
        def from_external(foreign):
            return streams[foreign.__cuda_stream__()[1]]

        def __enter__(self):
            local.streams += ((local.device, self),)
            return self

        def __exit__(self, *exception):
            local.streams = local.streams[:-1]

        def wait_event(self, event):
            self.submit(event.passed.result)

        def launch_host_func(self, function, argument):
            self.submit(function, argument)

        def synchronize(self):
            self.submit(int).result()

    default = streams[0] = streams[1] = Stream()
    default.ptr = 0

    def current(device=-1):
        device = local.device if device == -1 else device
        return dict(local.streams).get(device, default)

    class Array:
        def __init__(self, host, device):
            self._host, self._device = host, device
            self.shape, self.dtype = host.shape, host.dtype
            self.data = types.SimpleNamespace(ptr=host.ctypes.data | (device + 1) << DEVICE_SHIFT)

        @property
        def __cuda_array_interface__(self):
            facts = {"data": (self.data.ptr, False), "stream": current().ptr or 1, "version": 3}
            return self._host.__array_interface__ | facts

        def __dlpack_device__(self):
            return 2, self._device

        def __getitem__(self, index):
            return Array(self._host[index], self._device)

        def reshape(self, shape):
            return Array(self._host.reshape(shape), self._device)

        def view(self, dtype):
            return Array(self._host.view(dtype), self._device)

    def empty(shape, dtype):
        return Array(np.asarray(Allocation(shape, dtype)), use_device())

    class NdarrayType(type):
        def __instancecheck__(cls, value):
            return type(value) is Array

        def __call__(cls, *arguments):
            return array_on(*arguments)

    def from_dlpack(producer):
        return producer.__dlpack__(stream=current().ptr or 1)

    def array_on(shape, dtype, memory, strides):
        flat = bytes_at(memory.address, np.prod(shape) * np.dtype(dtype).itemsize).view(dtype)
        host = flat.reshape(shape)
        if strides is not None:
            host = np.lib.stride_tricks.as_strided(flat, shape, strides)
        return Array(host, memory.device)

    def copyto(to, source):
        current().submit(np.copyto, to._host, source._host)

    def ascontiguousarray(array):
        if array._host.flags.c_contiguous:
            return array
        copyto(packed := empty(array.shape, array.dtype), array)
        return packed

    def asarray(host):
        array = empty(host.shape, host.dtype)
        array._host[...] = host
        return array

    def asnumpy(array):
        current().synchronize()
        return array._host.copy()

    def copy_async(to, source, nbytes, kind, stream):
        streams[stream].submit(ctypes.memmove, to & _ADDRESS_BITS, source & _ADDRESS_BITS, nbytes)

    def record(event, stream):
        events[event].passed = streams[stream].submit(int)

    def unowned(address, size, owner, device):
        return types.SimpleNamespace(address=address, device=device)

    def attributes(address):
        return types.SimpleNamespace(device=(address >> DEVICE_SHIFT) - 1)

    runtime = module(
        memcpyAsync=copy_async,
        memcpyDefault=4,
        eventRecord=record,
        pointerGetAttributes=attributes,
        setDevice=use_device,
        getDevice=lambda: local.device,
        getDeviceCount=lambda: 4,
    )
    cuda = module(
        Device,
        Event,
        Stream,
        runtime=runtime,
        driver=module(ctxGetCurrent=lambda: int(local.has_context)),
        get_current_stream=current,
        alloc_pinned_memory=lambda nbytes: Allocation(nbytes, np.uint8),
        UnownedMemory=unowned,
        MemoryPointer=lambda memory, offset: memory,
    )
    functions = empty, from_dlpack, copyto, ascontiguousarray, asarray, asnumpy
    ndarray = NdarrayType("ndarray", (), {})
    return module(*functions, ndarray, cuda=cuda, contexts=contexts, streams=streams)


def module(*named, **others):
    made = types.ModuleType("simulated")
    vars(made).update({each.__name__: each for each in named}, **others)
    return made
