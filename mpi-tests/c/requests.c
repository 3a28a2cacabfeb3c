/* The life of requests and messages, under any Open MPI: requests CASE. */
#include "cases.h"

#include <malloc.h>

/* Nothing but the claimed message keeps its communicator alive. */
static void claimed_message_outlives_its_communicator(void) {
    enum { BLOCKS = 512, FILL = 0x11 };
    for (int round = 0; round < 20; round++) {
        MPI_Comm comm;
        MPI_Message message;
        MPI_Request request;
        char *blocks[BLOCKS];
        int value = rank == 0 ? round : -1;
        MPI_Comm_dup(WORLD, &comm);
        if (rank == 0) MPI_Send(&value, 1, MPI_INT, 1, 0, comm);
        if (rank == 1) MPI_Mprobe(0, 0, comm, &message, MPI_STATUS_IGNORE);
        MPI_Comm_free(&comm);
        if (rank != 1) continue;
        MPI_Imrecv(&value, 1, MPI_INT, &message, &request);
        /* One of these gets the communicator's memory, if that was freed. */
        for (int i = 0; i < BLOCKS; i++) blocks[i] = memset(malloc(16 + i * 2), FILL, 16 + i * 2);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(value == round);
        for (int i = 0; i < BLOCKS; i++) {
            for (int at = 0; at < 16 + i * 2; at++) CHECK(((volatile char *)blocks[i])[at] == FILL);
            free(blocks[i]);
        }
    }
}

/* The standard leaves this field to the program, except in calls that complete several requests. */
static void error_field_is_left_alone(void) {
    MPI_Status status = {.MPI_ERROR = 12345};
    MPI_Message message;
    for (int i = 0; rank == 0 && i < 2; i++) MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
    if (rank != 1) return;
    MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, &status);
    CHECK(status.MPI_ERROR == 12345);
    MPI_Probe(0, 0, WORLD, &status);
    MPI_Mprobe(0, 0, WORLD, &message, &status);
    MPI_Mrecv(NULL, 0, MPI_BYTE, &message, &status);
    CHECK(status.MPI_ERROR == 12345);
}

