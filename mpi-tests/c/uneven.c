/* Rank 2 is late for each kind of call, by as many tenths of a second as the argument says. */
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

static int rank, size, tenths;
static char data[100000], room[100000];

static void work(void) {
    if (rank == 2) usleep(tenths * 100000);
}

/* Libraries tidy up here, after the program has called MPI_Finalize. */
static int tidy(MPI_Comm comm, int key, void *value, void *extra) {
    (void)comm, (void)key, (void)value, (void)extra;
    return MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    tenths = atoi(argv[1]);
    if (chdir("/")) return 1;

    /* The report must speak of world ranks. */
    MPI_Comm backwards;
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &backwards);
    int late = size - 1 - 2;
    MPI_Request requests[2];
    MPI_Status status;
    work();
    if (rank == 2) {
        for (int other = 0; other < size; other++)
            if (other != late) MPI_Send(data, 1000, MPI_BYTE, other, 7, backwards);
    } else if (rank == 0) {
        MPI_Recv(room, 1000, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, backwards, &status);
        if (status.MPI_SOURCE != late || status.MPI_TAG != 7) return 1;
    } else {
        requests[0] = MPI_REQUEST_NULL;
        MPI_Irecv(room, 1000, MPI_BYTE, MPI_ANY_SOURCE, 7, backwards, &requests[1]);
        int index;
        if (rank == 1) MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        else MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }

    MPI_Send_init(data, sizeof data, MPI_BYTE, (rank + 1) % size, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Recv_init(room, sizeof room, MPI_BYTE, (rank + size - 1) % size, 0, MPI_COMM_WORLD, &requests[1]);
    for (int step = 0; step < 10; step++) {
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]);

    int sum;
    work(), MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    work(), MPI_Scan(&rank, &sum, 1, MPI_INT, MPI_SUM, backwards);
    work(), MPI_Ibarrier(MPI_COMM_WORLD, requests), MPI_Wait(requests, MPI_STATUS_IGNORE);

    if (argc > 2) {
        int key;
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, tidy, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    }
    MPI_Comm_free(&backwards);
    work();
    return MPI_Finalize();
}
