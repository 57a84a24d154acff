# A frame is this header, then `length` bytes. A link reads only `length`, and the frames of the
# two kinds below. The other fields and kinds belong to messages/wire.pxd.

cdef struct Header:
    uint8_t kind
    uint8_t flags
    uint16_t format
    uint32_t length
    uint32_t context
    uint32_t number
    uint64_t tag

cdef enum:
    FRAME_DATA = 5  # the next bytes of transfer `number`; a link may cut it into shorter frames
    FRAME_PICKUP = 15  # says where the next bytes of transfer `number` lie in the sender's memory
    MAX_DATA_FRAME = MiB  # for a link that sends from, and reads into, the user's own memory
    MAX_OPENING = 64  # the header and payload of a frame that goes out with the next
