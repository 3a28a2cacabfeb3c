/* Mistakes that `tagmq run --check` must find, and correct programs that look like them.
 * It runs the cases that its arguments name, on three ranks. A line that ends with a case's name
 * is one that the finding must point to. */
#include <mpi.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define ALL MPI_STATUSES_IGNORE
enum { LONG = 1 << 17 };
static int rank, ranks, next, last, whole[256];
static double reals[LONG], more[LONG];

static MPI_Datatype committed(MPI_Datatype type) { return MPI_Type_commit(&type), type; }

static MPI_Datatype record(MPI_Datatype first, MPI_Datatype second) {
    MPI_Datatype type;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 8}, (MPI_Datatype[]){first, second}, &type);
    return committed(type);
}

static MPI_Datatype column(int rows, int width, MPI_Datatype element) {
    MPI_Datatype type;
    MPI_Type_vector(rows, 1, width, element, &type);
    return committed(type);
}

static void give(int count, MPI_Datatype type, MPI_Request *request) { MPI_Isend(reals, count, type, next, 0, WORLD, request); }
static void take(int count, MPI_Datatype type) { MPI_Recv(more, count, type, last, 0, WORLD, IGNORE); }

/* Every rank makes these mistakes, and the job goes on. */

static void doubles_as_ints(void) {
    MPI_Request request;
    MPI_Isend(reals, 4, MPI_DOUBLE, next, 0, WORLD, &request); // doubles_as_ints
    MPI_Recv(whole, 8, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, IGNORE); // doubles_as_ints
    MPI_Wait(&request, IGNORE);
}

static void fields_swapped(void) {
    MPI_Datatype sent = record(MPI_DOUBLE, MPI_INT), taken = record(MPI_DOUBLE, MPI_FLOAT);
    MPI_Request requests[2];
    MPI_Send_init(reals, 5000, sent, next, 0, WORLD, &requests[0]); // fields_swapped
    MPI_Recv_init(more, 6000, taken, last, 0, WORLD, &requests[1]); // fields_swapped
    MPI_Type_free(&sent), MPI_Type_free(&taken);
    MPI_Startall(2, requests), MPI_Waitall(2, requests, ALL);
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);
}

static void probed_as_floats(void) {
    MPI_Message message;
    MPI_Bsend(whole, 4, MPI_INT, rank, 0, WORLD); // probed_as_floats
    MPI_Mprobe(rank, 0, WORLD, &message, IGNORE);
    MPI_Mrecv(more, 4, MPI_FLOAT, &message, IGNORE); // probed_as_floats
}

static void column_changed(void) {
    MPI_Datatype type = column(8, 2, MPI_DOUBLE);
    MPI_Request request;
    MPI_Isend(reals, 1, type, next, 0, WORLD, &request); // column_changed
    MPI_Type_free(&type);
    take(8, MPI_DOUBLE), reals[6]++;
    for (int is_over = 0; !is_over;) MPI_Test(&request, &is_over, IGNORE); // column_changed
}

static void columns_cross(void) {
    MPI_Datatype evens = column(8, 2, MPI_DOUBLE), thirds = column(8, 3, MPI_DOUBLE);
    MPI_Request requests[4];
    MPI_Irecv(more, 1, evens, last, 0, WORLD, &requests[0]); // columns_cross
    MPI_Irecv(more + 1, 1, thirds, last, 0, WORLD, &requests[1]); // columns_cross
    give(8, MPI_DOUBLE, &requests[2]), give(8, MPI_DOUBLE, &requests[3]);
    MPI_Waitall(4, requests, ALL), MPI_Type_free(&evens), MPI_Type_free(&thirds);
}

static void exchange_in_one_buffer(void) {
    MPI_Sendrecv(reals, 8, MPI_DOUBLE, next, 0, reals + 7, 8, MPI_DOUBLE, last, 0, WORLD, IGNORE); // exchange_in_one_buffer
}

static void ready_too_soon(void) {
    MPI_Rsend(reals, 8, MPI_DOUBLE, next, 0, WORLD); // ready_too_soon
    MPI_Probe(last, 0, WORLD, IGNORE);
    MPI_Recv(more, 8, MPI_DOUBLE, last, 0, WORLD, IGNORE); // ready_too_soon
}

static void other_operation(void) {
    if (rank == 2) MPI_Allreduce(reals, more, 4, MPI_DOUBLE, MPI_MAX, WORLD); // other_operation
    else MPI_Allreduce(reals, more, 4, MPI_DOUBLE, MPI_SUM, WORLD); // other_operation
}

