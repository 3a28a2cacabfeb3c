/* Waits on odd stacks and beside other threads. The correct ones are slow until the file "go" exists.
 * Built with -DLIBRARY, it is a library whose constructor takes part in MPI. */
#include <mpi.h>

#define WORLD MPI_COMM_WORLD

static void take(int from, int tag, MPI_Comm comm) {
    MPI_Recv(0, 0, MPI_INT, from, tag, comm, MPI_STATUS_IGNORE); /* at: take */
}

#ifdef LIBRARY
__attribute__((constructor)) static void fetch_configuration(void) { take(1, 3, WORLD); }
#else
#include <dlfcn.h>
#include <omp.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

static int rank;

static void give(int to, int tag, MPI_Comm comm) { MPI_Send(0, 0, MPI_INT, to, tag, comm); }

static void dawdle(void) {
    while (access("go", F_OK)) usleep(10000);
}

static ucontext_t caller, task;

static void run_task(void) {
    /* As coroutine libraries leave it, since the task never returns. */
    ((volatile uintptr_t *)__builtin_frame_address(0))[1] = 0xdeaddeaddeaddead;
    take(1, 0, WORLD);
    setcontext(&caller);
}

static void coroutine(void) {
    if (rank == 1) return dawdle(), give(0, 0, WORLD);
    getcontext(&task);
    task.uc_stack.ss_sp = malloc(task.uc_stack.ss_size = 64 << 10);
    makecontext(&task, run_task, 0);
    swapcontext(&caller, &task);
}

static void *load(void *path) { return dlopen(path, RTLD_NOW); }

/* One thread holds the loader's lock until the other has had its message, and answered. */
static void loader_lock(char *library) {
    pthread_t thread;
    void *handle;
    if (rank == 1) return dawdle(), give(0, 1, WORLD), take(0, 2, WORLD), give(0, 3, WORLD);
    pthread_create(&thread, NULL, load, library);
    take(1, 1, WORLD), give(1, 2, WORLD);
    pthread_join(thread, &handle);
    if (!handle) exit(3);
}

/* A deadlock, unless a thread of rank 0's pool is still at work and will send. */
static void pool(int is_at_work) {
    if (rank == 1) return take(0, 0, WORLD), give(0, 0, WORLD);
#pragma omp parallel num_threads(3)
    if (is_at_work && omp_get_thread_num() == 0) take(1, 0, WORLD);
    else if (is_at_work && omp_get_thread_num() == 1) dawdle(), give(1, 0, WORLD);
    if (!is_at_work) take(1, 0, WORLD);
}

#if OMPI_MAJOR_VERSION >= 5
static void *give_late(void *comm) { return dawdle(), give(1, 0, *(MPI_Comm *)comm), NULL; }

/* MPI_Finalize ends only the world model, and rank 0's other thread goes on. */
static int session(void) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm comm;
    pthread_t thread;
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    MPI_Comm_create_from_group(group, "library", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    if (rank == 0) pthread_create(&thread, NULL, give_late, &comm);
    else take(0, 0, comm);
    MPI_Finalize();
    if (rank == 0) pthread_join(thread, NULL);
    MPI_Comm_free(&comm);
    return MPI_Session_finalize(&session);
}
#endif

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Barrier(WORLD);
    if (rank == 0) printf("pid = %d\nstarted\n", getpid()), fflush(stdout);
    if (!strcmp(argv[1], "coroutine")) coroutine();
    if (!strcmp(argv[1], "loader_lock")) loader_lock(argv[2]);
    if (!strcmp(argv[1], "idle_pool")) pool(0);
    if (!strcmp(argv[1], "working_pool")) pool(1);
#if OMPI_MAJOR_VERSION >= 5
    if (!strcmp(argv[1], "session")) return session();
#endif
    return MPI_Finalize();
}
#endif
