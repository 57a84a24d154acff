/* A libfabric.so.1 that is as strict as the hardware providers, on top of the real tcp;ofi_rxm.
 *
 * STRICT_NAME is the provider that it poses as, and STRICT_RULES lists what it demands and what
 * goes wrong. It aborts the process when a rule is broken. REAL is the real library's path.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "aiocomm/_system/linux/fabric_calls.h"

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "strict: %s\n", #condition), abort()))
#define REAL_FUNCTION(name) ((typeof(&name))dlsym(library(), #name))

enum { LARGEST = 300000, LOCKABLE = 5 << 20, MOST_WORK = 1 << 14, EFA = -(0xefa << 16) };

/* Tests read and set these. */
size_t strict_registered_bytes, strict_users_regions, strict_transfers, strict_troubles;
bool strict_drops_everything;

typedef struct {
    struct fid_mr mr, *real;
    const char *start;
    size_t length;
    uint64_t access;
    struct fid *endpoint;
    bool is_enabled;
} region;

typedef struct {
    void *context, *queue;
    region *memory;
    bool has_failed, was_reported;
} work;

static work under_way[MOST_WORK];
static size_t work_count;
static struct {
    struct fid *endpoint;
    void *queue;
    int bound_regions;
    bool has_events;
} endpoints[256];

static struct fi_info *real_info;
static struct fi_ops_fabric real_fabric, fabric_ops;
static struct fi_ops_domain real_domain, domain_ops;
static struct fi_ops_mr real_mr, mr_ops;
static struct fi_ops_cq real_cq, cq_ops;
static struct fi_ops real_fid, fid_ops, real_queue_fid, queue_fid_ops;
static struct fi_ops_ep ep_ops;
static struct fi_ops_msg real_msg, msg_ops;
static struct fi_ops_rma real_rma, rma_ops;

static void *library(void) {
    static void *handle;
    return handle ? handle : (handle = dlopen(REAL, RTLD_NOW | RTLD_DEEPBIND));
}

static bool rule(const char *name) { return strstr(getenv("STRICT_RULES"), name); }

static bool by_chance(const char *name, int one_in) {
    bool happens = rule(name) && rand() % one_in == 0;
    strict_troubles += happens;
    return happens;
}

static int mr_mode(void) {
    return FI_MR_ALLOCATED | (rule("local") ? FI_MR_LOCAL : 0) |
           (rule("keys") ? FI_MR_PROV_KEY : 0) | (rule("virtual") ? FI_MR_VIRT_ADDR : 0) |
           (rule("bound") ? FI_MR_ENDPOINT : 0);
}

static size_t inject_size(void) { return rule("no-inject") ? 0 : 64; }

static typeof(&endpoints[0]) record_of(void *endpoint) {
    for (int index = 0;; index++)
        if (endpoints[index].endpoint == endpoint) return &endpoints[index];
}

/* Registrations. A key holds the region's address, so that a peer can make an offset of another. */

static int close_region(struct fid *fid) {
    region *memory = (region *)fid;
    if (memory->endpoint) record_of(memory->endpoint)->bound_regions--;
    for (size_t index = 0; index < work_count; index++) REQUIRE(under_way[index].memory != memory);
    strict_registered_bytes -= memory->length;
    strict_users_regions -= !(memory->access & FI_SEND);
    fi_close(&memory->real->fid);
    free(memory);
    return 0;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags) {
    REQUIRE(rule("bound") && flags == 0);
    ((region *)fid)->endpoint = endpoint;
    record_of(endpoint)->bound_regions++;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument) {
    region *memory = (region *)fid;
    REQUIRE(command == FI_ENABLE && memory->endpoint);
    memory->is_enabled = true;
    memory->mr.key = fi_mr_key(memory->real);
    return 0;
}