static void other_type(void) {
    MPI_Request request;
    if (rank == 1) MPI_Ibcast(reals, 4, MPI_INT64_T, 0, WORLD, &request); // other_type
    else MPI_Ibcast(reals, 4, MPI_DOUBLE, 0, WORLD, &request); // other_type
    MPI_Wait(&request, IGNORE);
}

static void other_part(void) {
    int counts[] = {2, 2, 2}, places[] = {0, 2, 4};
    if (rank == 2) MPI_Gatherv(reals, 2, MPI_INT64_T, NULL, NULL, NULL, MPI_DATATYPE_NULL, 0, WORLD); // other_part
    else MPI_Gatherv(reals, 2, MPI_DOUBLE, more, counts, places, MPI_DOUBLE, 0, WORLD); // other_part
}

static void other_neighbour(void) {
    MPI_Comm ring;
    MPI_Cart_create(WORLD, 1, &ranks, (int[]){1}, 0, &ring);
    MPI_Neighbor_alltoall(reals, 2, MPI_FLOAT, more, 2, MPI_INT, ring); // other_neighbour
    MPI_Comm_free(&ring);
}

static void summand_changed(void) {
    MPI_Request request;
    MPI_Iallreduce(reals, more, 4, MPI_DOUBLE, MPI_SUM, WORLD, &request); // summand_changed
    reals[1]++;
    MPI_Wait(&request, IGNORE); // summand_changed
}

static void never_completed(void) {
    MPI_Request request;
    MPI_Isend(whole + 200, 1, MPI_INT, next, 0, WORLD, &request); // never_completed
    take(1, MPI_INT);
}

static void still_posted(void) {
    static int place = 210;
    MPI_Request request;
    MPI_Irecv(whole + place++, 1, MPI_INT, last, 77, WORLD, &request); // still_posted
}

static void never_received(void) {
    MPI_Bsend(whole, 1, MPI_INT, next, 78, WORLD); // never_received
    MPI_Probe(last, 78, WORLD, IGNORE);
}

/* These end the job. */

static void too_short(void) {
    MPI_Request request;
    MPI_Isend(reals, 9, MPI_DOUBLE, next, 0, WORLD, &request); // too_short
    MPI_Recv(more, 8, MPI_DOUBLE, last, 0, WORLD, IGNORE); // too_short
    MPI_Wait(&request, IGNORE);
}

static void other_length(void) {
    if (rank == 0) MPI_Bcast(reals, 8, MPI_DOUBLE, 0, WORLD); // other_length
    else MPI_Bcast(reals, 4, MPI_DOUBLE, 0, WORLD); // other_length
}

static void other_root(void) {
    if (rank == 1) MPI_Bcast(reals, 8, MPI_DOUBLE, 1, WORLD); // other_root
    else MPI_Bcast(reals, 8, MPI_DOUBLE, 0, WORLD); // other_root
}

static void other_call(void) {
    if (rank == 1) MPI_Barrier(WORLD); // other_call
    else MPI_Allreduce(reals, more, 1, MPI_DOUBLE, MPI_SUM, WORLD); // other_call
}

static void relies_on_buffering(void) {
    MPI_Send(reals, 1, MPI_DOUBLE, next, 0, WORLD); // relies_on_buffering
    take(1, MPI_DOUBLE);
}

/* The rest are correct. */

static void exchange(int count, MPI_Datatype sent, int room, MPI_Datatype taken) {
    MPI_Sendrecv(reals, count, sent, next, 0, more, room, taken, MPI_ANY_SOURCE, 0, WORLD, IGNORE);
    MPI_Barrier(WORLD);
}

static void like_types(void) {
    exchange(4, MPI_INT, 9, MPI_INT32_T), exchange(4, MPI_LONG, 4, MPI_INT64_T), exchange(0, MPI_INT, 1, MPI_FLOAT);
    exchange(32, MPI_BYTE, 4, MPI_DOUBLE), exchange(4, MPI_DOUBLE, 32, MPI_PACKED), exchange(2, MPI_2INT, 4, MPI_INT);
    MPI_Sendrecv_replace(reals, LONG, MPI_DOUBLE, next, 0, last, 0, WORLD, IGNORE);
    /* Each new datatype is likely to have the address of the last. */
    for (int turn = 0; turn < 6; turn++) {
        MPI_Datatype element = turn % 2 ? MPI_FLOAT : MPI_INT, type = column(8, 3, element);
        exchange(2, type, 16, element), MPI_Type_free(&type);
    }
    MPI_Datatype pair = record(MPI_DOUBLE, MPI_INT), nested = column(3, 2, pair);
    exchange(1, MPI_DOUBLE, 3, pair), exchange(2, nested, 6, MPI_DOUBLE_INT);
    MPI_Type_free(&pair), MPI_Type_free(&nested);
}

