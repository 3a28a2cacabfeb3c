/* The life of requests and messages, under any Open MPI: requests CASE. */
#include "cases.h"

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

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
static const struct test_case CASES[] = {
    CASE(claimed_message_outlives_its_communicator),
    CASE(error_field_is_left_alone),
    CASE(closed_peer_fails_receives),
};

int main(int argc, char **argv) { return run_cases(argc, argv, CASES, COUNT(CASES)); }
