/* What MPI 4.1 and 5 add, for Open MPI 6.0 under either ABI: openmpi6 CASE. */
#include "cases.h"

/* The linter reads this file with whichever Open MPI is installed. */
#if MPI_VERSION >= 4

enum { LONG = 2 * MiB };

/* Rank 0 sends twice, which the buffer has room for only in turn. */
static void buffer_twice(MPI_Comm comm, void (*flush)(MPI_Comm)) {
    for (int round = 0; round < 2; round++) {
        unsigned char *data = patterned(LONG, rank == 0 ? round : 9);
        if (rank == 0) MPI_Bsend(data, LONG, MPI_BYTE, 1, 0, comm), memset(data, 0, LONG), flush(comm);
        if (rank == 1) MPI_Recv(data, LONG, MPI_BYTE, 0, 0, comm, MPI_STATUS_IGNORE);
        CHECK(rank != 1 || has_pattern(data, LONG, round));
        free(data);
    }
}

static MPI_Session session;

static void flush_the_process(MPI_Comm comm) { (void)comm, MPI_Buffer_flush(); }
static void flush_the_communicator(MPI_Comm comm) { MPI_Comm_flush_buffer(comm); }
static void flush_the_session(MPI_Comm comm) { (void)comm, MPI_Session_flush_buffer(session); }

static void flush_without_blocking(MPI_Comm comm) {
    MPI_Request request;
    MPI_Comm_iflush_buffer(comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void attached_buffers(void) {
    MPI_Comm comm;
    MPI_Group group;
    int size = LONG + 2 * MPI_BSEND_OVERHEAD, ignored;
    void *room = malloc(size), *back;
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    buffer_twice(WORLD, flush_the_process);
    MPI_Buffer_detach(&back, &ignored);

    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_attach_buffer(comm, room, size);
    buffer_twice(comm, flush_the_communicator);
    buffer_twice(comm, flush_without_blocking);
    MPI_Comm_detach_buffer(comm, &back, &ignored);
    MPI_Comm_free(&comm);

    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "buffers", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Session_attach_buffer(session, room, size);
    buffer_twice(comm, flush_the_session);
    MPI_Session_detach_buffer(session, &back, &ignored);
    MPI_Comm_free(&comm), MPI_Group_free(&group), MPI_Session_finalize(&session);
}

/* More elements than an int counts. */
static void large_counts(void) {
    const MPI_Count count = (1LL << 31) + 5, counts[2] = {count - 3, 3};
    const MPI_Aint starts[2] = {0, count - 3};
    unsigned char *data = calloc(count, 1);
    data[count - 1] = 1 + rank;
    MPI_Allreduce_c(MPI_IN_PLACE, data, count, MPI_UNSIGNED_CHAR, MPI_SUM, WORLD);
    CHECK(data[count - 1] == 3 && data[0] == 0);
    data[0] = data[count - 1] = 5 + rank;
    MPI_Allgatherv_c(MPI_IN_PLACE, 0, MPI_BYTE, data, counts, starts, MPI_BYTE, WORLD);
    CHECK(data[0] == 5 && data[count - 1] == 6);
}

static void deadlock(void) { MPI_Recv(NULL, 0, MPI_BYTE, !rank, 7, WORLD, MPI_STATUS_IGNORE); }

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
static const struct test_case CASES[] = {CASE(attached_buffers), CASE(large_counts), CASE(deadlock)};

int main(int argc, char **argv) { return run_cases(argc, argv, CASES, COUNT(CASES)); }
#else
int main(void) { return (void)has_pattern, (void)patterned, (void)guarded, (void)bytes_in, (void)peak_mib, (void)run_cases, 2; }
#endif
