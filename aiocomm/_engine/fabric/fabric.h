/* Everything that touches a libfabric provider once its endpoint is open.
 *
 * A port is a worker's endpoint, and a flow is one link's traffic through it. This is plain C that
 * runs under the GIL and calls no Python. So it can be entered from a finalizer, or from another
 * worker's thread, which is what lets a cancellation wait for the provider wherever it happens.
 */
#ifndef AIOCOMM_FABRIC_H
#define AIOCOMM_FABRIC_H

#include <stdbool.h>

#include "abi.h"

/* On the wire, a packet is this prefix and then whole frames. With no frames it only acknowledges,
 * and its `number` is that of the sender's latest probe. */
typedef struct {
    uint64_t token; /* the receiving flow's: random bits above its place in the port's table */
    uint32_t number, acknowledged;
} aio_prefix;

/* A frame between the two links themselves. It is laid out like any frame's header. */
typedef struct {
    uint8_t kind, flags;
    uint16_t unused;
    uint32_t length, also_unused, number;
    uint64_t serial;
} aio_notice;

enum {
    AIO_OFFER = 32, /* Read this extent of transfer `number`. */
    AIO_ANSWER,     /* I have stopped reading it. With flags, I have all of it. */
    AIO_COMMIT,     /* What you have read counts. */
    AIO_WITHDRAW,   /* It does not. */
    AIO_REVOKE,     /* Every key to a region that I have given you is void. */
    AIO_RELEASE,    /* I use none of them. */
    AIO_FENCE,      /* A write of mine was cut off, and may still land. Close your port. */
    AIO_NUDGE,      /* It only wants to be acknowledged. */
};

typedef struct {
    uint64_t address, key, length;
} aio_extent;

typedef struct aio_registration {
    ofi_fid_mr *mr; /* or NULL, which it also becomes when the port is closed */
    struct aio_registration *next, **place;
} aio_registration;

/* The start of whatever a completion refers to. */
typedef struct {
    ofi_context2 providers_own;
    enum { AIO_SENDING, AIO_RECEIVING, AIO_TRANSFERRING } kind;
    uint64_t token;
} aio_work;

typedef struct aio_packet {
    aio_work work;
    struct aio_packet *next;
    struct aio_slab *slab;
    uint32_t length; /* with the prefix */
    bool is_listed, is_in_provider, is_awaited;
    aio_prefix prefix;
    char frames[];
} aio_packet;

typedef struct {
    aio_packet *first, *last;
    size_t count;
} aio_packets;

typedef enum { AIO_SMALL, AIO_FULL, AIO_INCOMING, AIO_POOLS } aio_pool;
enum { AIO_SMALL_PACKET = 256 };

typedef struct {
    void *fabric, *domain, *addresses, *queue, *endpoint, *events; /* The last may be NULL. */
    bool repeats_errors; /* An error completion does not mean that the operation is over. */
    int64_t identity; /* a hash of its address, which is not 0 */
    uint64_t mr_mode, key_mask, write_flags;
    size_t inject_size, packet_size, receives;
    bool sends_by_itself; /* It goes on sending while the loop is blocked. */
    int tcp_watcher; /* the wait descriptor, if it is the tcp provider, or else -1 */
    const char *tcp_address;
    size_t tcp_address_size;
} aio_provider;

typedef struct aio_port {
    aio_provider provider; /* Its `endpoint` is NULL while the port is closed. */
    struct aio_port *next;
    int process, doorbell;
    uint64_t last_key;
    aio_registration *registrations;
    struct aio_slab *slabs, *roomy[AIO_POOLS];
    size_t posted, failed_sends;
    bool is_closing;
    struct aio_flow **flows, *with_news;
    size_t flow_places;
} aio_port;

typedef enum { AIO_IDLE, AIO_WANTED, AIO_RUNNING, AIO_SUCCEEDED, AIO_FAILED } aio_state;

/* A read or a write of the peer's memory. */
typedef struct {
    aio_work work;
    aio_state state;
    aio_registration registration;
    char *data;
    aio_extent extent;
    bool writes;
} aio_transfer;

