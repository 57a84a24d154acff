"""Starting a command that the kernel kills when its parent dies.

The child first runs this file as a script, which sets that up and then becomes the command. Doing
it in `preexec_fn` could deadlock in a process that has threads. The script must not import aiocomm.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def wrap(*command: str) -> list[str]:
    """Return a command line that runs `command`, for this process to start.

    The kernel ties the child to the thread that starts it, so that thread must outlive the child.
    """
    return [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]


def tie_to(parent: int) -> None:
    """Have the kernel kill this process when the thread of `parent` that started it ends."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        sys.exit(f"cannot tie this process to its parent: {os.strerror(ctypes.get_errno())}")
    # No signal comes from a parent that died before the call above.
    if os.getppid() != parent:
        sys.exit(1)


def _become(parent: str, *command: str) -> None:
    tie_to(int(parent))
    # Python ignores these two, and exec would pass that on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


if __name__ == "__main__":
    _become(*sys.argv[1:])
