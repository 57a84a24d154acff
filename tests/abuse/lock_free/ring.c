/* Two threads take turns to send bursts of frames through the engine's ring, one each way.
 *
 * Most bursts are a single frame, so no later frame makes up for a lost wake-up. Some overfill the
 * slots or the bulk area, so that the writer sleeps too.
 */
#include "threads.h"

#include "ring.h"

enum { ROUNDS = 10000, BULK_SIZE = 1 << 19 };

typedef struct {
    uint64_t number, length, unused;
} frame_header;
_Static_assert(sizeof(frame_header) == AIO_RING_HEADER, "the header has changed");

static char *memory[2];
static char pattern[BULK_SIZE];

static const char *payload_of(uint64_t number) { return pattern + number % 251; }

static void send_frame(int side, aio_ring *ring, uint64_t number, size_t length) {
    frame_header header = {number, length, 0};
    while (!aio_ring_has_room(ring, length)) {
        if (aio_ring_writer_sleep(ring, length)) wait_for_bell(side);
        aio_ring_writer_wake(ring);
    }
    memcpy(aio_ring_payload(ring, length), payload_of(number), length);
    if (aio_ring_publish(ring, &header, length)) ring_bell(!side);
}

static void receive_frame(int side, aio_ring *ring, uint64_t number, size_t length) {
    frame_header header;
    for (int spins = number % 4 * 20; !aio_ring_readable(ring); spins--) {
        if (spins > 0) continue;
        if (aio_ring_reader_sleep(ring)) wait_for_bell(side);
        aio_ring_reader_wake(ring);
    }
    aio_ring_header(ring, &header);
    if (header.number != number || header.length != length) fail("wrong header");
    if (memcmp(aio_ring_payload(ring, length), payload_of(number), length)) fail("wrong payload");
    if (aio_ring_consume(ring, length)) ring_bell(!side);
}

static void take_turns(int side) {
    static const uint32_t longest[] = {AIO_RING_INLINE, AIO_RING_INLINE, 200, BULK_SIZE / 4};
    aio_ring rings[2];
    uint64_t dice = 1, number = 0; /* both sides roll alike */
    for (int way = 0; way < 2; way++) aio_ring_open(&rings[way], memory[way], BULK_SIZE);
    for (int round = 0; round < ROUNDS; round++) {
        int sender = round % 2, is_flood = roll(&dice, 200) == 0;
        uint32_t limit = longest[roll(&dice, is_flood || round % 16 == 0 ? 4 : 3)];
        uint32_t frames = !is_flood ? 1 : limit > 200 ? 50 : 2 * AIO_RING_SLOTS;
        while (frames--)
            (side == sender ? send_frame : receive_frame)(side, &rings[sender], number++,
                                                          roll(&dice, limit + 1));
    }
}

int main(void) {
    uint64_t dice = 2;
    for (size_t index = 0; index < sizeof pattern; index++) pattern[index] = roll(&dice, 256);
    for (int way = 0; way < 2; way++)
        memory[way] = memset(aligned_alloc(4096, aio_ring_size(BULK_SIZE)), 0,
                             aio_ring_size(BULK_SIZE));
    run_threads(2, take_turns);
    return 0;
}