static void shared_arrays(void) {
    MPI_Datatype type = column(8, 4, MPI_DOUBLE);
    MPI_Request requests[4];
    for (int at = 0; at < 2; at++) {
        MPI_Irecv(reals + 1 + at, 1, type, last, 0, WORLD, &requests[at]);
        give(1, type, &requests[2 + at]);
    }
    reals[3]++;
    MPI_Waitall(4, requests, ALL), MPI_Type_free(&type);
}

static void given_back_without_a_wait(void) {
    MPI_Request request;
    give(8, MPI_DOUBLE, &request), MPI_Request_free(&request), take(8, MPI_DOUBLE), MPI_Barrier(WORLD);
    MPI_Irecv(reals, 8, MPI_DOUBLE, last, 1, WORLD, &request), MPI_Cancel(&request), MPI_Wait(&request, IGNORE);
    give(8, MPI_DOUBLE, &request), take(8, MPI_DOUBLE);
    for (int is_over = 0; !is_over;) MPI_Request_get_status(request, &is_over, IGNORE);
    reals[0]++, MPI_Bcast(reals, 8, MPI_DOUBLE, 0, WORLD), MPI_Wait(&request, IGNORE);
    MPI_Send_init(reals, 8, MPI_DOUBLE, next, 0, WORLD, &request);
    for (int turn = 0; turn < 3; turn++) reals[0]++, MPI_Start(&request), take(8, MPI_DOUBLE), MPI_Wait(&request, IGNORE);
    MPI_Irecv(more, 8, MPI_DOUBLE, last, 2, WORLD, &request), MPI_Barrier(WORLD);
    MPI_Rsend(reals, 8, MPI_DOUBLE, next, 2, WORLD), MPI_Wait(&request, IGNORE);
}

/* More than a link holds, of two types with one length, some of them withdrawn from the queue. */
static void long_queue(void) {
    enum { SENDS = 3000 };
    static MPI_Request requests[SENDS];
    static int is_withdrawn[SENDS];
    if (rank == 0) {
        for (int at = 0; at < SENDS; at++) {
            MPI_Isend(reals, 256, at % 2 ? MPI_INT : MPI_FLOAT, 1, 0, WORLD, &requests[at]);
            if (at % 500 != 499) continue;
            MPI_Status status;
            MPI_Cancel(&requests[at - 2]), MPI_Wait(&requests[at - 2], &status);
            MPI_Test_cancelled(&status, &is_withdrawn[at - 2]);
        }
    }
    MPI_Bcast(is_withdrawn, SENDS, MPI_INT, 0, WORLD);
    for (int at = 0; rank == 1 && at < SENDS; at++)
        if (!is_withdrawn[at]) take(256, at % 2 ? MPI_INT : MPI_FLOAT);
    if (rank == 0) MPI_Waitall(SENDS, requests, ALL);
}

static void unlike_arguments(void) {
    MPI_Datatype type = column(4, 2, MPI_DOUBLE), empty;
    MPI_Type_contiguous(0, MPI_INT, &empty), MPI_Type_commit(&empty);
    int counts[] = {4, 0, 4}, places[] = {0, 4, 4}, none[] = {0, 0, 0}, is_root = rank == 0;
    MPI_Bcast(reals, rank ? 4 : 1, rank ? MPI_DOUBLE : type, 0, WORLD);
    MPI_Bcast(reals, rank, empty, 0, WORLD);
    MPI_Gather(is_root ? MPI_IN_PLACE : reals, is_root ? 9 : 1, type, more, is_root ? 4 : 7, MPI_DOUBLE, 0, WORLD);
    MPI_Scatterv(reals, is_root ? counts : NULL, places, MPI_DOUBLE, more, rank != 1, type, 0, WORLD);
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, more, counts, places, MPI_DOUBLE, WORLD);
    MPI_Alltoall(reals, 1, type, more, 4, MPI_DOUBLE, WORLD);
    MPI_Alltoallv(reals, none, none, MPI_INT, more, none, none, MPI_FLOAT, WORLD);
    MPI_Reduce_scatter(reals, more, counts, MPI_DOUBLE, MPI_SUM, WORLD);
    MPI_Reduce(is_root ? MPI_IN_PLACE : reals, is_root ? reals : NULL, 4, MPI_DOUBLE, MPI_SUM, 0, WORLD);
    MPI_Type_free(&type), MPI_Type_free(&empty);
}

