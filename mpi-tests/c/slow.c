/* Ways to be slow that a report must tell apart: slow WAY STEPS. With no number of steps, it goes on
 * until the file "go" exists, and then aborts if that has anything in it. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static int rank, size;
static char data[16 << 20];

static void compute(int milliseconds) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    double end = now.tv_sec + now.tv_nsec * 1e-9 + milliseconds * 1e-3;
    while (now.tv_sec + now.tv_nsec * 1e-9 < end) clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
}

int main(int argc, char **argv) {
    MPI_File file;
    MPI_Win window;
    MPI_Request request;
    struct stat go = {0};
    void *base;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    const char *way = argv[1];
    int steps = argc > 2 ? atoi(argv[2]) : -1, is_over = 0;
    if (!strcmp(way, "file"))
        MPI_File_open(WORLD, "data", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    if (!strcmp(way, "window")) MPI_Win_allocate(8, 8, MPI_INFO_NULL, WORLD, &base, &window);
    if (rank == 0) printf("pid = %d\nstarted\n", getpid()), fflush(stdout);
    for (int step = 0; step != steps && !is_over; step++) {
        if (!strcmp(way, "file")) {
            MPI_File_write_at(file, rank * sizeof data, data, sizeof data, MPI_BYTE, MPI_STATUS_IGNORE); /* at: write */
            continue;
        }
        if (!strcmp(way, "balanced")) compute(10);
        else if (rank == (strcmp(way, "moving") ? 1 : step % size)) usleep(40000);
        if (!strcmp(way, "window")) MPI_Win_fence(0, window);
        if (!strcmp(way, "tests")) MPI_Ibarrier(WORLD, &request);
        for (int is_done = strcmp(way, "tests"); !is_done;) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        if (!strcmp(way, "exchange"))
            MPI_Sendrecv(data, 100, MPI_BYTE, 1 - rank, 0, data + 100, 100, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE); /* at: exchange */
        is_over = !stat("go", &go);
        MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_INT, MPI_MAX, WORLD); /* at: sum */
    }
    if (go.st_size) MPI_Abort(WORLD, 3);
    if (!strcmp(way, "file")) MPI_File_close(&file);
    if (!strcmp(way, "window")) MPI_Win_free(&window);
    return MPI_Finalize();
}
