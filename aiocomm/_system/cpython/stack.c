/* The Python stack of the thread that holds the GIL, for a thread that cannot get it.
 *
 * The frames may change or be freed while they are read. So every byte is copied by the kernel,
 * through a pipe, and a stale pointer gives a short or garbled stack but never a crash.
 * stack.py reads the result. */
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>

#include <fcntl.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "internal/pycore_frame.h"
#include "internal/pycore_runtime.h"
#if PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_interpframe_structs.h"
#endif

enum { MOST_FRAMES = 200, PIECE = 4096, FIRST_OWNER_WITHOUT_CODE = 3 };

typedef struct {
    int pipe[2];
    char *next, *end;
} reader;

static int peek(reader *self, void *to, const void *from, size_t size) {
    for (size_t done = 0; done < size; done += PIECE) {
        ssize_t piece = size - done < PIECE ? size - done : PIECE;
        /* Not write(), whose argument a sanitizer would check. */
        ssize_t copied = syscall(SYS_write, self->pipe[1], (const char *)from + done, piece);
        if (copied <= 0 || read(self->pipe[0], (char *)to + done, copied) != piece) return 0;
    }
    return 1;
}

static void *pointer_at(reader *self, const void *address) {
    void *value;
    return peek(self, &value, address, sizeof value) ? value : NULL;
}

#define FIELD(object, type, name) ((const char *)(object) + offsetof(type, name))

static int put(reader *self, const void *from, size_t size) {
    if (size > (size_t)(self->end - self->next) || !peek(self, self->next, from, size)) return 0;
    self->next += size;
    return 1;
}

static int put_items(reader *self, const void *items, size_t count, uint32_t width) {
    uint32_t head[] = {count, width};
    return count < 1 << 20 && put(self, head, sizeof head) && put(self, items, count * width);
}

static int put_text(reader *self, const char *text) {
    PyASCIIObject head;
    if (!peek(self, &head, text, sizeof head) || !head.state.compact) return 0;
    size_t skipped = head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
    return put_items(self, text + skipped, head.length, head.state.kind);
}

static int put_bytes(reader *self, const void *bytes) {
    PyVarObject head;
    return peek(self, &head, bytes, sizeof head) &&
           put_items(self, FIELD(bytes, PyBytesObject, ob_sval), head.ob_size, 1);
}

static int put_frame(reader *self, const _PyInterpreterFrame *frame) {
#if PY_VERSION_HEX < 0x030D0000
    const char *address = (const char *)frame->f_code, *at = (const char *)frame->prev_instr;
#else
    uintptr_t tagged = (uintptr_t)pointer_at(self, &frame->f_executable);
    const char *address = (const char *)(tagged & ~(uintptr_t)3);
    const char *at = (const char *)frame->instr_ptr;
#endif
    PyCodeObject code;
    if (!peek(self, &code, address, sizeof code) || Py_TYPE(&code) != &PyCode_Type) return 0;
    int32_t head[] = {code.co_firstlineno, at - FIELD(address, PyCodeObject, co_code_adaptive)};
    return put(self, head, sizeof head) && put_text(self, (const char *)code.co_name) &&
           put_text(self, (const char *)code.co_filename) && put_bytes(self, code.co_linetable);
}

static void *innermost_frame(reader *self) {
#if PY_VERSION_HEX < 0x030C0000
    const void *gil = &_PyRuntime.ceval.gil;
#else
    const void *gil = pointer_at(self, &PyInterpreterState_Main()->ceval.gil);
#endif
    const void *thread = pointer_at(self, FIELD(gil, struct _gil_runtime_state, last_holder));
#if PY_VERSION_HEX < 0x030D0000
    const void *c_frame = pointer_at(self, FIELD(thread, PyThreadState, cframe));
    return pointer_at(self, FIELD(c_frame, _PyCFrame, current_frame));
#else
    return pointer_at(self, FIELD(thread, PyThreadState, current_frame));
#endif
}

/* Returns how many bytes of `buffer` it has filled. */
size_t aio_copy_stack(char *buffer, size_t size) {
    reader self = {.next = buffer, .end = buffer + size};
    char *whole = buffer;
    if (pipe2(self.pipe, O_CLOEXEC | O_NONBLOCK)) return 0;
    _PyInterpreterFrame frame = {.previous = innermost_frame(&self)};
    for (int depth = 0; depth < MOST_FRAMES; depth++) {
        if (!peek(&self, &frame, frame.previous, offsetof(_PyInterpreterFrame, localsplus))) break;
        if (frame.owner < FIRST_OWNER_WITHOUT_CODE && !put_frame(&self, &frame)) break;
        whole = self.next;
    }
    close(self.pipe[0]);
    close(self.pipe[1]);
    return whole - buffer;
}