static void open_mpis_own(void) {
    MPI_Comm half, between, copy;
    MPI_Request request;
    for (int turn = 0; turn < 3; turn++) {
        MPI_Comm_split(WORLD, rank == turn, 0, &half);
        MPI_Intercomm_create(half, 0, WORLD, rank == turn ? turn == 0 : turn, 5, &between);
        MPI_Comm_idup(WORLD, &copy, &request);
        MPI_Allreduce(whole, whole + 1, 1, MPI_INT, MPI_MAX, between);
        MPI_Wait(&request, IGNORE);
        MPI_Allreduce(whole, whole + 1, 1, MPI_INT, MPI_MAX, copy), MPI_Barrier(half);
        MPI_Comm_free(&between), MPI_Comm_free(&half), MPI_Comm_free(&copy);
    }
    MPI_Win window;
    MPI_Win_create(more, 64, 8, MPI_INFO_NULL, WORLD, &window), MPI_Win_fence(0, window);
    MPI_Put(reals, 8, MPI_DOUBLE, next, 0, 8, MPI_DOUBLE, window);
    MPI_Win_fence(0, window), MPI_Win_free(&window);
    MPI_File file;
    char name[64];
    sprintf(name, "/tmp/tagmq-check-%d", getpid()), MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
    MPI_Datatype type = column(64, ranks, MPI_DOUBLE);
    MPI_File_open(WORLD, name, MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_set_view(file, 8 * rank, MPI_DOUBLE, type, "native", MPI_INFO_NULL);
    MPI_File_write_all(file, reals, 64, MPI_DOUBLE, IGNORE), MPI_File_close(&file), MPI_Type_free(&type);
}

static void *converse(void *argument) {
    int tag = (intptr_t)argument, sent[4] = {0}, taken[4];
    MPI_Datatype type = tag % 2 ? MPI_INT : MPI_FLOAT;
    for (int turn = 0; turn < 100; turn++) {
        MPI_Request requests[2];
        MPI_Irecv(taken, 4, type, MPI_ANY_SOURCE, tag, WORLD, &requests[0]);
        MPI_Isend(sent, 4, type, next, tag, WORLD, &requests[1]);
        MPI_Waitall(2, requests, ALL), sent[0]++;
    }
    return NULL;
}

static void threads(void) {
    pthread_t others[3];
    for (intptr_t at = 0; at < 3; at++) pthread_create(&others[at], NULL, converse, (void *)(10 + at));
    for (int at = 0; at < 3; at++) pthread_join(others[at], NULL);
}

#define CASE(name) {#name, name}
static const struct { const char *name; void (*run)(void); } CASES[] = {
    CASE(doubles_as_ints), CASE(fields_swapped), CASE(probed_as_floats), CASE(column_changed),
    CASE(columns_cross), CASE(exchange_in_one_buffer), CASE(ready_too_soon), CASE(other_operation),
    CASE(other_type), CASE(other_part), CASE(other_neighbour), CASE(summand_changed),
    CASE(never_completed), CASE(still_posted), CASE(never_received), CASE(too_short),
    CASE(other_length), CASE(other_root), CASE(other_call), CASE(relies_on_buffering),
    CASE(like_types), CASE(shared_arrays), CASE(given_back_without_a_wait), CASE(long_queue),
    CASE(unlike_arguments), CASE(open_mpis_own), CASE(threads),
};

int main(int argc, char **argv) {
    static char attached[4096];
    int level, wants_threads = strcmp(argv[argc - 1], "threads") == 0;
    MPI_Init_thread(NULL, NULL, wants_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
    MPI_Buffer_attach(attached, sizeof attached);
    for (char **name = argv + 1; *name; name++) {
        size_t at = 0;
        while (strcmp(CASES[at].name, *name) != 0)
            if (++at == sizeof CASES / sizeof *CASES) abort();
        CASES[at].run(), MPI_Barrier(WORLD);
    }
    MPI_Finalize();
    if (rank == 0) puts("cases passed");
}
