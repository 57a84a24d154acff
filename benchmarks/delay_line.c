/* delay_line NANOSECONDS DEVICE NAMESPACE NAMESPACE
 *
 * Carries packets between the TUN devices of two network namespaces, each after the delay. It
 * prints a line when it is ready, and ends when its standard input closes. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

/* While every slot is taken, packets wait in the device's own queue. */
enum { SLOTS = 2048, LARGEST_PACKET = 65535, SECOND = 1000000000 };

typedef struct {
    int64_t due;
    ssize_t length;
    char bytes[LARGEST_PACKET];
} packet;

typedef struct {
    int from, to;
    int64_t delay;
    packet slots[SLOTS];
} direction;

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

static int attach(const char *device, const char *namespace) {
    struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(request.ifr_name, IFNAMSIZ, "%s", device);
    if (setns(open(namespace, O_RDONLY), CLONE_NEWNET) < 0)
        err(1, "%s", namespace);
    int tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (tun < 0 || ioctl(tun, TUNSETIFF, &request) < 0)
        err(1, "%s", device);
    return tun;
}

static void *carry(void *argument) {
    direction *line = argument;
    for (uint64_t taken = 0, delivered = 0;;) {
        packet *oldest = &line->slots[delivered % SLOTS], *vacant = &line->slots[taken % SLOTS];
        int64_t wait = taken == delivered ? SECOND : oldest->due - nanoseconds();
        int has_room = taken - delivered < SLOTS;
        if (wait <= 0) {
            if (write(line->to, oldest->bytes, oldest->length) < 0)
                warn("a packet was lost");
            delivered++;
        }
        if (has_room && (vacant->length = read(line->from, vacant->bytes, LARGEST_PACKET)) > 0) {
            vacant->due = nanoseconds() + line->delay;
            taken++;
        } else if (wait > 0) {
            struct pollfd source = {.fd = line->from, .events = POLLIN};
            ppoll(&source, has_room, &(struct timespec){wait / SECOND, wait % SECOND}, NULL);
        }
    }
    return NULL;
}

int main(int count, char **arguments) {
    static direction lines[2];
    if (count != 5)
        errx(2, "usage: delay_line NANOSECONDS DEVICE NAMESPACE NAMESPACE");
    for (int side = 0; side < 2; side++) {
        lines[side].from = lines[1 - side].to = attach(arguments[2], arguments[3 + side]);
        lines[side].delay = atoll(arguments[1]);
    }
    for (int side = 0; side < 2; side++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, carry, &lines[side]))
            errx(1, "cannot start a thread");
    }
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {
    }
    return 0;
}
