// Like most real codes, this one calls MPI through wrappers. Ranks 0 and 2 reach them by one way,
// and rank 3 by another. Rank 1 never does.
#define OMPI_SKIP_MPICXX
#include <mpi.h>

namespace grid {
template <typename T> struct Halo {
    __attribute__((noinline)) T fetch(int from) {
        T value;
        MPI_Recv(&value, sizeof value, MPI_BYTE, from, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* at: fetch */
        return value;
    }
};

static inline __attribute__((always_inline)) double edge() { return 2 * Halo<double>().fetch(1); } /* at: edge */

__attribute__((noinline)) double step(int count) {
    // An aligned stack of varying size has the least usual unwind table.
    alignas(64) volatile double aligned = 1;
    volatile double scratch[count];
    scratch[0] = edge(); /* at: step */
    return scratch[0] + aligned;
}
}

int main(int argc, char **argv) {
    int rank;
    volatile double sum = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0 || rank == 2) sum = sum + grid::step(argc); /* at: main */
    if (rank == 3) sum = sum + grid::Halo<float>().fetch(1);
    return MPI_Finalize();
}
