/* Times every size from 1 byte to 64 MiB, in plain MPI, to show cliffs between protocols.
 *
 * Prints "BYTES ping-pong-ns exchange-ns". Sizes lie on, just past and between the powers of two,
 * and the buffers are not aligned. In an exchange both ranks send at once.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
enum { LARGEST = 64 << 20, BATCHES = 5 };
static int rank, peer;
static unsigned char *out, *in;

static void ping_pong(int bytes) {
    if (rank == 1) MPI_Recv(in, bytes, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Send(out, bytes, MPI_BYTE, peer, 0, WORLD);
    if (rank == 0) MPI_Recv(in, bytes, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
}

static void exchange(int bytes) {
    MPI_Sendrecv(out, bytes, MPI_BYTE, peer, 0, in, bytes, MPI_BYTE, peer, 0, WORLD,
                 MPI_STATUS_IGNORE);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The median over batches, after one that warms up. */
static double nanoseconds(void (*step)(int), int bytes) {
    int rounds = 1 + (16 << 20) / (bytes + 4096);
    double samples[1 + BATCHES];
    for (int batch = 0; batch <= BATCHES; batch++) {
        MPI_Barrier(WORLD);
        double start = MPI_Wtime();
        for (int round = 0; round < rounds; round++) {
            out[bytes - 1] = round + batch;
            step(bytes);
            if (in[bytes - 1] != out[bytes - 1]) MPI_Abort(WORLD, 1);
        }
        samples[batch] = (MPI_Wtime() - start) / rounds * 1e9;
    }
    qsort(samples + 1, BATCHES, sizeof *samples, ascending);
    return samples[1 + BATCHES / 2];
}

static void report(int bytes) {
    double one_way = nanoseconds(ping_pong, bytes) / 2, both_ways = nanoseconds(exchange, bytes);
    if (rank == 0) printf("%d %.0f %.0f\n", bytes, one_way, both_ways);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    peer = 1 - rank;
    unsigned char *memory = malloc(2 * (size_t)LARGEST + 4096);
    if (!memory) return MPI_Abort(WORLD, 1);
    memset(memory, 1, 2 * (size_t)LARGEST + 4096);
    out = memory + 3;
    in = memory + LARGEST + 1001;
    for (int power = 1; power <= LARGEST; power *= 2) {
        report(power);
        if (power >= 16 && power <= 1 << 20) report(power + 1);
        if (power >= 4 && power < LARGEST) report(power + power / 2 + 1);
    }
    free(memory);
    return MPI_Finalize();
}
