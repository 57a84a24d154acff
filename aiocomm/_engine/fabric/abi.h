/* The part of libfabric's binary interface that a packet's path needs.
 *
 * libfabric reaches its objects through tables of functions, which only ever grow. Declaring them
 * here lets one build work with any libfabric, or none. A test compares these with its headers.
 */
#ifndef AIOCOMM_FABRIC_ABI_H
#define AIOCOMM_FABRIC_ABI_H

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#define OFI_READ (1ULL << 8)
#define OFI_WRITE (1ULL << 9)
#define OFI_RECV (1ULL << 10)
#define OFI_SEND (1ULL << 11)
#define OFI_REMOTE_READ (1ULL << 12)
#define OFI_REMOTE_WRITE (1ULL << 13)
#define OFI_COMPLETION (1ULL << 24)
#define OFI_DELIVERY_COMPLETE (1ULL << 28)
#define OFI_ADDR_UNSPEC UINT64_MAX

enum {
    OFI_MR_LOCAL = 1 << 2,
    OFI_MR_VIRT_ADDR = 1 << 4,
    OFI_MR_ENDPOINT = 1 << 9,
    OFI_ENABLE = 6,
    OFI_EAGAIN = 11,
    OFI_EAVAIL = 259,
};

typedef struct {
    void *internal[8];
} ofi_context2;

typedef struct ofi_fid {
    size_t fclass;
    void *context;
    const struct ofi_ops {
        size_t size;
        int (*close)(void *fid);
        int (*bind)(void *fid, void *other, uint64_t flags);
        int (*control)(void *fid, int command, void *argument);
    } *ops;
} ofi_fid;

typedef struct {
    ofi_fid fid;
    const struct ofi_ops_fabric {
        size_t size;
        void *unused[4];
        int (*trywait)(void *fabric, void *fids, int count);
    } *ops;
} ofi_fid_fabric;

typedef struct {
    ofi_fid fid;
    const struct ofi_ops_av {
        size_t size;
        int (*insert)(void *av, const void *address, size_t count, uint64_t *peer, uint64_t flags,
                      void *context);
    } *ops;
} ofi_fid_av;

typedef struct {
    ofi_fid fid;
    void *mem_desc;
    uint64_t key;
} ofi_fid_mr;

typedef struct {
    ofi_fid fid;
    void *unused;
    const struct ofi_ops_mr {
        size_t size;
        int (*reg)(void *domain, const void *data, size_t length, uint64_t access, uint64_t offset,
                   uint64_t key, uint64_t flags, ofi_fid_mr **mr, void *context);
    } *mr;
} ofi_fid_domain;

typedef struct {
    uint64_t addr;
    size_t len;
    uint64_t key;
} ofi_rma_iov;

typedef struct {
    const struct iovec *msg_iov;
    void **desc;
    size_t iov_count;
    uint64_t addr;
    const ofi_rma_iov *rma_iov;
    size_t rma_iov_count;
    void *context;
    uint64_t data;
} ofi_msg_rma;

typedef struct {
    ofi_fid fid;
    void *unused[2];
    const struct ofi_ops_msg {
        size_t size;
        ssize_t (*recv)(void *ep, void *data, size_t length, void *desc, uint64_t peer,
                        void *context);
        void *unused[2];
        ssize_t (*send)(void *ep, const void *data, size_t length, void *desc, uint64_t peer,
                        void *context);
        void *also_unused[2];
        ssize_t (*inject)(void *ep, const void *data, size_t length, uint64_t peer);
    } *msg;
    const struct ofi_ops_rma {
        size_t size;
        void *unused[2];
        ssize_t (*readmsg)(void *ep, const ofi_msg_rma *message, uint64_t flags);
        void *also_unused[2];
        ssize_t (*writemsg)(void *ep, const ofi_msg_rma *message, uint64_t flags);
    } *rma;
} ofi_fid_ep;

typedef struct {
    void *op_context;
    uint64_t flags;
    size_t len;
} ofi_cq_msg_entry;

typedef struct {
    void *op_context;
    uint64_t rest[31]; /* Later versions have more fields. */
} ofi_cq_err_entry;

typedef struct {
    ofi_fid fid;
    const struct ofi_ops_cq {
        size_t size;
        ssize_t (*read)(void *cq, ofi_cq_msg_entry *entries, size_t count);
        void *unused;
        ssize_t (*readerr)(void *cq, ofi_cq_err_entry *entry, uint64_t flags);
    } *ops;
} ofi_fid_cq;

#endif