/* Needs async_mpi_finalize, which lets rank 1 close while rank 0 runs on. */
static void closed_peer_fails_receives(void) {
    MPI_Request posted;
    int value = 7;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) MPI_Irecv(NULL, 0, MPI_BYTE, 1, 1, WORLD, &posted);
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Send(&value, 1, MPI_INT, 0, 2, WORLD);
    if (rank != 0) return;
    CHECK(MPI_Wait(&posted, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Probe(1, 1, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    value = 0;
    CHECK(MPI_Recv(&value, 1, MPI_INT, 1, 2, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS && value == 7);
}

/* Each is freed while its requests are still under way. */
static void objects_made_each_step_are_freed(void) {
    double data[24] = {0};
    size_t before = 0;
    for (int step = 0; step < 2200; step++) {
        MPI_Datatype type;
        MPI_Comm comm;
        MPI_Request requests[2];
        if (step == 200) before = mallinfo2().uordblks;
        MPI_Comm_dup(MPI_COMM_SELF, &comm);
        MPI_Type_vector(4, 1, 2, MPI_DOUBLE, &type);
        MPI_Type_commit(&type);
        data[6] = step;
        MPI_Recv_init(data + 8, 1, type, 0, 0, comm, &requests[0]);
        MPI_Issend(data, 1, type, 0, 0, comm, &requests[1]);
        MPI_Type_free(&type);
        MPI_Comm_free(&comm);
        MPI_Start(&requests[0]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        MPI_Request_free(&requests[0]);
        CHECK(data[14] == step);
    }
    CHECK(mallinfo2().uordblks < before + 256 * KiB);
}

static int class_of(int error) {
    MPI_Error_class(error, &error);
    return error;
}

/* Ends a request that is complete, by the call numbered, and returns that request's error. */
static int end_by(int call, MPI_Request *request) {
    MPI_Status status = {0};
    int flag = 1, index, result;
    switch (call) {
    case 0: return MPI_Wait(request, &status);
    case 1: return MPI_Test(request, &flag, &status);
    case 2: return MPI_Waitany(1, request, &index, &status);
    case 3: return MPI_Testany(1, request, &index, &flag, &status);
    case 4: result = MPI_Waitall(1, request, &status); break;
    case 5: result = MPI_Testall(1, request, &flag, &status); break;
    case 6: result = MPI_Waitsome(1, request, &flag, &index, &status); break;
    default: result = MPI_Testsome(1, request, &flag, &index, &status);
    }
    /* MPI's bindings return the first request's own error. */
    CHECK(flag == 1 && (result == MPI_SUCCESS) == (status.MPI_ERROR == MPI_SUCCESS));
    return status.MPI_ERROR;
}

static void failed_persistent_request_is_reported_and_kept(void) {
    int data[2] = {0};
    MPI_Request request;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Recv_init(data, 1, MPI_INT, rank, 0, WORLD, &request);
    const MPI_Request original = request;
    for (int call = 0; call < 8; call++)
        for (int count = 2; count > 0; count--) {
            int sent[2] = {call, call}, is_over = 0;
            CHECK(MPI_Start(&request) == MPI_SUCCESS);
            MPI_Send(sent, count, MPI_INT, rank, 0, WORLD);
            while (!is_over) MPI_Request_get_status(request, &is_over, MPI_STATUS_IGNORE);
            CHECK(class_of(end_by(call, &request)) == (count == 2 ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
            CHECK(request == original && data[0] == call && data[1] == 0);
        }
    CHECK(MPI_Request_free(&request) == MPI_SUCCESS && request == MPI_REQUEST_NULL);
}

/* One of the others would never end. */
static void waitall_returns_at_a_failure(void) {
    int data[2] = {0};
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Irecv(NULL, 0, MPI_INT, !rank, 1, WORLD, &requests[0]);
    MPI_Irecv(data, 1, MPI_INT, !rank, 0, WORLD, &requests[1]);
    MPI_Send((int[]){1, 2}, 2, MPI_INT, !rank, 0, WORLD);
    CHECK(MPI_Waitall(2, requests, statuses) != MPI_SUCCESS);
    CHECK(statuses[0].MPI_ERROR == MPI_ERR_PENDING && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE);
    MPI_Cancel(&requests[0]);
    CHECK(MPI_Wait(&requests[0], MPI_STATUS_IGNORE) == MPI_SUCCESS);
}

static int errors_raised;
static void count_error(MPI_Comm *comm, int *error, ...) { errors_raised += *comm == WORLD && *error != MPI_SUCCESS; }

/* Needs async_mpi_finalize. Rank 1 closes without receiving. */
static void failed_buffered_send_is_reported(void) {
    enum { BYTES = 4 * MiB };
    MPI_Errhandler handler;
    void *room = malloc(2 * BYTES), *data = calloc(1, BYTES);
    int size;
    MPI_Comm_create_errhandler(count_error, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Buffer_attach(room, 2 * BYTES);
    if (rank == 0) CHECK(MPI_Bsend(data, BYTES, MPI_BYTE, 1, 0, WORLD) == MPI_SUCCESS);
    MPI_Barrier(WORLD);
    MPI_Buffer_detach(&room, &size);
    if (rank != 0) return;
    CHECK(errors_raised == 1);
    MPI_Buffer_attach(room, size);
    /* This fails once the peer's close has arrived. */
    CHECK(MPI_Probe(1, 0, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    CHECK(MPI_Bsend(data, BYTES, MPI_BYTE, 1, 0, WORLD) != MPI_SUCCESS);
}

/* For coll/adapt with small segments, which starts each from the callback of the last. */
static void thousands_of_segments(void) {
    enum { INTS = MiB };
    int *data = calloc(INTS, sizeof(int)), *sums = calloc(INTS, sizeof(int));
    data[INTS - 1] = rank == 0 ? 7 : 0;
    MPI_Bcast(data, INTS, MPI_INT, 0, WORLD);
    MPI_Reduce(data, sums, INTS, MPI_INT, MPI_SUM, 0, WORLD);
    CHECK(data[INTS - 1] == 7 && (rank != 0 || sums[INTS - 1] == 7 * ranks));
}

/* For valgrind, which must take what arrives as defined, and not mind unwritten padding. */
static void into_fresh_memory(void) {
    for (size_t bytes = 8; bytes <= 2 * MiB; bytes *= 8)
        for (int is_padded = 0; is_padded < 2; is_padded++) {
            unsigned char *data = rank == 0 && !is_padded ? patterned(bytes, 1) : malloc(bytes);
            if (rank == 0) MPI_Send(data, bytes, MPI_BYTE, 1, 0, WORLD);
            if (rank == 1) MPI_Recv(data, bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(is_padded || has_pattern(data, bytes, 1));
            free(data);
        }
}

/* For AddressSanitizer, which must report this bug. */
static void short_allocation(void) {
    int bytes = atoi(getenv("BYTES"));
    unsigned char *data = rank == 0 ? patterned(bytes, 1) : malloc(bytes - 4);
    if (rank == 0) MPI_Send(data, bytes, MPI_BYTE, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(data, bytes, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
}

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
static const struct test_case CASES[] = {
    CASE(claimed_message_outlives_its_communicator),
    CASE(error_field_is_left_alone),
    CASE(closed_peer_fails_receives),
    CASE(objects_made_each_step_are_freed),
    CASE(failed_persistent_request_is_reported_and_kept),
    CASE(waitall_returns_at_a_failure),
    CASE(failed_buffered_send_is_reported),
    CASE(thousands_of_segments),
    CASE(into_fresh_memory),
    CASE(short_allocation),
    {"threaded_waitall_returns_at_a_failure", waitall_returns_at_a_failure, MPI_THREAD_MULTIPLE},
};

int main(int argc, char **argv) { return run_cases(argc, argv, CASES, COUNT(CASES)); }
