/* One link's packets. They are numbered, and kept until the peer has acknowledged them.
 *
 * So the provider may complete them in any order, or lose them with its connection, and they can
 * always be sent again on a detour through TCP. The window keeps a peer that reads nothing from
 * using up the buffers that all peers share.
 */
#include <string.h>

#include "fabric.h"

enum { WINDOW = 256, WEIGHT_OF_FULL = 4, ACKNOWLEDGE_AFTER = WINDOW / 4, MOST_SENDS_AWAITED = 32 };

static bool is_after(uint32_t number, uint32_t other) { return (int32_t)(number - other) > 0; }

static size_t weight_of(const aio_packet *packet) {
    return packet->length > AIO_SMALL_PACKET ? WEIGHT_OF_FULL : 1;
}

static void append(aio_packets *list, aio_packet *packet) {
    packet->next = NULL;
    packet->is_listed = true;
    *(list->count++ ? &list->last->next : &list->first) = packet;
    list->last = packet;
}

static aio_packet *pop(aio_packets *list) {
    aio_packet *packet = list->first;
    list->first = packet->next;
    list->count--;
    packet->is_listed = false;
    return packet;
}

/* Sending. */

aio_packet *aio_flow_new_packet(aio_flow *flow, size_t frame_bytes) {
    size_t length = sizeof(aio_prefix) + frame_bytes;
    aio_packet *packet =
        aio_packet_take(flow->port, length > AIO_SMALL_PACKET ? AIO_FULL : AIO_SMALL);
    if (packet) {
        packet->length = length;
        packet->prefix.token = flow->peer_token;
    } else {
        flow->is_out_of_memory = true;
        aio_flow_note_news(flow);
    }
    return packet;
}

static ssize_t hand_to_provider(aio_flow *flow, aio_packet *packet) {
    aio_port *port = flow->port;
    ofi_fid_ep *endpoint = port->provider.endpoint;
    ssize_t error = -1;
    void *descriptor;
    packet->prefix.acknowledged = flow->delivered;
    if (packet->length <= port->provider.inject_size) {
        error = endpoint->msg->inject(endpoint, &packet->prefix, packet->length, flow->peer);
    } else if (aio_packet_register(port, packet, &descriptor)) {
        packet->work.kind = AIO_SENDING;
        packet->work.token = flow->token;
        error = endpoint->msg->send(endpoint, &packet->prefix, packet->length, descriptor,
                                    flow->peer, packet);
        packet->is_in_provider = !error;
    }
    if (error)
        flow->was_refused |= error == -OFI_EAGAIN;
    else
        flow->weight_delivered = 0;
    return error;
}

static bool send_unsent(aio_flow *flow) {
    bool progressed = false;
    while (flow->unsent && !flow->is_detoured) {
        ssize_t error = hand_to_provider(flow, flow->unsent);
        if (error == -OFI_EAGAIN) break;
        if (error) {
            aio_flow_detour(flow);
            break;
        }
        flow->unsent->is_awaited = flow->unsent->is_in_provider;
        flow->sends_awaited += flow->unsent->is_awaited;
        flow->unsent = flow->unsent->next;
        flow->has_spoken = progressed = true;
    }
    return progressed;
}

void aio_flow_send(aio_flow *flow, aio_packet *packet) {
    packet->prefix.number = ++flow->sent;
    packet->prefix.acknowledged = flow->delivered;
    append(&flow->unacknowledged, packet);
    flow->weight_sent += weight_of(packet);
    if (!flow->unsent) flow->unsent = packet;
    send_unsent(flow);
}

/* Notices ignore the window, since only a few can be under way. */
void aio_flow_notify(aio_flow *flow, int kind, int flags, uint64_t serial) {
    aio_notice notice = {.kind = kind, .flags = flags, .serial = serial};
    aio_packet *packet = aio_flow_new_packet(flow, sizeof notice);
    if (!packet) return;
    memcpy(packet->frames, &notice, sizeof notice);
    aio_flow_send(flow, packet);
    aio_flow_note_news(flow);
}

/* Send an acknowledgement that is also a probe. Nothing repeats one that is lost. */
void aio_flow_acknowledge(aio_flow *flow) {
    aio_packet *packet = flow->knows_peer ? aio_flow_new_packet(flow, 0) : NULL;
    if (packet) {
        packet->prefix.number = flow->probe;
        ssize_t error = hand_to_provider(flow, packet);
        aio_packet_release(flow->port, packet);
        if (error == -OFI_EAGAIN) return;
    }
    flow->owes_probe = false;
    flow->weight_delivered = 0;
}

