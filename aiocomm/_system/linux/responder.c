/* A thread that sleeps until `aiocomm status` connects to this process.
 *
 * It never takes the GIL, which another thread may hold for good. It sends that thread's stack,
 * and leaves the rest of the answer to a second thread, which may have to wait. */
#include <Python.h>

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

size_t aio_copy_stack(char *buffer, size_t size);

enum { MOST_WAITING = 8, STACK_BYTES = 1 << 17, PAUSE_MILLISECONDS = 50 };

static int listener = -1, stop_event = -1;
static pthread_t thread;
static pid_t owner;
static PyObject *answer_with; /* It is never dropped, since a waiting thread may still call it. */
static atomic_int waiting;

static void *finish_answer(void *connection) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(answer_with, "i", (int)(intptr_t)connection);
    if (!result) PyErr_WriteUnraisable(answer_with);
    Py_XDECREF(result);
    PyGILState_Release(state);
    waiting--;
    return NULL;
}

static int send_stack(int connection) {
    char *message = malloc(STACK_BYTES);
    if (!message) return 0;
    uint32_t size = aio_copy_stack(message + sizeof size, STACK_BYTES - sizeof size);
    memcpy(message, &size, sizeof size);
    ssize_t whole = sizeof size + size;
    ssize_t sent = send(connection, message, whole, MSG_NOSIGNAL | MSG_DONTWAIT);
    free(message);
    return sent == whole;
}

/* Returns whether another thread has taken over `connection`. */
static int answer(int connection) {
    struct ucred asker;
    socklen_t length = sizeof asker;
    pthread_t finisher;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &asker, &length)) return 0;
    if (asker.uid != geteuid() || !send_stack(connection) || waiting >= MOST_WAITING) return 0;
    waiting++;
    if (pthread_create(&finisher, NULL, finish_answer, (void *)(intptr_t)connection)) {
        waiting--;
        return 0;
    }
    pthread_detach(finisher);
    return 1;
}

static void *respond(void *unused) {
    struct pollfd watched[] = {{stop_event, POLLIN, 0}, {listener, POLLIN, 0}};
    (void)unused;
    while (poll(watched, 2, -1) >= 0 || errno == EINTR) {
        if (watched[0].revents || watched[1].revents & POLLNVAL) break;
        int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0)
            poll(watched, 1, PAUSE_MILLISECONDS); /* The process may be out of descriptors. */
        else if (!answer(connection))
            close(connection);
    }
    return NULL;
}

/* `socket` listens and does not block. Returns 0, or else an error number. */
int aio_start_responding(int socket, PyObject *function) {
    sigset_t all, before;
    if ((stop_event = eventfd(0, EFD_CLOEXEC)) < 0) return errno;
    if (owner != getpid()) waiting = 0; /* A forked child does not have its parent's threads. */
    owner = getpid();
    listener = socket;
    if (answer_with != function) answer_with = Py_NewRef(function);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* The program's own threads get the signals. */
    int error = pthread_create(&thread, NULL, respond, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        close(stop_event);
        stop_event = -1;
    }
    return error;
}

void aio_stop_responding(void) {
    if (stop_event < 0) return;
    if (owner == getpid()) { /* C code may have forked without telling Python. */
        eventfd_write(stop_event, 1);
        pthread_join(thread, NULL);
    }
    close(stop_event);
    stop_event = -1;
}
