/* Faults between two hosts. A case that expects an error then ends the job with status 0,
 * since it cannot finalize. Run it only inside rigs/two-hosts: it changes the hosts' firewalls. */
#define _GNU_SOURCE
#include <mpi.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank, is_cut;

static void mend_link(void) {
    if (is_cut && system("nft delete table inet cut") != 0) MPI_Abort(WORLD, 2);
    is_cut = 0;
}

static void report(int error) {
    puts(error == MPI_SUCCESS ? "no error" : "got an error");
    fflush(stdout);
    /* The launcher needs the link to end the job. */
    mend_link();
    MPI_Abort(WORLD, 0);
}

static void stay_away(void) {
    for (;;) pause();
}

static char *mapped(size_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* Drops the incoming packets that `match` describes. */
static void drop(const char *match) {
    char command[300];
    snprintf(command, sizeof command,
             "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
             "add rule inet cut in iifname eth0 %s drop'",
             match);
    if (system(command) != 0) MPI_Abort(WORLD, 2);
    is_cut = 1;
}

static void cut_link_after(int bytes) {
    char match[50];
    snprintf(match, sizeof match, "quota over %d bytes", bytes);
    drop(match);
}

/* Resets this rank's connections to the other host. */
static void reset_connections(void) {
    for (int file = 3; file < 256; file++) {
        struct sockaddr_in peer;
        socklen_t len = sizeof peer;
        if (getpeername(file, (void *)&peer, &len) == 0 && peer.sin_family == AF_INET &&
            ntohl(peer.sin_addr.s_addr) >> 24 != 127)
            connect(file, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    }
}

/* Rank 1's send succeeds, and its payload is then lost in a reset. It makes `file` to say so. */
static void lost_in_a_reset(int bytes, int source, const char *file) {
    enum { WARM = 1 << 20 };
    char *data = mapped(WARM);
    MPI_Request request;
    /* The sender's socket grows until it can hold the message. */
    for (int i = 0; i < 20; i++) MPI_Bcast(data, WARM, MPI_BYTE, 1, WORLD);
    if (rank == 0) drop("ip length gt 500");
    MPI_Barrier(WORLD);
    if (rank == 1) {
        MPI_Send(data, bytes, MPI_BYTE, 0, 0, WORLD);
        mknod(file, S_IFREG | 0600, 0);
        MPI_Recv(NULL, 0, MPI_BYTE, source == MPI_ANY_SOURCE ? source : 0, 0, WORLD, MPI_STATUS_IGNORE);
        stay_away();
    }
    MPI_Irecv(data, bytes, MPI_BYTE, source, 0, WORLD, &request);
    for (int done; access(file, F_OK) != 0; usleep(1000)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    reset_connections();
    mend_link();
    report(MPI_Wait(&request, MPI_STATUS_IGNORE));
}

/* The link is so slow that one message outlasts the timeout, and new connections do not get in. */
static void congested(void) {
    enum { BYTES = 1500000 };
    MPI_Barrier(WORLD);
    usleep(300000);
    drop("tcp flags syn / syn,ack");
    if (rank == 1 && system("tc qdisc add dev eth0 root tbf rate 3mbit burst 16k latency 1s") != 0) MPI_Abort(WORLD, 2);
    MPI_Barrier(WORLD);
    int error = rank ? MPI_Send(mapped(BYTES), BYTES, MPI_BYTE, 0, 0, WORLD)
                     : MPI_Recv(mapped(BYTES), BYTES, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    error = error ? error : MPI_Barrier(WORLD);
    mend_link();
    if (rank == 0) report(error);
    stay_away();
}

static void stopped(void) {
    pid_t self = getpid();
    MPI_Barrier(WORLD);
    if (rank == 1) {
        if (fork() == 0) sleep(7), kill(self, SIGCONT), _exit(0);
        raise(SIGSTOP);
        MPI_Send(NULL, 0, MPI_BYTE, 0, 0, WORLD);
        stay_away();
    }
    report(MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE));
}

static void silent_in_steady_traffic(void) {
    int value = 0, error = MPI_SUCCESS;
    MPI_Barrier(WORLD);
    if (rank == 0) cut_link_after(100000);
    while (error == MPI_SUCCESS)
        error = MPI_Sendrecv_replace(&value, 1, MPI_INT, 1 - rank, 0, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    rank == 0 ? report(error) : stay_away();
}

static void silent_in_one_transfer(void) {
    enum { BYTES = 64 << 20 };
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Send(mapped(BYTES), BYTES, MPI_BYTE, 0, 0, WORLD), stay_away();
    MPI_Probe(1, 0, WORLD, MPI_STATUS_IGNORE);
    cut_link_after(BYTES / 8);
    report(MPI_Recv(mapped(BYTES), BYTES, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE));
}

static void bad_buffer(int guilty) {
    enum { BYTES = 4 << 20 };
    char *data = mapped(BYTES);
    if (rank == guilty) mprotect(data + BYTES / 2, BYTES / 2, PROT_NONE);
    int error = rank == 0 ? MPI_Send(data, BYTES, MPI_BYTE, 1, 0, WORLD)
                          : MPI_Recv(data, BYTES, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    rank == guilty ? report(error) : stay_away();
}

/* The sender starts once `file` exists. Making it takes no descriptor. */
static void no_spare_descriptor(const char *file) {
    if (rank == 1) {
        while (access(file, F_OK) != 0) usleep(1000);
        MPI_Ssend(NULL, 0, MPI_BYTE, 0, 0, WORLD);
        stay_away();
    }
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0});
    mknod(file, S_IFREG | 0600, 0);
    report(MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE));
}

int main(int argc, char **argv) {
    char host[64] = "";
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    gethostname(host, sizeof host);
    if (argc < 2 || strcmp(host, rank ? "host2" : "host1") != 0) return MPI_Abort(WORLD, 2);
    if (!strcmp(argv[1], "silent_in_steady_traffic")) silent_in_steady_traffic();
    if (!strcmp(argv[1], "silent_in_one_transfer")) silent_in_one_transfer();
    if (!strcmp(argv[1], "bad_send_buffer")) bad_buffer(0);
    if (!strcmp(argv[1], "bad_receive_buffer")) bad_buffer(1);
    if (!strcmp(argv[1], "no_spare_descriptor") && argc > 2) no_spare_descriptor(argv[2]);
    if (!strcmp(argv[1], "lost_chunk") && argc > 2) lost_in_a_reset(70000, 1, argv[2]);
    if (!strcmp(argv[1], "lost_with_any_source") && argc > 2) lost_in_a_reset(1000, MPI_ANY_SOURCE, argv[2]);
    if (!strcmp(argv[1], "congested")) congested();
    if (!strcmp(argv[1], "stopped")) stopped();
    return MPI_Abort(WORLD, 2);
}
