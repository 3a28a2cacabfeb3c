/* The tagged round trip of round_trip.rs, through MPI. Each argument is a size in bytes, and the
 * nanoseconds for each are printed on a line. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 21 };

static int by_value(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int arg = 1; arg < argc; arg++) {
        int size = atoi(argv[arg]), trips = 8 + (20 << 20) / (size + 4096);
        char *buffer = memset(malloc(size), 1, size);
        double times[BATCHES];
        for (int batch = 0; batch < BATCHES; batch++) {
            double start = MPI_Wtime();
            for (int trip = 0; trip < trips; trip++) {
                if (rank == 0)
                    MPI_Send(buffer, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
                MPI_Recv(buffer, size, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
                if (rank == 1)
                    MPI_Send(buffer, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
            }
            times[batch] = (MPI_Wtime() - start) * 1e9 / trips;
        }
        qsort(times, BATCHES, sizeof *times, by_value);
        if (rank == 0)
            printf("%f\n", times[BATCHES / 2]);
        free(buffer);
    }
    return MPI_Finalize();
}
