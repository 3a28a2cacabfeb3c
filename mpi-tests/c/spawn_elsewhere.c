/* A job on one host spawns two workers on the host that its argument names. Each worker speaks
 * first, to every parent, and then all exchange long messages. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WORKERS = 2, BYTES = 300000 };

static void check(int holds, const char *what) {
    if (!holds) printf("wrong: %s\n", what), MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    MPI_Comm other, all;
    MPI_Info info;
    char host[64] = "";
    int rank, size, remote_size;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&other);
    int is_worker = other != MPI_COMM_NULL;
    if (is_worker) {
        gethostname(host, sizeof host);
        MPI_Comm_remote_size(other, &remote_size);
        for (int parent = 0; parent < remote_size; parent++) MPI_Ssend(host, sizeof host, MPI_CHAR, parent, 0, other);
    } else {
        MPI_Info_create(&info);
        MPI_Info_set(info, "host", argv[1]);
        MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, WORKERS, info, 0, MPI_COMM_WORLD, &other, MPI_ERRCODES_IGNORE);
        for (int worker = 0; worker < WORKERS; worker++) {
            MPI_Recv(host, sizeof host, MPI_CHAR, MPI_ANY_SOURCE, 0, other, MPI_STATUS_IGNORE);
            check(strncmp(host, argv[1], strlen(host)) == 0, "a worker's host");
        }
    }
    MPI_Intercomm_merge(other, is_worker, &all);
    MPI_Comm_rank(all, &rank);
    MPI_Comm_size(all, &size);
    char *out = memset(malloc(size * BYTES), rank + 1, size * BYTES), *in = calloc(size, BYTES);
    MPI_Alltoall(out, BYTES, MPI_BYTE, in, BYTES, MPI_BYTE, all);
    for (int at = 0; at < size * BYTES; at++) check(in[at] == at / BYTES + 1, "a long message");
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&other);
    if (rank == 0) printf("all %d ranks met\n", size);
    return MPI_Finalize();
}
