"""The messages between a pool and one of its processes. Both are the same release.

The pool sends a list of calls, each `(number, mode, target, data, buffers, upload)`, or before
them a dict with the `revisions` that they need. The process answers each call that it has claimed
with `(number, status, data, buffers, seconds)`.

Items move in an ordinary stream, which their reader opens with the call's number.
"""

# A call's mode.
CALL, STREAM, SETUP = range(3)
# A reply's status. A stream's last reply follows the one that says that its items can be read.
RETURNED, RAISED, STREAMING = range(3)

CANCEL_TAG = 1
"""Its messages are the numbers of running calls that nobody wants."""

ITEMS_HANDLER = "items"
