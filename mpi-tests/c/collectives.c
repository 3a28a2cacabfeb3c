/* What the collectives promise besides right answers: collectives CASE. */
#include "cases.h"
#if OMPI_MAJOR_VERSION < 5
#include <mpi-ext.h>
#define MPI_Allreduce_init MPIX_Allreduce_init
#define MPI_Bcast_init MPIX_Bcast_init
#define MPI_Neighbor_alltoall_init MPIX_Neighbor_alltoall_init
#endif

static void finish(MPI_Request *request) { MPI_Wait(request, MPI_STATUS_IGNORE); }

static int class_of(int error) { return MPI_Error_class(error, &error), error; }

/* The terms are so unlike in size that the order of adding them shows. Ranks arrive in any order. */
static void sums_have_the_same_bits(void) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    srand(rank);
    for (int count = 1; count < 200000; count *= 7) {
        size_t bytes = count * sizeof(double);
        double *terms = malloc(bytes), *first = malloc(bytes), *sums = malloc(bytes);
        for (int i = 0; i < count; i++) terms[i] = (rand() % 2001 - 1000.0) / 7 * (1 << rand() % 30);
        for (int i = 3; i < count; i += 5) terms[i] = rank % 2 ? __builtin_nan("1") : -__builtin_nan("2");
        MPI_Allreduce(terms, first, count, MPI_DOUBLE, MPI_SUM, WORLD);
        MPI_Bcast(first, count, MPI_DOUBLE, 0, WORLD);
        for (int round = 0; round < 6; round++) {
            MPI_Request request = MPI_REQUEST_NULL;
            void *from = round % 2 ? MPI_IN_PLACE : terms;
            usleep(rand() % 300);
            memcpy(sums, terms, bytes);
            if (round % 3 == 0) MPI_Allreduce(from, sums, count, MPI_DOUBLE, MPI_SUM, copy);
            if (round % 3 == 1) MPI_Iallreduce(from, sums, count, MPI_DOUBLE, MPI_SUM, copy, &request);
            if (round % 3 == 2) MPI_Allreduce_init(from, sums, count, MPI_DOUBLE, MPI_SUM, WORLD, MPI_INFO_NULL, &request), MPI_Start(&request);
            finish(&request);
            if (round % 3 == 2) MPI_Request_free(&request);
            CHECK(memcmp(first, sums, bytes) == 0);
        }
        free(terms), free(first), free(sums);
    }
    MPI_Comm_free(&copy);
}

/* Even in a communicator's first call, and by more calls than a board has cells. */
static void a_root_runs_ahead(void) {
    enum { CALLS = 1000 };
    int data[300];
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    if (rank != 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, comm, MPI_STATUS_IGNORE);
    for (int call = 0; call < CALLS; call++) {
        int count = 1 + call % COUNT(data);
        data[count - 1] = rank == 0 ? call : -1;
        MPI_Bcast(data, count, MPI_INT, 0, comm);
        CHECK(data[count - 1] == call);
    }
    for (int to = 1; rank == 0 && to < ranks; to++) MPI_Send(NULL, 0, MPI_INT, to, 0, comm);
    MPI_Comm_free(&comm);
}

/* All ranks but one stay out of MPI until that one, having its result, makes a file. */
static void nonblocking_calls_overlap(void) {
    enum { LONG = 600000 };
    int *data = malloc(LONG * sizeof *data), process = getpid();
    char path[64];
    MPI_Bcast(&process, 1, MPI_INT, 0, WORLD);
    for (int round = 0; round < 6; round++) {
        int count = round < 2 ? 1 : LONG, waiter = round % 2 ? 0 : ranks - 1;
        MPI_Request request;
        snprintf(path, sizeof path, "/tmp/tagmq-overlap-%d-%d", process, round);
        for (int i = 0; i < count; i++) data[i] = i + rank;
        if (round < 4) MPI_Iallreduce(MPI_IN_PLACE, data, count, MPI_INT, MPI_MAX, WORLD, &request);
        else MPI_Ibcast(data, count, MPI_INT, ranks - 1, WORLD, &request);
        if (rank == waiter) finish(&request), fclose(fopen(path, "w"));
        while (access(path, F_OK) != 0) usleep(1000);
        finish(&request);
        CHECK(data[count - 1] == count + ranks - 2);
        MPI_Barrier(WORLD);
        if (rank == waiter) unlink(path);
    }
    free(data);
}

