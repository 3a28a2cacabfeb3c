/* Rank 1 stops, and its host seems to fall silent, while rank 0 has a large message on offer.
 * Run it only in a network namespace of its own: it changes the firewall. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static char data[1 << 20];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    /* A peer counts as cut off only if it has answered a probe before. */
    for (int i = 0; i < 10; i++) MPI_Barrier(MPI_COMM_WORLD), usleep(50000);
    if (rank == 1) raise(SIGSTOP), pause();
    if (system("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
               "add rule inet cut in iifname lo tcp flags syn / syn,ack drop'") != 0)
        return MPI_Abort(MPI_COMM_WORLD, 2);
    MPI_Send(data, sizeof data, MPI_CHAR, 1, 0, MPI_COMM_WORLD);
    puts("the send returned");
    return MPI_Abort(MPI_COMM_WORLD, 2);
}
