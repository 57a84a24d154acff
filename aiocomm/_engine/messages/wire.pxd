# The kinds of frame, and what they carry. Change them together with WIRE_VERSION and
# docs/internals/protocol.md.

cdef enum FrameKind:
    FRAME_MESSAGE = 1  # a whole message; its `number` is the size of the metadata
    FRAME_BEGIN = 2
    FRAME_START = 3
    FRAME_PULL = 4
    # 5 is FRAME_DATA, in links/frame.pxd.
    FRAME_ABORT = 6
    FRAME_REFUSE = 7
    FRAME_ACK = 8
    FRAME_CREDIT = 9
    FRAME_REFUND = 10
    FRAME_FLUSH = 11
    FRAME_CLOSING = 12
    FRAME_CLOSE = 13
    FRAME_CANCEL = 14
    # 15 is FRAME_PICKUP, in links/frame.pxd. In the rest, `number` is that of a stream.
    FRAME_WINDOW = 16
    FRAME_END = 17
    FRAME_SUBSCRIBED = 18
    FRAME_SKIP = 19

# These share a byte with the flags in buffers/layout.pxd.
cdef enum:
    FLAG_DEFERRED = 8
    FLAG_ACK_DELIVERY = 16
    FLAG_ACK_MATCH = 32
    FLAG_ACK = FLAG_ACK_DELIVERY | FLAG_ACK_MATCH

cdef struct Envelope:  # the payload of FRAME_BEGIN
    uint64_t body_size
    uint64_t meta_size
    uint64_t fingerprint

# Every worker opens these matching contexts first. Communicators take the later numbers.
cdef enum:
    CONTEXT_MESSAGES = 0
    CONTEXT_CALLS = 1
    CONTEXT_REPLIES = 2
    CONTEXT_ITEMS = 3  # of streams, whose number is the lower half of the tag
    FIRST_GROUP_CONTEXT = 4
    CONTEXTS_PER_GROUP = 3  # of which the first is for the user's messages

cdef enum:
    INITIAL_MESSAGE_CREDIT = 16
    SMALL_MESSAGE = 16 * KiB
    MESSAGE_OVERHEAD = 320


cdef inline uint64_t charge_for(uint64_t size) noexcept:
    # The record of a small message weighs as much as its bytes, so credit pays for that too.
    return size + MESSAGE_OVERHEAD if size < SMALL_MESSAGE else size


cdef inline Header make_header(uint8_t kind, uint32_t number, uint64_t tag) noexcept:
    return Header(kind=kind, flags=0, format=0, length=0, context=0, number=number, tag=tag)


cdef inline bint is_users_context(uint32_t context) noexcept:
    """Whether its messages stand for something that the user has sent, one for one."""
    if context < FIRST_GROUP_CONTEXT:
        return context != CONTEXT_ITEMS
    return (context - FIRST_GROUP_CONTEXT) % CONTEXTS_PER_GROUP == 0