static int add_region(struct fid *domain, const void *start, size_t length, uint64_t access,
                      uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **mr,
                      void *context) {
    static struct fi_ops ops = {sizeof ops, close_region, bind_region, enable_region};
    static uint16_t count;
    REQUIRE(length && !offset && (rule("keys") || key <= UINT32_MAX));
    if (rule("little-memory") && strict_registered_bytes + length > LOCKABLE) {
        strict_troubles++;
        return -FI_ENOMEM;
    }
    region *memory = calloc(1, sizeof *memory);
    if (rule("keys")) key = (uint64_t)start << 16 | ++count;
    REQUIRE(!real_mr.reg(domain, start, length, access, 0, key, 0, &memory->real, NULL));
    memory->mr = (struct fid_mr){{.ops = &ops}, memory, rule("bound") ? FI_KEY_NOTAVAIL : key};
    memory->start = start, memory->length = length, memory->access = access;
    memory->is_enabled = !rule("bound");
    strict_registered_bytes += length;
    strict_users_regions += !(access & FI_SEND);
    *mr = &memory->mr;
    return 0;
}

/* Operations. */

static region *check_buffer(const char *start, size_t length, region *memory, uint64_t access) {
    REQUIRE(!rule("short") || length <= LARGEST);
    if (!rule("local")) return NULL;
    REQUIRE(memory && memory->is_enabled && memory->access & access);
    REQUIRE(start >= memory->start && start + length <= memory->start + memory->length);
    return memory;
}

static ssize_t note(ssize_t error, void *endpoint, void *context, region *memory, bool has_failed) {
    if (error) return error;
    for (size_t index = 0; index < work_count; index++)
        REQUIRE(under_way[index].context != context);
    REQUIRE(context && work_count < MOST_WORK);
    memset(context, 0xA5, sizeof(struct fi_context2));
    under_way[work_count++] = (work){context, record_of(endpoint)->queue, memory, has_failed};
    return 0;
}

static void forget(void *context) {
    for (size_t index = 0; index < work_count; index++) {
        if (under_way[index].context != context) continue;
        for (size_t byte = 0; byte < sizeof(struct fi_context2); byte++)
            REQUIRE(((unsigned char *)context)[byte] == 0xA5);
        under_way[index] = under_way[--work_count];
        return;
    }
}

static ssize_t post(struct fid_ep *endpoint, void *data, size_t length, void *desc, fi_addr_t peer,
                    void *context) {
    region *memory = check_buffer(data, length, desc, FI_RECV);
    return note(real_msg.recv(endpoint, data, length, NULL, peer, context), endpoint, context,
                memory, false);
}

static ssize_t transmit(struct fid_ep *endpoint, const void *data, size_t length, void *desc,
                        fi_addr_t peer, void *context) {
    region *memory = check_buffer(data, length, desc, FI_SEND);
    if (by_chance("busy", 3)) return -FI_EAGAIN;
    bool fails = strict_drops_everything || by_chance("errors", 200);
    return note(fails ? 0 : real_msg.send(endpoint, data, length, NULL, peer, context), endpoint,
                context, memory, fails);
}

static ssize_t inject(struct fid_ep *endpoint, const void *data, size_t length, fi_addr_t peer) {
    REQUIRE(length <= inject_size());
    if (by_chance("busy", 3)) return -FI_EAGAIN;
    if (strict_drops_everything || by_chance("errors", 1000)) return 0;
    return real_msg.inject(endpoint, data, length, peer);
}

static ssize_t transfer(struct fid_ep *endpoint, const struct fi_msg_rma *given, uint64_t flags,
                        bool writes) {
    struct fi_msg_rma message = *given;
    struct fi_rma_iov there = *given->rma_iov;
    REQUIRE(message.iov_count == 1 && message.rma_iov_count == 1 && there.key != FI_KEY_NOTAVAIL);
    region *memory = check_buffer(message.msg_iov->iov_base, message.msg_iov->iov_len,
                                  message.desc[0], writes ? FI_WRITE : FI_READ);
    if (rule("virtual")) there.addr -= there.key >> 16;
    message.rma_iov = &there, message.desc = NULL;
    if (by_chance("busy", 3)) return -FI_EAGAIN;
    strict_transfers++;
    if (strict_drops_everything) return note(0, endpoint, message.context, memory, false);
    bool fails = by_chance("errors", 10);
    ssize_t error =
        fails ? 0 : (writes ? real_rma.writemsg : real_rma.readmsg)(endpoint, &message, flags);
    return note(error, endpoint, message.context, memory, fails);
}

