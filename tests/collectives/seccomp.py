"""A seccomp filter, as a container's profile has, for reading another process's memory."""

import ctypes
import errno
import platform

REFUSE, KILL = 0x0005_0001, 0x8000_0000
_READ_CALL = {"x86_64": 310, "aarch64": 270}[platform.machine()]

_FILTER = """\
import ctypes, struct
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, {call}), (6, 0, 0, {verdict}), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0
"""


def filter_reads(verdict):
    """Code for a peer process, after which process_vm_readv gets `verdict` there."""
    return _FILTER.format(call=_READ_CALL, verdict=verdict)


def may_read(process):
    """Whether a read of that process gets as far as finding that address 0 is unmapped."""
    byte, pair = ctypes.c_char(), ctypes.c_size_t * 2
    arguments = pair(ctypes.addressof(byte), 1), 1, pair(0, 1), 1, 0
    ctypes.CDLL(None, use_errno=True).syscall(_READ_CALL, process, *arguments)
    return ctypes.get_errno() == errno.EFAULT