static void persistent_calls_start_in_any_order(void) {
    int values[3];
    MPI_Request requests[3];
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    for (int r = 0; r < 3; r++) MPI_Bcast_init(values + r, 1, MPI_INT, 0, comm, MPI_INFO_NULL, requests + r);
    MPI_Comm_free(&comm);
    for (int round = 0; round < 50; round++) {
        for (int r = 0; r < 3; r++) values[r] = rank == 0 ? round * 3 + r : -1;
        for (int r = 0; r < 3; r++) MPI_Start(requests + (r + rank + round) % 3);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        for (int r = 0; r < 3; r++) CHECK(values[r] == round * 3 + r);
    }
    for (int r = 0; r < 3; r++) MPI_Request_free(requests + r);
}

/* Open MPI's disconnect is a barrier and a free, and the receive must be over when that returns. */
static void a_barrier_brings_in_earlier_messages(void) {
    for (int round = 0; round < 50; round++) {
        int value = rank == 0 ? round : -1;
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_dup(WORLD, &comm);
        if (rank == 1) MPI_Irecv(&value, 1, MPI_INT, 0, 0, comm, &request), MPI_Request_free(&request), usleep(300);
        if (rank == 0) MPI_Send(&value, 1, MPI_INT, 1, 0, comm);
        MPI_Comm_disconnect(&comm);
        CHECK(rank > 1 || value == round);
    }
}

/* Under ob1 a receiver may give a longer count than the sender. */
static void spare_room_is_allowed(void) {
    int sent[8] = {1, 2, 3, 4, 5, 6, 7, 8}, got[8] = {0}, *counts = calloc(ranks, sizeof(int)), *places = calloc(ranks, sizeof(int));
    for (int r = 0; r < ranks; r++) counts[r] = 1 + r % 3;
    MPI_Scatterv(sent, counts, places, MPI_INT, got, 8, MPI_INT, 0, WORLD);
    CHECK(got[counts[rank] - 1] == counts[rank] && got[counts[rank]] == 0);
    MPI_Bcast(rank == 0 ? sent : got, rank == 0 ? 5 : 8, MPI_INT, 0, WORLD);
    CHECK(rank == 0 || (got[4] == 5 && got[5] == 0));
    free(counts), free(places);
}

/* Open MPI keeps some neighbour calls from a rank whose counts are 0. Later calls must still meet. */
static void ranks_without_neighbours_keep_in_step(void) {
    int degree = rank < 2, other = 1 - rank, one = 1, got = -1, sum;
    MPI_Comm comm;
    MPI_Request request;
    MPI_Dist_graph_create_adjacent(WORLD, degree, &other, &one, degree, &other, &one, MPI_INFO_NULL, 0, &comm);
    for (int call = 0; call < 6; call++, got = -1) {
        request = MPI_REQUEST_NULL;
        if (call == 0) MPI_Neighbor_allgather(&rank, degree, MPI_INT, &got, degree, MPI_INT, comm);
        if (call == 1) MPI_Neighbor_alltoall(&rank, degree, MPI_INT, &got, degree, MPI_INT, comm);
        if (call == 2) MPI_Ineighbor_allgather(&rank, degree, MPI_INT, &got, degree, MPI_INT, comm, &request);
        if (call == 3) MPI_Ineighbor_alltoall(&rank, degree, MPI_INT, &got, degree, MPI_INT, comm, &request);
        if (call >= 4) MPI_Neighbor_alltoall_init(&rank, degree, MPI_INT, &got, degree, MPI_INT, comm, MPI_INFO_NULL, &request);
        if (call >= 4) MPI_Start(&request);
        finish(&request);
        CHECK(got == (degree ? other : -1));
        if (call < 2) MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm);
        else if (call < 4) MPI_Iallreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm, &request);
        else MPI_Request_free(&request), MPI_Allreduce_init(&one, &sum, 1, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &request), MPI_Start(&request);
        finish(&request);
        CHECK(sum == ranks);
        if (call >= 4) MPI_Request_free(&request);
    }
    MPI_Comm_free(&comm);
}

