/* Faults between two hosts. Each case expects an error, and then ends the job with status 0,
 * since it cannot finalize. Run it only inside rigs/two-hosts: it changes the first host's firewall. */
#define _GNU_SOURCE
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank, is_cut;

static void expect_error(int error) {
    puts(error == MPI_SUCCESS ? "no error" : "got an error");
    fflush(stdout);
    /* The launcher needs the link to end the job. */
    if (is_cut && system("nft delete table inet cut") != 0) MPI_Abort(WORLD, 2);
    MPI_Abort(WORLD, 0);
}

static void stay_away(void) {
    for (;;) pause();
}

static char *mapped(size_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* Drops all that comes in after the next `bytes`. */
static void cut_link_after(int bytes) {
    char command[300];
    snprintf(command, sizeof command,
             "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
             "add rule inet cut in iifname eth0 quota over %d bytes drop'",
             bytes);
    if (system(command) != 0) MPI_Abort(WORLD, 2);
    is_cut = 1;
}

static void silent_in_steady_traffic(void) {
    int value = 0, error = MPI_SUCCESS;
    MPI_Barrier(WORLD);
    if (rank == 0) cut_link_after(100000);
    while (error == MPI_SUCCESS)
        error = MPI_Sendrecv_replace(&value, 1, MPI_INT, 1 - rank, 0, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    rank == 0 ? expect_error(error) : stay_away();
}

static void silent_in_one_transfer(void) {
    enum { BYTES = 64 << 20 };
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Send(mapped(BYTES), BYTES, MPI_BYTE, 0, 0, WORLD), stay_away();
    MPI_Probe(1, 0, WORLD, MPI_STATUS_IGNORE);
    cut_link_after(BYTES / 8);
    expect_error(MPI_Recv(mapped(BYTES), BYTES, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE));
}

static void bad_buffer(int guilty) {
    enum { BYTES = 4 << 20 };
    char *data = mapped(BYTES);
    if (rank == guilty) mprotect(data + BYTES / 2, BYTES / 2, PROT_NONE);
    int error = rank == 0 ? MPI_Send(data, BYTES, MPI_BYTE, 1, 0, WORLD)
                          : MPI_Recv(data, BYTES, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    rank == guilty ? expect_error(error) : stay_away();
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
    expect_error(MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE));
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
    return MPI_Abort(WORLD, 2);
}