static ssize_t read_peer(struct fid_ep *endpoint, const struct fi_msg_rma *message,
                         uint64_t flags) {
    return transfer(endpoint, message, flags, false);
}

static ssize_t write_peer(struct fid_ep *endpoint, const struct fi_msg_rma *message,
                          uint64_t flags) {
    REQUIRE(flags & FI_DELIVERY_COMPLETE);
    return transfer(endpoint, message, flags, true);
}

/* Completions. */

static work *failure_in(void *queue) {
    for (size_t index = 0; index < work_count; index++)
        if (under_way[index].has_failed && under_way[index].queue == queue)
            return &under_way[index];
    return NULL;
}

static ssize_t read_queue(struct fid_cq *queue, void *buffer, size_t most) {
    struct fi_cq_msg_entry *entries = buffer;
    ssize_t count = 0, more;
    if (failure_in(queue)) return -FI_EAVAIL;
    while (count < most && (more = real_cq.read(queue, entries + count, most - count)) > 0)
        count += more;
    for (ssize_t index = 0; index < count; index++) {
        struct fi_cq_msg_entry entry = entries[index];
        ssize_t other = index && by_chance("unordered", 2) ? rand() % index : index;
        forget(entry.op_context);
        entries[index] = entries[other], entries[other] = entry;
    }
    return count ? count : more;
}

static ssize_t read_error(struct fid_cq *queue, struct fi_cq_err_entry *entry, uint64_t flags) {
    work *failure = failure_in(queue);
    ssize_t count = failure ? 1 : real_cq.readerr(queue, entry, flags);
    if (failure) entry->op_context = failure->context, entry->err = FI_EIO;
    if (failure && rule("repeats") && !failure->was_reported) return failure->was_reported = true;
    if (count > 0) forget(entry->op_context);
    return count;
}

static int try_wait(struct fid_fabric *fabric, struct fid **queues, int count) {
    REQUIRE(!rule("no-wait"));
    return failure_in(queues[0]) ? -FI_EAGAIN : real_fabric.trywait(fabric, queues, count);
}

/* Opening and closing. */

static int bind_endpoint(struct fid *endpoint, struct fid *other, uint64_t flags) {
    if (other->fclass == FI_CLASS_CQ) record_of(endpoint)->queue = other;
    record_of(endpoint)->has_events |= other->fclass == FI_CLASS_EQ;
    return real_fid.bind(endpoint, other, flags);
}

/* The engine takes this care of the tcp provider, but does not know that it lies underneath. */
static int close_tcp(struct fid *endpoint, struct fid_cq *queue) {
    char address[128];
    size_t size = sizeof address;
    int watcher;
    struct fi_cq_err_entry entry = {0};
    fi_getname(endpoint, address, &size);
    aio_socket *accepted = aio_stop_accepting(address, size);
    REQUIRE(!real_queue_fid.control(&queue->fid, FI_GETWAIT, &watcher));
    aio_shut_down_watched_sockets(watcher);
    for (int tries = 0; tries < 100; tries++)
        if (real_cq.read(queue, &entry, 1) == -FI_EAVAIL) real_cq.readerr(queue, &entry, 0);
    int error = real_fid.close(endpoint);
    aio_close_leftovers(accepted);
    return error;
}

static int close_endpoint(struct fid *endpoint) {
    typeof(&endpoints[0]) record = record_of(endpoint);
    REQUIRE(record->bound_regions == 0);
    for (size_t index = work_count; index--;)
        if (under_way[index].queue == record->queue) forget(under_way[index].context);
    REQUIRE(record->has_events || !rule("events"));
    record->endpoint = NULL, record->has_events = false;
    return close_tcp(endpoint, record->queue);
}

/* Its device reads but does not write, and keeps only writes in order. */
static int get_option(struct fid *endpoint, int level, int name, void *value, size_t *size) {
    REQUIRE(!strcmp(getenv("STRICT_NAME"), "efa") && *size == sizeof(bool));
    *(bool *)value = name != EFA + 1;
    return 0;
}

static int set_option(struct fid *endpoint, int level, int name, const void *value, size_t size) {
    REQUIRE(!strcmp(getenv("STRICT_NAME"), "efa") && size == sizeof(bool));
    return name == EFA + 4 || name == EFA + 6 ? 0 : -FI_EOPNOTSUPP;
}