/* The counters then show who did them. */
static void a_thousand_of_each(void) {
    int value = 1, *all = calloc(2 * ranks, sizeof *all);
    for (int round = 0; round < 1000; round++) {
        MPI_Barrier(WORLD);
        MPI_Bcast(&value, 1, MPI_INT, round % ranks, WORLD);
        MPI_Reduce(&value, all, 1, MPI_INT, MPI_SUM, round % ranks, WORLD);
        MPI_Allgather(&value, 1, MPI_INT, all, 1, MPI_INT, WORLD);
        MPI_Alltoall(all, 1, MPI_INT, all + ranks, 1, MPI_INT, WORLD);
        MPI_Allreduce(all + ranks, all, 1, MPI_INT, MPI_SUM, WORLD);
        CHECK(all[0] == ranks);
    }
    free(all);
}

/* Rank 1 reaches each barrier only if rank 0 serves it from inside. */
static void other_traffic_moves(void) {
    unsigned char *data = rank == 0 ? patterned(MiB, 3) : guarded(MiB);
    int value = rank == 0 ? 5 : 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Win window;
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Irecv(data, MiB, MPI_BYTE, 1, 0, WORLD, &request);
    if (rank == 1) usleep(50000), MPI_Ssend(data, MiB, MPI_BYTE, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    finish(&request);
    CHECK(data[MiB - 1] == GUARD);

    MPI_Iallreduce(MPI_IN_PLACE, data, MiB, MPI_BYTE, MPI_BAND, WORLD, &request);
    if (rank == 1) usleep(50000), finish(&request);
    MPI_Barrier(WORLD);
    finish(&request);

    int *exposed, fetched = 0;
    MPI_Win_allocate(sizeof value, 1, MPI_INFO_NULL, WORLD, &exposed, &window);
    *exposed = value;
    MPI_Barrier(WORLD);
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Get(&fetched, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_unlock(0, window);
        CHECK(fetched == 5);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    free(data);
}

/* A sleep shows as a voluntary switch, which neither spinning nor yielding is. */
static void waiting_ranks_sleep(void) {
    struct rusage before, after;
    MPI_Barrier(WORLD);
    getrusage(RUSAGE_THREAD, &before);
    if (rank == 0) usleep(500000);
    MPI_Barrier(WORLD);
    getrusage(RUSAGE_THREAD, &after);
    CHECK(rank == 0 || after.ru_nvcsw > before.ru_nvcsw);
}

/* The last rank leaves messages for the first on a communicator whose context is used again. */
static void stale_messages_never_match(void) {
    for (int round = 0; round < 40; round++) {
        MPI_Comm comm;
        int value = -1;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Barrier(comm);
        if (rank == 0) usleep(200);
        for (int i = 0; rank == ranks - 1 && i < 1 + round % 4 * 30; i++) MPI_Send(&value, 1, MPI_INT, 0, 0, comm);
        MPI_Barrier(comm);
        MPI_Comm_free(&comm);
        MPI_Comm_dup(WORLD, &comm);
        if (rank == ranks - 1) MPI_Send(&round, 1, MPI_INT, 0, 0, comm);
        if (rank == 0) MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
        CHECK(rank != 0 || value == round);
        MPI_Comm_free(&comm);
    }
}

static long mapped_mib(void) {
    FILE *file = fopen("/proc/self/statm", "r");
    long pages = 0;
    CHECK(fscanf(file, "%ld", &pages) == 1);
    return fclose(file), pages * sysconf(_SC_PAGESIZE) / MiB;
}

static void memory_is_bounded(void) {
    enum { COMMUNICATORS = 200, BLOCK = 256 << 10 };
    MPI_Comm comms[COMMUNICATORS];
    unsigned char *data = guarded(ranks * BLOCK);
    for (int c = 0; c < COMMUNICATORS; c++) MPI_Comm_dup(WORLD, &comms[c]);
    long touched = peak_mib(), mapped = mapped_mib();
    for (int c = 0; c < COMMUNICATORS; c++) MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, data, BLOCK, MPI_BYTE, comms[c]);
    CHECK(peak_mib() - touched < 8 + 2 * ranks && mapped_mib() - mapped < 8);
    for (int c = 0; c < COMMUNICATORS; c++) MPI_Comm_free(&comms[c]);
    free(data);
}

/* Each communicator has the context of the last, on which a call has failed. */
static void wrong_lengths_are_errors(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int round = 0; round < 4; round++) {
        int data[4] = {rank, rank, rank, rank}, all[4], count = rank == 1 ? 2 : 4;
        MPI_Comm comm;
        MPI_Request request;
        MPI_Comm_dup(WORLD, &comm);
        CHECK(class_of(MPI_Bcast(data, count, MPI_INT, 0, comm)) == (rank == 1 ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
        CHECK(data[1] == 0 && data[2] == (rank == 1));
        CHECK(MPI_Barrier(comm) == MPI_SUCCESS);
        CHECK(MPI_Barrier(WORLD) == MPI_SUCCESS);
        if (round % 2) MPI_Iallreduce(data, all, count, MPI_INT, MPI_SUM, comm, &request);
        int error = round % 2 ? MPI_Wait(&request, MPI_STATUS_IGNORE) : MPI_Allreduce(data, all, count, MPI_INT, MPI_SUM, comm);
        CHECK(class_of(error) == MPI_ERR_TRUNCATE && class_of(MPI_Barrier(comm)) == MPI_ERR_TRUNCATE);
        MPI_Comm_free(&comm);
    }
}

/* Needs a launcher that lets the others live on. */
static void a_death_is_an_error(void) {
    int value = 1;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(WORLD);
    if (rank == ranks - 1) usleep(100000), raise(SIGKILL);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD) != MPI_SUCCESS);
    CHECK(MPI_Barrier(WORLD) != MPI_SUCCESS);
    printf("rank %d got its errors\n", rank), fflush(stdout);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, 1 - rank, 0, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    _exit(0);
}

