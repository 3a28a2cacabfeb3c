/* Programs that send far ahead of their receives: buffering CASE. */
#include "cases.h"
#include <sys/resource.h>

enum { BYTES = 4000 };
static int message[BYTES / sizeof(int)];

static void receive_in_order(int count, int from) {
    for (int i = 0; i < count; i++) {
        MPI_Recv(message, BYTES, MPI_BYTE, from, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(message[0] == i);
    }
}

static void allow_only(long mib) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    CHECK(fscanf(file, "%ld", &pages) == 1);
    rlim_t most = pages * sysconf(_SC_PAGESIZE) + (mib << 20);
    CHECK(!fclose(file) && !setrlimit(RLIMIT_AS, &(struct rlimit){most, most}));
}

/* Needs unexpected_limit=8M. Each rank first widens its credit at rank 0, and then falls quiet. */
static void blocking_sends_fill_the_limit(void) {
    enum { WARM = 300, FULL = ((8 << 20) - 20000) / (BYTES + 128) };
    int size;
    MPI_Comm_size(WORLD, &size);
    for (message[0] = 0; rank > 0 && message[0] < WARM; message[0]++) MPI_Send(message, BYTES, MPI_BYTE, 0, 0, WORLD);
    for (int from = 1; rank == 0 && from < size; from++) receive_in_order(WARM, from);
    MPI_Barrier(WORLD);
    for (message[0] = 0; rank == 1 && message[0] < FULL; message[0]++) MPI_Send(message, BYTES, MPI_BYTE, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    if (rank == 0) receive_in_order(FULL, 1);
}

static void senders_wait_when_memory_runs_out(void) {
    enum { COUNT = 30000 };
    static MPI_Request requests[COUNT];
    static int numbers[COUNT + BYTES];
    if (rank == 1) allow_only(50);
    MPI_Barrier(WORLD);
    for (int i = 0; rank == 0 && i < COUNT; i++) {
        numbers[i] = i;
        MPI_Isend(numbers + i, BYTES, MPI_BYTE, 1, 0, WORLD, requests + i);
    }
    MPI_Barrier(WORLD);
    if (rank == 1) receive_in_order(COUNT, 0);
    if (rank == 0) MPI_Waitall(COUNT, requests, MPI_STATUSES_IGNORE);
}

/* Envelopes cannot wait, since the wanted message may lie behind them. */
static void envelopes_outgrow_memory(void) {
    MPI_Request request;
    if (rank == 1) allow_only(4);
    MPI_Barrier(WORLD);
    for (int i = 0; rank == 0 && i < 200000; i++) MPI_Issend(NULL, 0, MPI_BYTE, 1, 0, WORLD, &request);
    MPI_Barrier(WORLD);
}

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
static const struct test_case CASES[] = {
    CASE(blocking_sends_fill_the_limit),
    CASE(senders_wait_when_memory_runs_out),
    CASE(envelopes_outgrow_memory),
};

int main(int argc, char **argv) { return run_cases(argc, argv, CASES, COUNT(CASES)); }