#define WRAP(table, real, copy) (real = *(table), copy = real, (table) = &copy)

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **made,
                         void *context) {
    int error = real_domain.endpoint(domain, real_info, made, context);
    if (error) return error;
    record_of(NULL)->endpoint = &(*made)->fid;
    WRAP((*made)->fid.ops, real_fid, fid_ops);
    WRAP((*made)->ops, ep_ops, ep_ops);
    WRAP((*made)->msg, real_msg, msg_ops);
    WRAP((*made)->rma, real_rma, rma_ops);
    fid_ops.bind = bind_endpoint, fid_ops.close = close_endpoint;
    ep_ops.getopt = get_option, ep_ops.setopt = set_option;
    msg_ops.recv = post, msg_ops.send = transmit, msg_ops.inject = inject;
    rma_ops.readmsg = read_peer, rma_ops.writemsg = write_peer;
    return 0;
}

static int refuse(struct fid *queue, int command, void *argument) { return -FI_ENOSYS; }

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attributes,
                      struct fid_cq **made, void *context) {
    if (rule("no-wait") && attributes->wait_obj != FI_WAIT_NONE) return -FI_ENOSYS;
    attributes->wait_obj = FI_WAIT_FD;
    REQUIRE(!real_domain.cq_open(domain, attributes, made, context));
    WRAP((*made)->fid.ops, real_queue_fid, queue_fid_ops);
    if (rule("no-wait")) queue_fid_ops.control = refuse;
    WRAP((*made)->ops, real_cq, cq_ops);
    cq_ops.read = read_queue, cq_ops.readerr = read_error;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **made,
                       void *context) {
    if (rule("no-domain")) return -FI_EACCES;
    REQUIRE(!real_fabric.domain(fabric, real_info, made, context));
    WRAP((*made)->ops, real_domain, domain_ops);
    WRAP((*made)->mr, real_mr, mr_ops);
    domain_ops.endpoint = open_endpoint, domain_ops.cq_open = open_queue, mr_ops.reg = add_region;
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **made, void *context) {
    REQUIRE(!REAL_FUNCTION(fi_fabric)(real_info->fabric_attr, made, context));
    WRAP((*made)->ops, real_fabric, fabric_ops);
    fabric_ops.domain = open_domain, fabric_ops.trywait = try_wait;
    return 0;
}

static struct fi_device_attr device = {.device_version = "0xEFA0"};
static struct fid_nic nic = {.device_attr = &device};

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **info) {
    const char *name = getenv("STRICT_NAME");
    if (!real_info) {
        struct fi_info *own = fi_dupinfo(NULL);
        own->caps = FI_MSG | FI_RMA, own->ep_attr->type = FI_EP_RDM;
        own->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
        REQUIRE(!REAL_FUNCTION(fi_getinfo)(version, "127.0.0.1", NULL, FI_SOURCE, own, &real_info));
        REQUIRE(!strcmp(getenv("FI_MR_CACHE_MAX_COUNT"), "0"));
    }
    if (hints && (strcmp(hints->fabric_attr->prov_name, name) || !(hints->mode & FI_CONTEXT2) ||
                  mr_mode() & ~hints->domain_attr->mr_mode))
        return -FI_ENODATA;
    *info = fi_dupinfo(real_info);
    (*info)->fabric_attr->prov_name = strdup(name);
    (*info)->mode = FI_CONTEXT2;
    (*info)->domain_attr->mr_mode = mr_mode();
    (*info)->domain_attr->mr_key_size = rule("keys") ? 8 : 4;
    (*info)->tx_attr->inject_size = inject_size();
    if (rule("short")) (*info)->ep_attr->max_msg_size = LARGEST;
    (*info)->nic = &nic;
    return 0;
}

void fi_freeinfo(struct fi_info *info) {
    if (info && info->nic == &nic) info->nic = NULL;
    REAL_FUNCTION(fi_freeinfo)(info);
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL_FUNCTION(fi_dupinfo)(info); }
const char *fi_strerror(int error) { return REAL_FUNCTION(fi_strerror)(error); }
uint32_t fi_version(void) { return REAL_FUNCTION(fi_version)(); }