/* Try whatever is due. Afterwards, `was_refused` says whether the provider had no room for some. */
bool aio_flow_transmit(aio_flow *flow) {
    flow->was_refused = false;
    bool progressed = send_unsent(flow);
    if (flow->owes_probe || flow->weight_delivered >= ACKNOWLEDGE_AFTER) {
        aio_flow_acknowledge(flow);
        flow->has_spoken |= !flow->was_refused;
    }
    if (flow->pickup.state == AIO_WANTED) aio_transfer_retry(flow, &flow->pickup);
    if (flow->access.state == AIO_WANTED) aio_transfer_retry(flow, &flow->access);
    return progressed;
}

bool aio_flow_has_window(const aio_flow *flow) {
    return flow->weight_sent < WINDOW && flow->sends_awaited < MOST_SENDS_AWAITED;
}

void aio_flow_detour(aio_flow *flow) {
    flow->is_detoured = true;
    flow->unsent = flow->unacknowledged.first;
    aio_flow_note_news(flow);
}

static void stop_awaiting(aio_flow *flow, aio_packet *packet) {
    flow->sends_awaited -= packet->is_awaited;
    packet->is_awaited = false;
}

/* The peer has it, or the TCP connection does. */
void aio_flow_forget_oldest(aio_flow *flow) {
    aio_packet *packet = pop(&flow->unacknowledged);
    if (flow->unsent == packet) flow->unsent = flow->unacknowledged.first;
    flow->weight_sent -= weight_of(packet);
    stop_awaiting(flow, packet);
    aio_packet_release(flow->port, packet);
}

void aio_flow_on_sent(aio_port *port, aio_packet *packet, bool succeeded) {
    if (packet->is_awaited) {
        aio_flow *flow = aio_port_find(port, packet->work.token);
        stop_awaiting(flow, packet);
        aio_flow_note_news(flow);
        if (!succeeded) aio_flow_detour(flow);
    }
    aio_packet_release(port, packet);
}

/* Receiving. */

static void take_in_turn(aio_flow *flow, aio_packet *packet) {
    aio_notice notice;
    if (packet->prefix.number != flow->accepted + 1) return aio_packet_release(flow->port, packet);
    flow->accepted++;
    append(&flow->inbox, packet);
    /* A cancellation waits for some notices, so they take effect ahead of the frames before them.
     */
    if (packet->length == sizeof(aio_prefix) + sizeof notice) {
        memcpy(&notice, packet->frames, sizeof notice);
        aio_flow_on_notice(flow, &notice);
    }
}

static void keep_for_later(aio_flow *flow, aio_packet *packet) {
    aio_packets *early = &flow->early;
    if (early->count >= 2 * WINDOW) return aio_packet_release(flow->port, packet);
    if (!early->count || !is_after(early->last->prefix.number, packet->prefix.number))
        return append(early, packet);
    aio_packet **place = &early->first;
    while (!is_after((*place)->prefix.number, packet->prefix.number)) place = &(*place)->next;
    packet->next = *place;
    packet->is_listed = true;
    *place = packet;
    early->count++;
}

void aio_flow_accept(aio_flow *flow, aio_packet *packet) {
    aio_packets *kept = &flow->unacknowledged;
    aio_flow_note_news(flow);
    while (kept->count && !is_after(kept->first->prefix.number, packet->prefix.acknowledged))
        aio_flow_forget_oldest(flow);
    if (packet->length == sizeof(aio_prefix)) {
        if (is_after(packet->prefix.number, flow->peers_probe))
            flow->peers_probe = packet->prefix.number;
        return aio_packet_release(flow->port, packet);
    }
    if (is_after(packet->prefix.number, flow->accepted + 1)) return keep_for_later(flow, packet);
    take_in_turn(flow, packet);
    while (flow->early.count && !is_after(flow->early.first->prefix.number, flow->accepted + 1))
        take_in_turn(flow, pop(&flow->early));
}

/* It has come on the detour. `length` must be that of a packet with frames. */
void aio_flow_accept_copy(aio_flow *flow, const char *bytes, size_t length) {
    aio_packet *packet = aio_flow_new_packet(flow, length - sizeof(aio_prefix));
    if (!packet) return;
    memcpy(&packet->prefix, bytes, length);
    aio_flow_accept(flow, packet);
}

/* The link has finished with the first packet of the inbox. */
void aio_flow_delivered(aio_flow *flow) {
    aio_packet *packet = pop(&flow->inbox);
    flow->delivered++;
    flow->weight_delivered += weight_of(packet);
    aio_packet_release(flow->port, packet);
}

void aio_flow_empty(aio_flow *flow) {
    while (flow->unacknowledged.count) aio_flow_forget_oldest(flow);
    while (flow->inbox.count) aio_packet_release(flow->port, pop(&flow->inbox));
    while (flow->early.count) aio_packet_release(flow->port, pop(&flow->early));
}