/* Neither call may return. */
static void different_calls(void) {
    int value = 1;
    if (rank == 0) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD);
    else MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
    CHECK(!"a call returned");
}

/* One launch for those that hold on any hosts. */
static void promises(void) {
    sums_have_the_same_bits(), a_root_runs_ahead(), nonblocking_calls_overlap(), persistent_calls_start_in_any_order();
    spare_room_is_allowed(), ranks_without_neighbours_keep_in_step(), waiting_ranks_sleep(), memory_is_bounded();
}

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
static const struct test_case CASES[] = {
    CASE(sums_have_the_same_bits),
    CASE(a_root_runs_ahead),
    CASE(nonblocking_calls_overlap),
    CASE(persistent_calls_start_in_any_order),
    CASE(a_barrier_brings_in_earlier_messages),
    CASE(spare_room_is_allowed),
    CASE(ranks_without_neighbours_keep_in_step),
    CASE(a_thousand_of_each),
    CASE(other_traffic_moves),
    CASE(waiting_ranks_sleep),
    CASE(stale_messages_never_match),
    CASE(memory_is_bounded),
    CASE(promises),
    CASE(wrong_lengths_are_errors),
    CASE(a_death_is_an_error),
    CASE(different_calls),
};

int main(int argc, char **argv) { return run_cases(argc, argv, CASES, COUNT(CASES)); }
