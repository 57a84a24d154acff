/* A worker's endpoint: its receives, its completions, and its table of flows. */
#include <stdlib.h>
#include <string.h>

#include "aiocomm/_system/linux/fabric_calls.h"
#include "fabric.h"

enum {
    COMPLETIONS_AT_ONCE = 16,
    MOST_FLOWS = 1 << 20,
    MOST_FAILED_SENDS = 256,
    MOST_TRIES = 1000,
};

static aio_port *all_ports;

void aio_port_start(aio_port *port, int doorbell, uint64_t seed) {
    *port = (aio_port){
        .next = all_ports, .process = getpid(), .doorbell = doorbell, .last_key = seed};
    all_ports = port;
}

static void post_receives(aio_port *port) {
    ofi_fid_ep *endpoint = port->provider.endpoint;
    while (port->posted < port->provider.receives) {
        aio_packet *packet = aio_packet_take(port, AIO_INCOMING);
        void *descriptor;
        if (!packet) return;
        packet->work.kind = AIO_RECEIVING;
        if (!aio_packet_register(port, packet, &descriptor) ||
            endpoint->msg->recv(endpoint, &packet->prefix, port->provider.packet_size, descriptor,
                                OFI_ADDR_UNSPEC, packet))
            return aio_packet_release(port, packet);
        packet->is_in_provider = true;
        port->posted++;
    }
}

/* Take over the provider's objects. It returns false if their receives cannot be posted. */
bool aio_port_open(aio_port *port, const aio_provider *provider) {
    port->provider = *provider;
    post_receives(port);
    return port->posted == provider->receives;
}

static void close_object(void **object) {
    ((ofi_fid *)*object)->ops->close(*object);
    *object = NULL;
}

static void deregister_all(aio_port *port) {
    while (port->registrations) aio_deregister(port->registrations);
}

/* With the shm provider, ports of one process use each other's memory with no mapping of their
 * own. So reading what a closed one has sent would crash, and so would sending to it. */
static void warn_neighbours(aio_port *closing) {
    for (aio_port *port = all_ports; port; port = port->next) {
        if (port->is_closing || port->process != closing->process) continue;
        for (int tries = 0; tries < MOST_TRIES && aio_port_progress(port); tries++) continue;
        for (size_t place = 0; place < port->flow_places; place++) {
            aio_flow *flow = port->flows[place];
            if (flow && flow->neighbour == closing->provider.identity) {
                flow->knows_peer = false;
                aio_flow_detour(flow);
            }
        }
    }
    aio_ring_every_port();
}

bool aio_port_insert(aio_port *port, const char *address, uint64_t *peer) {
    ofi_fid_av *table = port->provider.addresses;
    return table && table->ops->insert(table, address, 1, peer, 0, NULL) == 1;
}

/* Send a byte, which no port takes for a packet. */
void aio_port_greet(aio_port *port, uint64_t peer) {
    ofi_fid_ep *endpoint = port->provider.endpoint;
    if (endpoint) endpoint->msg->inject(endpoint, "", 1, peer);
}

bool aio_is_open_here(int64_t identity) {
    aio_port *port = all_ports;
    while (port && !(port->provider.endpoint && port->provider.identity == identity))
        port = port->next;
    return port;
}

static bool is_transferring(aio_port *port) {
    for (size_t place = 0; place < port->flow_places; place++) {
        aio_flow *flow = port->flows[place];
        if (flow && (flow->pickup.state == AIO_RUNNING || flow->access.state == AIO_RUNNING))
            return true;
    }
    return false;
}

/* Closing the tcp provider leaks the sockets of half-made connections, so this lists them. In
 * libfabric 1.17 it also frees a half-answered read twice, unless the connection has failed. */
static aio_socket *prepare_tcp(aio_port *port) {
    const aio_provider *provider = &port->provider;
    if (provider->tcp_watcher < 0) return NULL;
    aio_socket *accepted = aio_stop_accepting(provider->tcp_address, provider->tcp_address_size);
    if (is_transferring(port)) aio_shut_down_watched_sockets(provider->tcp_watcher);
    for (int tries = 0; tries < MOST_TRIES && is_transferring(port); tries++)
        aio_port_progress(port);
    return accepted;
}

/* This is the one thing that makes every provider let go of every buffer, and voids every key. The
 * flows lose nothing by it, and the doorbell has the loop open the port again. */
void aio_port_close(aio_port *port) {
    aio_provider *provider = &port->provider;
    if (!provider->endpoint || port->is_closing) return;
    port->is_closing = true;
    warn_neighbours(port);
    aio_socket *sockets = prepare_tcp(port);
    /* An endpoint cannot close while memory is bound to it. Other memory must outlast it. */
    if (provider->mr_mode & OFI_MR_ENDPOINT) deregister_all(port);
    close_object(&provider->endpoint);
    deregister_all(port);
    close_object(&provider->queue);
    close_object(&provider->addresses);
    close_object(&provider->domain);
    if (provider->events) close_object(&provider->events);
    close_object(&provider->fabric);
    aio_close_leftovers(sockets);
    port->posted = port->failed_sends = 0;
    port->is_closing = false;
    aio_pools_reclaim(port);
    for (size_t place = 0; place < port->flow_places; place++) {
        aio_flow *flow = port->flows[place];
        if (!flow) continue;
        flow->knows_peer = false;
        aio_flow_detour(flow);
        aio_transfer_end(flow, &flow->pickup, false);
        aio_transfer_end(flow, &flow->access, false);
    }
}

