/* Reads and writes of the peer's memory, and making sure that they are over.
 *
 * libfabric cannot cancel one. So whoever wants a buffer back waits for the provider, which takes
 * one extent's time if the peer is running. If it is not, the port is closed.
 */
#include <sched.h>

#include "aiocomm/_system/linux/clock.h"
#include "aiocomm/_system/linux/fabric_calls.h"
#include "fabric.h"

enum { ROUND_NANOSECONDS = 1000000, ROUNDS_BEFORE_CLOSING = 50 };

void aio_transfer_start(aio_flow *flow, aio_transfer *transfer, char *data, aio_extent extent,
                        bool writes) {
    *transfer = (aio_transfer){.work = {.kind = AIO_TRANSFERRING, .token = flow->token},
                               .state = AIO_WANTED,
                               .data = data,
                               .extent = extent,
                               .writes = writes};
    if (flow->port->provider.mr_mode & OFI_MR_LOCAL &&
        !aio_register(flow->port, &transfer->registration, data, extent.length,
                      writes ? OFI_WRITE : OFI_READ))
        return aio_transfer_end(flow, transfer, false);
    aio_transfer_retry(flow, transfer);
}

void aio_transfer_retry(aio_flow *flow, aio_transfer *transfer) {
    if (!flow->knows_peer) return aio_transfer_end(flow, transfer, false);
    const aio_provider *provider = &flow->port->provider;
    ofi_fid_ep *endpoint = provider->endpoint;
    struct iovec here = {transfer->data, transfer->extent.length};
    ofi_rma_iov there = {transfer->extent.address, transfer->extent.length, transfer->extent.key};
    void *descriptor = transfer->registration.mr ? transfer->registration.mr->mem_desc : NULL;
    ofi_msg_rma message = {&here, &descriptor, 1, flow->peer, &there, 1, transfer, 0};
    ssize_t error = transfer->writes
        ? endpoint->rma->writemsg(endpoint, &message, OFI_COMPLETION | provider->write_flags)
        : endpoint->rma->readmsg(endpoint, &message, OFI_COMPLETION);
    if (!error)
        transfer->state = AIO_RUNNING;
    else if (error == -OFI_EAGAIN)
        flow->was_refused = true;
    else
        aio_transfer_end(flow, transfer, false);
}

static bool is_under_way(const aio_transfer *transfer) {
    return transfer->state == AIO_WANTED || transfer->state == AIO_RUNNING;
}

void aio_flow_answer(aio_flow *flow, uint64_t offer, bool has_read) {
    if (offer <= flow->peers_offer_answered) return;
    flow->peers_offer_answered = offer;
    aio_flow_notify(flow, AIO_ANSWER, has_read, offer);
}

static void release_keys(aio_flow *flow) {
    if (flow->peer_released == flow->peer_revoked) return;
    flow->peer_released = flow->peer_revoked;
    aio_flow_notify(flow, AIO_RELEASE, 0, flow->peer_revoked);
}

void aio_transfer_end(aio_flow *flow, aio_transfer *transfer, bool succeeded) {
    if (!is_under_way(transfer)) return;
    /* Some providers drop their connection over an error, with the packets that were on it. */
    if (!succeeded && transfer->state == AIO_RUNNING) {
        aio_flow_detour(flow);
        if (transfer->writes) aio_flow_notify(flow, AIO_FENCE, 0, 0);
    }
    transfer->state = succeeded ? AIO_SUCCEEDED : AIO_FAILED;
    aio_deregister(&transfer->registration);
    aio_flow_note_news(flow);
    if (transfer == &flow->access) return release_keys(flow);
    aio_flow_answer(flow, flow->peers_offer, succeeded);
    aio_flow_answer(flow, flow->peers_offer_withdrawn, false);
}

void aio_flow_on_notice(aio_flow *flow, const aio_notice *notice) {
    switch (notice->kind) {
    case AIO_ANSWER:
        if (notice->serial != flow->offer) return;
        flow->offer_answered = notice->serial;
        flow->offer_was_read = notice->flags;
        return;
    case AIO_WITHDRAW:
        flow->peers_offer_withdrawn = notice->serial;
        if (flow->pickup.state == AIO_RUNNING) return;
        aio_transfer_end(flow, &flow->pickup, false);
        return aio_flow_answer(flow, notice->serial, false);
    case AIO_REVOKE:
        flow->peer_revoked = notice->serial;
        if (flow->access.state == AIO_RUNNING) return;
        aio_transfer_end(flow, &flow->access, false);
        return release_keys(flow);
    case AIO_FENCE:
        flow->fences_due++;
        return;
    case AIO_RELEASE:
        if (notice->serial > flow->released) flow->released = notice->serial;
    }
}

/* Waiting. It blocks the loop, so that a cancellation is over when it returns. */

static bool wait_until(bool (*is_over)(aio_flow *, const void *), aio_flow *flow, const void *what,
                       int rounds) {
    if (is_over(flow, what)) return true;
    aio_ring_every_port(); /* Their loops must see to what is about to arrive. */
    /* Rounds are counted, since time in which this process did not run proves nothing. */
    while (rounds--) {
        for (uint64_t until = aio_now() + ROUND_NANOSECONDS; aio_now() < until; sched_yield()) {
            aio_flow_transmit(flow);
            aio_progress_everywhere();
            if (is_over(flow, what)) return true;
        }
    }
    return false;
}

static bool has_stopped(aio_flow *flow, const void *transfer) {
    return ((const aio_transfer *)transfer)->state != AIO_RUNNING;
}

void aio_transfer_stop(aio_flow *flow, aio_transfer *transfer) {
    if (transfer->state == AIO_WANTED) aio_transfer_end(flow, transfer, false);
    if (!wait_until(has_stopped, flow, transfer, ROUNDS_BEFORE_CLOSING)) aio_port_close(flow->port);
}

/* A peer ends its own transfers before it hangs up. */
static bool has_answered(aio_flow *flow, const void *unused) {
    return flow->offer_answered == flow->offer || !flow->offered.mr ||
           aio_has_hung_up(flow->socket);
}

void aio_flow_await_answer(aio_flow *flow) {
    aio_ring_eventfd(flow->port->doorbell); /* The withdrawal may be left for the loop to send. */
    if (!wait_until(has_answered, flow, NULL, ROUNDS_BEFORE_CLOSING)) aio_port_close(flow->port);
    aio_deregister(&flow->offered);
}

static bool has_released(aio_flow *flow, const void *unused) {
    return flow->released >= flow->revoked || aio_has_hung_up(flow->socket);
}

void aio_flow_await_release(aio_flow *flow) { wait_until(has_released, flow, NULL, 1); }