typedef struct aio_flow {
    aio_port *port;
    void *owner;
    uint64_t token, peer_token, peer;
    int socket; /* of the TCP connection to the peer, or -1 */
    struct aio_flow *next_with_news;
    bool has_news, needs_poll, is_out_of_memory;

    bool knows_peer; /* `peer` is in the open port's table of addresses */
    int64_t neighbour; /* the identity of the peer's port, if that is in this process */
    bool is_detoured; /* Its packets go through the TCP connection. */
    aio_packets unacknowledged;
    aio_packet *unsent; /* the first of those that the provider has not taken */
    uint32_t sent;
    size_t weight_sent, sends_awaited;
    bool has_spoken, was_refused, owes_probe;
    uint32_t probe, peers_probe;

    aio_packets inbox, early;
    uint32_t accepted, delivered;
    size_t weight_delivered; /* since the last acknowledgement */

    aio_registration offered;
    uint64_t offer, offer_answered;
    bool offer_was_read;
    aio_transfer pickup;
    uint64_t peers_offer, peers_offer_withdrawn, peers_offer_answered;

    aio_transfer access;
    uint64_t revoked, released, peer_revoked, peer_released;
    uint32_t fences_due;
} aio_flow;

/* port.c */
void aio_port_start(aio_port *port, int doorbell, uint64_t seed);
bool aio_port_open(aio_port *port, const aio_provider *provider);
void aio_port_close(aio_port *port);
bool aio_port_insert(aio_port *port, const char *address, uint64_t *peer);
void aio_port_greet(aio_port *port, uint64_t peer);
bool aio_is_open_here(int64_t identity);
void aio_port_end(aio_port *port);
int aio_port_progress(aio_port *port);
void aio_progress_everywhere(void);
void aio_ring_every_port(void);
bool aio_port_may_sleep(aio_port *port);
bool aio_port_add(aio_port *port, aio_flow *flow, uint64_t random);
void aio_port_remove(aio_flow *flow);
aio_flow *aio_port_find(aio_port *port, uint64_t token);
aio_flow *aio_port_take_news(aio_port *port);
void aio_flow_note_news(aio_flow *flow);

/* memory.c */
bool aio_register(aio_port *port, aio_registration *registration, const void *data, size_t length,
                  uint64_t access);
bool aio_expose(aio_port *port, aio_registration *registration, const void *data, size_t length,
                bool is_writable, aio_extent *extent);
void aio_deregister(aio_registration *registration);
aio_packet *aio_packet_take(aio_port *port, aio_pool pool);
void aio_packet_release(aio_port *port, aio_packet *packet);
bool aio_packet_register(aio_port *port, aio_packet *packet, void **descriptor);
void aio_pools_reclaim(aio_port *port);
void aio_pools_trim(aio_port *port);

/* flow.c */
aio_packet *aio_flow_new_packet(aio_flow *flow, size_t frame_bytes);
void aio_flow_send(aio_flow *flow, aio_packet *packet);
void aio_flow_notify(aio_flow *flow, int kind, int flags, uint64_t serial);
bool aio_flow_transmit(aio_flow *flow);
bool aio_flow_has_window(const aio_flow *flow);
void aio_flow_acknowledge(aio_flow *flow);
void aio_flow_detour(aio_flow *flow);
void aio_flow_forget_oldest(aio_flow *flow);
void aio_flow_on_sent(aio_port *port, aio_packet *packet, bool succeeded);
void aio_flow_accept(aio_flow *flow, aio_packet *packet);
void aio_flow_accept_copy(aio_flow *flow, const char *bytes, size_t length);
void aio_flow_delivered(aio_flow *flow);
void aio_flow_empty(aio_flow *flow);

/* transfer.c */
void aio_transfer_start(aio_flow *flow, aio_transfer *transfer, char *data, aio_extent extent,
                        bool writes);
void aio_transfer_retry(aio_flow *flow, aio_transfer *transfer);
void aio_transfer_end(aio_flow *flow, aio_transfer *transfer, bool succeeded);
void aio_transfer_stop(aio_flow *flow, aio_transfer *transfer);
void aio_flow_on_notice(aio_flow *flow, const aio_notice *notice);
void aio_flow_answer(aio_flow *flow, uint64_t offer, bool has_read);
void aio_flow_await_answer(aio_flow *flow);
void aio_flow_await_release(aio_flow *flow);

#endif
