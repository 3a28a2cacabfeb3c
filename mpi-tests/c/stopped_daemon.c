/* Four ranks, the odd ones on a second host. Rank 1 stops that host's daemon, and continues it only
 * when rank 0 says so. By then rank 0 has waited for rank 3 and begun a send to it. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Request requests[2];
    int rank, out = 7, in = 0, is_done;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(world, &rank);
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, world, MPI_STATUS_IGNORE);
        MPI_Irecv(&in, 1, MPI_INT, 3, 0, world, &requests[0]);
        for (double start = MPI_Wtime(); MPI_Wtime() < start + 0.5;) MPI_Test(&requests[0], &is_done, MPI_STATUS_IGNORE);
        MPI_Isend(&out, 1, MPI_INT, 3, 0, world, &requests[1]);
        MPI_Send(NULL, 0, MPI_INT, 1, 0, world);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        if (in == out) puts("the late message came");
    } else if (rank == 1) {
        /* The daemon must first see every rank through MPI_Init. */
        sleep(1);
        kill(getppid(), SIGSTOP);
        MPI_Sendrecv(NULL, 0, MPI_INT, 0, 0, NULL, 0, MPI_INT, 0, 0, world, MPI_STATUS_IGNORE);
        kill(getppid(), SIGCONT);
    } else if (rank == 3) {
        MPI_Recv(&in, 1, MPI_INT, MPI_ANY_SOURCE, 0, world, MPI_STATUS_IGNORE);
        MPI_Send(&in, 1, MPI_INT, 0, 0, world);
    }
    return MPI_Finalize();
}
