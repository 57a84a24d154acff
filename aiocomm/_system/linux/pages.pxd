# Mapping memory, and advising the kernel about it.

from posix.mman cimport (
    MADV_DONTNEED, MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_REMOVE, MAP_ANONYMOUS, MAP_FAILED,
    MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap, munmap,
)


cdef extern from "<unistd.h>" nogil:
    int getpagesize()


cdef inline char* map_pages(int descriptor, size_t size) noexcept nogil:
    """Map a file shared, or private memory if `descriptor` is -1. NULL means failure; see errno."""
    cdef int flags = MAP_SHARED if descriptor >= 0 else MAP_PRIVATE | MAP_ANONYMOUS
    cdef void* data = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, descriptor, 0)
    return NULL if data == MAP_FAILED else <char*>data


cdef inline char* map_aligned_pages(size_t size, size_t alignment) noexcept nogil:
    """Map private memory that starts at a multiple of `alignment`. NULL means failure."""
    cdef size_t page = getpagesize()
    cdef char* start = map_pages(-1, size + alignment)
    if start == NULL:
        return NULL
    cdef size_t head = -<size_t>start & (alignment - 1)
    if head:
        munmap(start, head)
    munmap(start + head + ((size + page - 1) & ~(page - 1)), alignment - head)
    return start + head


cdef inline void populate_pages(char* data, size_t size) noexcept nogil:
    """Fault these pages in together. Before Linux 5.14 it fails, and they come one by one."""
    madvise(data, size, 23)  # MADV_POPULATE_WRITE, which older C libraries lack


cdef inline void unmap_pages(char* data, size_t size) noexcept nogil:
    munmap(data, size)


cdef inline void advise_huge_pages(char* data, size_t size, bint wanted) noexcept nogil:
    madvise(data, size, MADV_HUGEPAGE if wanted else MADV_NOHUGEPAGE)


cdef inline void discard_pages(char* start, size_t length, bint is_shared) noexcept nogil:
    """Free the whole pages in this range, in every process. They read as zeros afterwards."""
    cdef size_t page = getpagesize()
    cdef size_t first = (<size_t>start + page - 1) & ~(page - 1)
    cdef size_t end = (<size_t>start + length) & ~(page - 1)
    if first < end:
        madvise(<void*>first, end - first, MADV_REMOVE if is_shared else MADV_DONTNEED)
