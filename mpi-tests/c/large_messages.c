/* Every way in which a large message can be matched, or not, on two ranks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define check(holds) ((holds) ? 0 : (printf("wrong at line %d\n", __LINE__), MPI_Abort(WORLD, 1)))

/* More messages than may be offered, and than libfabric has slots for. */
enum { BYTES = 300000, MANY = 200 };

static int rank;
static char *data;

static char *slot(int number) { return data + (size_t)number * BYTES; }

static int holds(const char *start, int len, int value) {
    for (int at = 0; at < len; at++)
        if (start[at] != (char)value) return 0;
    return 1;
}

/* The buffer is the program's again as soon as the send returns. */
static void send(int value) {
    check(MPI_Send(memset(data, value, BYTES), BYTES, MPI_BYTE, 1, 0, WORLD) == MPI_SUCCESS);
    memset(data, -1, BYTES);
}

static void into_room_for(int room, int is_late) {
    MPI_Request request;
    int error, class;
    if (rank == 0) return MPI_Barrier(WORLD), send(7);
    memset(data, 0, 2 * BYTES);
    if (is_late) MPI_Barrier(WORLD), MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Irecv(data, room, MPI_BYTE, 0, 0, WORLD, &request);
    if (!is_late) MPI_Barrier(WORLD);
    error = MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Error_class(error, &class);
    int stored = room < BYTES ? room : BYTES;
    check(class == (room < BYTES ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
    check(holds(data, stored, 7) && holds(data + stored, BYTES, 0));
}

static void scattered(void) {
    MPI_Datatype gaps;
    if (rank == 0) return send(8);
    MPI_Type_vector(BYTES / 1000, 1000, 2000, MPI_BYTE, &gaps);
    MPI_Type_commit(&gaps);
    MPI_Recv(memset(data, 0, 2 * BYTES), 1, gaps, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int at = 0; at < 2 * BYTES; at += 1000) check(holds(data + at, 1000, at % 2000 ? 0 : 8));
    MPI_Type_free(&gaps);
}

static void cancelled(void) {
    MPI_Request request;
    MPI_Status status;
    int flag;
    if (rank == 0) {
        MPI_Isend(data, BYTES, MPI_BYTE, 1, 1, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &flag);
        check(flag);
        return send(9);
    }
    MPI_Recv(data, BYTES, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Iprobe(0, 1, WORLD, &flag, MPI_STATUS_IGNORE);
    check(!flag && holds(data, BYTES, 9));
}

/* Those that wait for their match must not hold up the later ones, which are received first. */
static void many(int one_by_one) {
    MPI_Request requests[MANY];
    for (int at = 0; at < MANY; at++) memset(slot(at), rank ? -1 : at, BYTES);
    for (int at = 0; at < MANY && rank == 0; at++) MPI_Isend(slot(at), BYTES, MPI_BYTE, 1, at, WORLD, &requests[at]);
    MPI_Barrier(WORLD);
    for (int at = MANY - 1; at >= 0 && rank == 1; at--) {
        MPI_Irecv(slot(at), BYTES, MPI_BYTE, 0, at, WORLD, &requests[at]);
        if (one_by_one) MPI_Wait(&requests[at], MPI_STATUS_IGNORE);
    }
    check(MPI_Waitall(MANY, requests, MPI_STATUSES_IGNORE) == MPI_SUCCESS);
    for (int at = 0; at < MANY; at++) check(holds(slot(at), BYTES, at));
}

int main(int argc, char **argv) {
    MPI_Request request;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    data = malloc((size_t)MANY * BYTES);
    for (int is_late = 0; is_late < 2; is_late++) {
        int rooms[] = {BYTES, BYTES + 1, BYTES - 1, 100, 0};
        for (int at = 0; at < 5; at++) into_room_for(rooms[at], is_late);
        scattered();
        cancelled();
        many(is_late);
    }
    /* One that is never received must not keep either rank from finalizing. */
    if (rank == 0) MPI_Isend(data, BYTES, MPI_BYTE, 1, 0, WORLD, &request), MPI_Request_free(&request);
    MPI_Barrier(WORLD);
    MPI_Finalize();
    printf("rank %d is done\n", rank);
}
