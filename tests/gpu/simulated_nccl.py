"""As much of NCCL as aiocomm uses, on the simulated device. It keeps these rules:

- Starting waits for every rank, for ever.
- A collective that has failed does not complete until its communicator is aborted.
- One thread makes all of a communicator's calls.
- A GPU has one collective at a time, which is the one way to be sure of their order on all ranks.
"""

import collections
import secrets
import threading

import ml_dtypes
import numpy as np

from tests.gpu.simulated import bytes_at, module

_TYPES = ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16]
_OPS = [np.sum, np.prod, np.max, np.min, np.mean]


def make_nccl(cupy, stack):
    """The module `cupy.cuda.nccl`. Closing `stack` fails if a rule was broken."""
    inputs_by_id, local = collections.defaultdict(dict), threading.local()
    kernels, broken_rules, barriers = collections.Counter(), [], []

    def end():
        for barrier in barriers:
            barrier.abort()
        assert not broken_rules

    stack.callback(end)

    class NcclCommunicator:
        def __init__(self, size, unique_id, rank):
            self._rank, self._size, self._inputs = rank, size, inputs_by_id[unique_id]
            self._device, self._thread = cupy.cuda.runtime.getDevice(), threading.get_ident()
            self._is_aborted, self._kernel = threading.Event(), None
            self._barrier = self._inputs.setdefault("barrier", threading.Barrier(size))
            barriers.append(self._barrier)
            self._barrier.wait()

        def _enter(self):
            if threading.get_ident() != self._thread:
                broken_rules.append("two threads used one communicator")

        def _launch(self, stream, source, count, datatype, result, combine):
            def run():
                try:
                    dtype = np.dtype(_TYPES[datatype])
                    self._inputs[self._rank] = bytes_at(source, count * dtype.itemsize).view(dtype)
                    self._barrier.wait()
                    inputs = np.array([self._inputs[rank] for rank in range(self._size)])
                    self._barrier.wait()
                    answer = combine(inputs).astype(dtype).ravel().view(np.uint8)
                    bytes_at(result, answer.size)[:] = answer
                except threading.BrokenBarrierError:
                    self._is_aborted.wait(60)
                finally:
                    kernels[self._device] -= 1

            self._enter()
            kernels[self._device] += 1
            if kernels[self._device] > 1:
                broken_rules.append("two collectives were on one GPU at once")
            self._kernel = cupy.streams[stream].submit(run)

        def _share(self, array):
            return np.split(array, self._size, -1)[self._rank]

        def allReduce(self, source, result, count, datatype, op, stream):
            self._launch(stream, source, count, datatype, result, lambda x: _OPS[op](x, 0))

        def reduce(self, source, result, count, datatype, op, root, stream):
            self.allReduce(source, result, count, datatype, op, stream)

        def reduceScatter(self, source, result, count, datatype, op, stream):
            whole = stream, source, count * self._size, datatype
            self._launch(*whole, result, lambda x: self._share(_OPS[op](x, 0)))

        def broadcast(self, source, result, count, datatype, root, stream):
            self._launch(stream, source, count, datatype, result, lambda x: x[root])

        def allGather(self, source, result, count, datatype, stream):
            self._launch(stream, source, count, datatype, result, lambda x: x)

        def send(self, source, count, datatype, peer, stream):
            local.pieces[peer] = source

        def recv(self, result, count, datatype, peer, stream):
            """Only for a group in which each rank trades equal, adjacent pieces with all."""
            if peer == self._size - 1:
                assert local.pieces == {r: local.pieces[0] + r * count for r in range(self._size)}
                whole = stream, local.pieces[0], count * self._size, datatype
                self._launch(*whole, result - peer * count, self._share)

        def abort(self):
            self._enter()
            self._is_aborted.set()
            self._barrier.abort()
            if self._kernel is not None:
                self._kernel.result()

        def destroy(self):
            self._enter()
            self._inputs.pop(self._rank, None)

        def check_async_error(self):
            self._enter()
            if self._barrier.broken:
                raise RuntimeError("NCCL_ERROR_REMOTE_ERROR")

    return module(
        NcclCommunicator,
        available=True,
        barriers=barriers,
        get_unique_id=lambda: secrets.token_bytes(128),
        groupStart=lambda: setattr(local, "pieces", {}),
        groupEnd=lambda: delattr(local, "pieces"),
    )