/* It must have no flows. A forked child only forgets it, since the objects are the parent's. */
void aio_port_end(aio_port *port) {
    aio_port **place = &all_ports;
    while (*place && *place != port) place = &(*place)->next;
    if (!*place) return;
    *place = port->next;
    if (port->process != getpid()) return;
    aio_port_close(port);
    aio_pools_trim(port);
    free(port->flows);
    port->flows = NULL;
    port->flow_places = 0;
}

static void complete(aio_port *port, aio_work *work, size_t length, bool succeeded) {
    aio_packet *packet = (aio_packet *)work;
    aio_flow *flow;
    if (!work) return; /* An injected packet was lost, which its flow will notice. */
    switch (work->kind) {
    case AIO_SENDING:
        packet->is_in_provider = false;
        return aio_flow_on_sent(port, packet, succeeded);
    case AIO_TRANSFERRING:
        if ((flow = aio_port_find(port, work->token)))
            aio_transfer_end(flow, (aio_transfer *)work, succeeded);
        return;
    case AIO_RECEIVING:
        port->posted--;
        packet->is_in_provider = false;
        packet->length = length;
        if (succeeded && length >= sizeof(aio_prefix) && length <= port->provider.packet_size &&
            (flow = aio_port_find(port, packet->prefix.token)))
            return aio_flow_accept(flow, packet);
        return aio_packet_release(port, packet);
    }
}

/* It returns how many operations have completed. */
int aio_port_progress(aio_port *port) {
    ofi_cq_msg_entry entries[COMPLETIONS_AT_ONCE];
    ofi_fid_cq *queue = port->provider.queue;
    if (!queue) return 0;
    post_receives(port); /* Now, so that it does not delay the answer to what came last. */
    ssize_t count = queue->ops->read(queue, entries, COMPLETIONS_AT_ONCE);
    for (ssize_t index = 0; index < count; index++)
        complete(port, entries[index].op_context, entries[index].len, true);
    if (count != -OFI_EAVAIL) return count > 0 ? count : 0;
    ofi_cq_err_entry error = {0};
    if (queue->ops->readerr(queue, &error, 0) <= 0) return 0;
    aio_work *work = error.op_context;
    if (!work || !port->provider.repeats_errors || work->kind == AIO_RECEIVING) {
        complete(port, work, 0, false);
    } else if (work->kind == AIO_SENDING && ++port->failed_sends < MOST_FAILED_SENDS) {
        aio_flow_on_sent(port, (aio_packet *)work, false); /* The provider keeps the packet. */
    } else {
        aio_port_close(port);
    }
    return 1;
}

/* Stand in for every loop of this process, since the caller keeps them all from running. */
void aio_progress_everywhere(void) {
    int process = getpid();
    for (aio_port *port = all_ports; port; port = port->next)
        if (port->process == process) aio_port_progress(port);
}

void aio_ring_every_port(void) {
    int process = getpid();
    for (aio_port *port = all_ports; port; port = port->next)
        if (port->process == process) aio_ring_eventfd(port->doorbell);
}

/* Only for a queue that has a wait descriptor. */
bool aio_port_may_sleep(aio_port *port) {
    ofi_fid_fabric *fabric = port->provider.fabric;
    return !fabric || fabric->ops->trywait(fabric, &port->provider.queue, 1) != -OFI_EAGAIN;
}

bool aio_port_add(aio_port *port, aio_flow *flow, uint64_t random) {
    size_t place = 0;
    while (place < port->flow_places && port->flows[place]) place++;
    if (place == port->flow_places) {
        size_t places = place ? 2 * place : 16;
        aio_flow **flows =
            places > MOST_FLOWS ? NULL : realloc(port->flows, places * sizeof *flows);
        if (!flows) return false;
        memset(flows + place, 0, (places - place) * sizeof *flows);
        port->flows = flows;
        port->flow_places = places;
    }
    port->flows[place] = flow;
    flow->port = port;
    flow->token = random * MOST_FLOWS + place;
    return true;
}

/* Its transfers must have ended. */
void aio_port_remove(aio_flow *flow) {
    aio_port *port = flow->port;
    aio_deregister(&flow->offered);
    aio_flow_empty(flow);
    if (flow->has_news) {
        aio_flow **place = &port->with_news;
        while (*place != flow) place = &(*place)->next_with_news;
        *place = flow->next_with_news;
    }
    port->flows[flow->token % MOST_FLOWS] = NULL;
    flow->port = NULL;
}

aio_flow *aio_port_find(aio_port *port, uint64_t token) {
    size_t place = token % MOST_FLOWS;
    aio_flow *flow = place < port->flow_places ? port->flows[place] : NULL;
    return flow && flow->token == token ? flow : NULL;
}

void aio_flow_note_news(aio_flow *flow) {
    flow->needs_poll = true;
    if (flow->has_news) return;
    flow->has_news = true;
    flow->next_with_news = flow->port->with_news;
    flow->port->with_news = flow;
}

aio_flow *aio_port_take_news(aio_port *port) {
    aio_flow *flow = port->with_news;
    if (!flow) return NULL;
    port->with_news = flow->next_with_news;
    flow->has_news = false;
    return flow;
}
