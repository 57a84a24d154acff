/* Registering memory with the provider, and the pools of packets. */
#include <stdlib.h>

#include "aiocomm/_system/linux/fabric_calls.h"
#include "fabric.h"

enum { SLAB_BYTES = 256 << 10, CACHE_LINE = 64 };

typedef struct aio_slab {
    aio_registration registration;
    struct aio_slab *next, *next_roomy;
    char *memory;
    aio_packet *spare;
    size_t stride, carved, taken; /* Packets are carved as they are needed, to touch few pages. */
    aio_pool pool;
} aio_slab;

/* A provider that lets us choose keys gets ones that do not repeat, and are hard to hit by chance.
 */
static uint64_t next_key(aio_port *port) {
    port->last_key = port->last_key * 6364136223846793005u + 1442695040888963407u;
    return port->last_key & port->provider.key_mask;
}

bool aio_register(aio_port *port, aio_registration *registration, const void *data, size_t length,
                  uint64_t access) {
    ofi_fid_domain *domain = port->provider.domain;
    ofi_fid_mr *mr;
    if (!port->provider.endpoint ||
        domain->mr->reg(domain, data, length, access, 0, next_key(port), 0, &mr, NULL))
        return false;
    if (port->provider.mr_mode & OFI_MR_ENDPOINT &&
        (mr->fid.ops->bind(mr, port->provider.endpoint, 0) ||
         mr->fid.ops->control(mr, OFI_ENABLE, NULL))) {
        mr->fid.ops->close(mr);
        return false;
    }
    *registration = (aio_registration){mr, port->registrations, &port->registrations};
    if (registration->next) registration->next->place = &registration->next;
    port->registrations = registration;
    return true;
}

/* Let peers read the memory, and perhaps write it. `extent` is what they need for that. */
bool aio_expose(aio_port *port, aio_registration *registration, const void *data, size_t length,
                bool is_writable, aio_extent *extent) {
    uint64_t access = OFI_REMOTE_READ | (is_writable ? OFI_REMOTE_WRITE : 0);
    if (!registration->mr && !aio_register(port, registration, data, length, access)) return false;
    uint64_t address = port->provider.mr_mode & OFI_MR_VIRT_ADDR ? (uintptr_t)data : 0;
    *extent = (aio_extent){address, registration->mr->key, length};
    return true;
}

void aio_deregister(aio_registration *registration) {
    if (!registration->mr) return;
    registration->mr->fid.ops->close(registration->mr);
    registration->mr = NULL;
    *registration->place = registration->next;
    if (registration->next) registration->next->place = registration->place;
}

static bool has_room(const aio_slab *slab) {
    return (slab->taken + 1) * slab->stride <= SLAB_BYTES;
}

static void list_as_roomy(aio_port *port, aio_slab *slab) {
    slab->next_roomy = port->roomy[slab->pool];
    port->roomy[slab->pool] = slab;
}

static bool add_slab(aio_port *port, aio_pool pool) {
    size_t size = pool == AIO_SMALL ? AIO_SMALL_PACKET : port->provider.packet_size;
    aio_slab *slab = calloc(1, sizeof *slab);
    if (!slab || !(slab->memory = aio_map_unforked(SLAB_BYTES))) {
        free(slab);
        return false;
    }
    slab->stride = (offsetof(aio_packet, prefix) + size + CACHE_LINE - 1) & -(size_t)CACHE_LINE;
    slab->pool = pool;
    slab->next = port->slabs;
    port->slabs = slab;
    list_as_roomy(port, slab);
    return true;
}

aio_packet *aio_packet_take(aio_port *port, aio_pool pool) {
    if (!port->roomy[pool] && !add_slab(port, pool)) return NULL;
    aio_slab *slab = port->roomy[pool];
    aio_packet *packet = slab->spare;
    if (packet)
        slab->spare = packet->next;
    else
        packet = (aio_packet *)(slab->memory + slab->carved++ * slab->stride);
    slab->taken++;
    if (!has_room(slab)) port->roomy[pool] = slab->next_roomy;
    packet->slab = slab;
    return packet;
}

/* It goes back to its pool once neither a flow nor the provider has it. */
void aio_packet_release(aio_port *port, aio_packet *packet) {
    aio_slab *slab = packet->slab;
    if (packet->is_listed || packet->is_in_provider) return;
    if (!has_room(slab)) list_as_roomy(port, slab);
    slab->taken--;
    packet->next = slab->spare;
    slab->spare = packet;
}

/* It fails where the limit on locked memory has been reached. */
bool aio_packet_register(aio_port *port, aio_packet *packet, void **descriptor) {
    aio_registration *registration = &packet->slab->registration;
    *descriptor = NULL;
    if (!(port->provider.mr_mode & OFI_MR_LOCAL)) return true;
    if (!registration->mr &&
        !aio_register(port, registration, packet->slab->memory, SLAB_BYTES, OFI_SEND | OFI_RECV))
        return false;
    *descriptor = registration->mr->mem_desc;
    return true;
}

/* The endpoint has been closed, which ends its operations without completions. */
void aio_pools_reclaim(aio_port *port) {
    for (aio_slab *slab = port->slabs; slab; slab = slab->next) {
        for (size_t index = 0; index < slab->carved; index++) {
            aio_packet *packet = (aio_packet *)(slab->memory + index * slab->stride);
            if (!packet->is_in_provider) continue;
            packet->is_in_provider = false;
            aio_packet_release(port, packet);
        }
    }
}

void aio_pools_trim(aio_port *port) {
    for (int pool = 0; pool < AIO_POOLS; pool++) port->roomy[pool] = NULL;
    for (aio_slab **place = &port->slabs, *slab; (slab = *place);) {
        if (slab->taken) {
            if (has_room(slab)) list_as_roomy(port, slab);
            place = &slab->next;
            continue;
        }
        *place = slab->next;
        aio_deregister(&slab->registration);
        munmap(slab->memory, SLAB_BYTES);
        free(slab);
    }
}
