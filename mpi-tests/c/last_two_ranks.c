/* Only the last two ranks exchange messages, a short and a long one each way, and neither names
 * the other in a receive. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONG = 300000 };

int main(int argc, char **argv) {
    static char out[LONG], in[LONG];
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int other = 2 * size - 3 - rank;
    memset(out, rank, LONG);
    for (int len = 8; rank >= size - 2 && len <= LONG; len += LONG - 8) {
        if (rank < other) MPI_Send(out, len, MPI_CHAR, other, 0, MPI_COMM_WORLD);
        MPI_Recv(in, LONG, MPI_CHAR, MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank > other) MPI_Send(out, len, MPI_CHAR, other, 0, MPI_COMM_WORLD);
        if (in[0] != other || in[len - 1] != other) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    if (rank == size - 1) puts("the last two ranks met");
    return MPI_Finalize();
}
