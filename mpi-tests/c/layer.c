/* Passes a token round the ranks. Each then says which host it is on, how many ranks there are,
 * which layer it was told to use, one setting, and its arguments. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

static const char *variable(const char *name) {
    static char value[8192];
    int index, count;
    MPI_T_cvar_handle handle;
    if (MPI_T_cvar_get_index(name, &index) != MPI_SUCCESS) return "absent";
    MPI_T_cvar_handle_alloc(index, NULL, &handle, &count);
    MPI_T_cvar_read(handle, value);
    MPI_T_cvar_handle_free(&handle);
    return value;
}

int main(int argc, char **argv) {
    int rank, size, level, from;
    char host[64];
    MPI_Init(NULL, NULL);
    MPI_T_init_thread(MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Sendrecv(&rank, 1, MPI_INT, (rank + 1) % size, 0, &from, 1, MPI_INT, MPI_ANY_SOURCE, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if ((from + 1) % size != rank) MPI_Abort(MPI_COMM_WORLD, 1);
    gethostname(host, sizeof host);
    printf("%s of %d:", host, size);
    printf(" pml=%s", variable("pml"));
    printf(" mtl=%s", variable("mtl"));
    printf(" limit=%s", variable("mtl_tagmq_unexpected_limit"));
    for (int i = 1; i < argc; i++) printf(" [%s]", argv[i]);
    puts("");
    MPI_T_finalize();
    return MPI_Finalize();
}
