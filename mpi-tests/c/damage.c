/* Preloaded into a job, this flips one bit in the first long read that rank 1 makes from a socket,
 * as a faulty adapter or library might. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { LONG_READ = 20000 };

static ssize_t damage(char *start, size_t room, ssize_t got) {
    static int is_done;
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (!is_done && got >= LONG_READ && room >= LONG_READ && rank && strcmp(rank, "1") == 0) {
        start[LONG_READ / 2] ^= 0x10;
        is_done = 1;
    }
    return got;
}

ssize_t recv(int socket, void *into, size_t room, int flags) {
    ssize_t (*next)(int, void *, size_t, int) = dlsym(RTLD_NEXT, "recv");
    return damage(into, room, next(socket, into, room, flags));
}

ssize_t recvmsg(int socket, struct msghdr *message, int flags) {
    ssize_t (*next)(int, struct msghdr *, int) = dlsym(RTLD_NEXT, "recvmsg");
    ssize_t got = next(socket, message, flags);
    if (message->msg_iovlen == 0) return got;
    return damage(message->msg_iov[0].iov_base, message->msg_iov[0].iov_len, got);
}
