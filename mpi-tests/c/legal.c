/* Legal programs that lean on what Open MPI's own layer does in passing: legal CASE. */
#include "cases.h"

#include <time.h>

static char **arguments;
static volatile sig_atomic_t is_told;

static void note_signal(int signal) { is_told = signal; }

/* Rank 0's process, which rank 1 can then tell without MPI that its part is over. */
static pid_t listener(void) {
    int process = getpid();
    is_told = 0;
    signal(SIGUSR1, note_signal);
    MPI_Bcast(&process, 1, MPI_INT, 0, WORLD);
    return process;
}

/* None of these calls ever has to wait. */
static void take_ready_messages_until_told(int way) {
    while (!is_told) {
        MPI_Request request;
        MPI_Message message;
        int is_over;
        MPI_Send(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_SELF);
        if (way == 0) MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
        if (way == 1 || way == 2) MPI_Irecv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_SELF, &request);
        if (way == 1) MPI_Waitall(1, &request, MPI_STATUSES_IGNORE);
        if (way == 2) MPI_Test(&request, &is_over, MPI_STATUS_IGNORE);
        if (way == 3) MPI_Improbe(0, 0, MPI_COMM_SELF, &is_over, &message, MPI_STATUS_IGNORE);
        if (way == 3) MPI_Mrecv(NULL, 0, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    }
}

static void open_mpi_advances_beside_ready_messages(void) {
    int exposed = 7, got = 0;
    for (int way = 0; way < 4; way++) {
        MPI_Comm copy;
        MPI_Request request;
        pid_t process = listener();
        MPI_Comm_idup(WORLD, &copy, &request);
        if (rank == 0) take_ready_messages_until_told(way);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (rank == 1) kill(process, SIGUSR1);
        MPI_Comm_free(&copy);
    }
    MPI_Win window;
    MPI_Win_create(&exposed, sizeof exposed, 1, MPI_INFO_NULL, WORLD, &window);
    pid_t process = listener();
    if (rank == 0) take_ready_messages_until_told(0);
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Get(&got, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_unlock(0, window);
        CHECK(got == exposed);
        kill(process, SIGUSR1);
    }
    MPI_Win_free(&window);
}

/* The view has so many pieces that Open MPI writes it in dozens of batches. */
static void a_file_is_written_while_its_rank_sleeps(void) {
    enum { PIECES = 60000 };
    char name[256];
    snprintf(name, sizeof name, "%s/written", getenv("TMPDIR") ?: "/tmp");
    if (rank == 1) {
        FILE *file;
        MPI_Barrier(WORLD);
        CHECK((file = fopen(name, "r")) != NULL);
        while (fseek(file, 0, SEEK_END), ftell(file) < 2 * PIECES - 1) usleep(1000);
        MPI_Send(NULL, 0, MPI_BYTE, 0, 0, WORLD);
    }
    if (rank != 0) return;
    MPI_File file;
    MPI_Datatype view;
    MPI_Request request;
    MPI_Type_vector(PIECES, 1, 2, MPI_BYTE, &view);
    MPI_Type_commit(&view);
    int mode = MPI_MODE_CREATE | MPI_MODE_WRONLY | MPI_MODE_DELETE_ON_CLOSE;
    CHECK(MPI_File_open(MPI_COMM_SELF, name, mode, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_File_set_view(file, 0, MPI_BYTE, view, "native", MPI_INFO_NULL);
    MPI_Barrier(WORLD);
    MPI_File_iwrite(file, patterned(PIECES, 0), PIECES, MPI_BYTE, &request);
    MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
}

/* The receiver takes each message alone, behind others that the sender has yet to look at. */
static void a_barrier_frees_the_attached_buffer(void) {
    int size = MiB + MPI_BSEND_OVERHEAD;
    unsigned char *data = patterned(MiB, 0), *attached = malloc(size);
    MPI_Buffer_attach(attached, size);
    for (int round = 0; round < 10; round++) {
        if (rank == 0) MPI_Bsend(data, MiB, MPI_BYTE, 1, 0, WORLD), usleep(10000);
        for (int i = 0; rank == 1 && i < 100; i++) MPI_Send(NULL, 0, MPI_BYTE, 0, 1, WORLD);
        if (rank == 1) MPI_Recv(data, MiB, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
    }
    for (int i = 0; rank == 0 && i < 1000; i++) MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, WORLD, MPI_STATUS_IGNORE);
    MPI_Buffer_detach(&attached, &size);
}

static void disconnecting_finishes_a_freed_receive(void) {
    for (int round = 0; round < 10; round++) {
        MPI_Comm comm;
        MPI_Request request;
        volatile int value = rank == 1 ? round : -1;
        MPI_Comm_dup(WORLD, &comm);
        if (rank == 0) MPI_Irecv((int *)&value, 1, MPI_INT, 1, 0, comm, &request), MPI_Request_free(&request);
        MPI_Barrier(comm);
        if (rank == 0) usleep(5000);
        if (rank == 1) MPI_Send((int *)&value, 1, MPI_INT, 0, 0, comm);
        MPI_Comm_disconnect(&comm);
        CHECK(rank > 1 || value == round);
    }
}

/* Open MPI agrees on the copy's context by this very call, which rank 0's waits start early. */
static void a_maximum_is_not_mistaken_for_an_agreement(void) {
    for (int round = 0; round < 50; round++) {
        MPI_Comm copy;
        MPI_Request requests[2];
        int own = 1000 + rank, most;
        MPI_Comm_idup(WORLD, &copy, &requests[0]);
        requests[1] = MPI_REQUEST_NULL;
        for (int i = 0; rank == 0 && i < 100; i++) MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
        MPI_Iallreduce(&own, &most, 1, MPI_INT, MPI_MAX, WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(most == 999 + ranks);
        MPI_Comm_free(&copy);
    }
}

static void the_first_rank_of_an_exscan_needs_no_buffer(void) {
    struct { double value; int index; } own[2] = {{rank, rank}, {-rank, rank}}, lower[2];
    MPI_Exscan(own, rank ? lower : NULL, 2, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD);
    CHECK(rank == 0 || (lower[0].index == rank - 1 && lower[1].index == 0));
}

static double processor_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Rank 1 comes 0.6 s late. */
static void wait_asleep(MPI_Request *request) {
    double before = processor_seconds();
    MPI_Wait(request, MPI_STATUS_IGNORE);
    CHECK(rank != 0 || processor_seconds() - before < 0.15);
}

static void waits_for_open_mpis_schedules_sleep(void) {
    MPI_Comm copy;
    MPI_Request request;
    if (rank == 1) usleep(600000);
    MPI_Comm_idup(WORLD, &copy, &request);
    wait_asleep(&request);
    MPI_Comm_free(&copy);
#if OMPI_MAJOR_VERSION >= 5
    if (rank == 1) usleep(600000);
    MPI_Isendrecv(NULL, 0, MPI_BYTE, !rank, 0, NULL, 0, MPI_BYTE, !rank, 0, WORLD, &request);
    wait_asleep(&request);
#endif
}

static void progress_and_order(void) {
    void (*cases[])(void) = {open_mpi_advances_beside_ready_messages, a_file_is_written_while_its_rank_sleeps,
                             a_barrier_frees_the_attached_buffer, disconnecting_finishes_a_freed_receive,
                             a_maximum_is_not_mistaken_for_an_agreement,
                             the_first_rank_of_an_exscan_needs_no_buffer, waits_for_open_mpis_schedules_sleep};
    for (size_t i = 0; i < COUNT(cases); i++) cases[i](), MPI_Barrier(WORLD);
}

/* The children finalize at once, while their parents go on listening. */
static void listening_to_finished_children(void) {
    MPI_Comm others;
    MPI_Request requests[2];
    MPI_Status status;
    int child = getpid(), is_found;
    MPI_Comm_get_parent(&others);
    if (others != MPI_COMM_NULL) {
        MPI_Send(&child, 1, MPI_INT, rank, 0, others);
        MPI_Comm_free(&others);
        exit(MPI_Finalize());
    }
    MPI_Comm_spawn(arguments[0], arguments + 1, ranks, MPI_INFO_NULL, 0, WORLD, &others, MPI_ERRCODES_IGNORE);
    MPI_Irecv(NULL, 0, MPI_BYTE, rank, 1, others, &requests[0]);
    MPI_Recv_init(NULL, 0, MPI_BYTE, rank, 1, others, &requests[1]);
    MPI_Recv(&child, 1, MPI_INT, rank, 0, others, MPI_STATUS_IGNORE);
    for (int steps_after = 0; steps_after < 30; steps_after += kill(child, 0) != 0, usleep(10000)) {
        MPI_Iprobe(rank, 1, others, &is_found, &status);
        CHECK(!is_found);
        MPI_Test(&requests[0], &is_found, &status);
        CHECK(!is_found);
    }
    MPI_Start(&requests[1]);
    for (int i = 0; i < 2; i++) {
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &status);
        MPI_Test_cancelled(&status, &is_found);
        CHECK(is_found);
    }
    MPI_Request_free(&requests[1]);
    MPI_Comm_free(&others);
}

/* Says whether a window over the whole job could be made. One over a single rank always can. */
static void a_window_works_or_is_refused(void) {
    MPI_Win window;
    int own = -1, *base;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(MPI_Win_allocate(sizeof own, 1, MPI_INFO_NULL, MPI_COMM_SELF, &base, &window) == MPI_SUCCESS);
    MPI_Win_free(&window);
    if (MPI_Win_create(&own, sizeof own, 1, MPI_INFO_NULL, WORLD, &window) != MPI_SUCCESS) return;
    MPI_Win_fence(0, window);
    MPI_Put(&rank, 1, MPI_INT, !rank, 0, 1, MPI_INT, window);
    MPI_Win_fence(0, window);
    CHECK(own == !rank);
    MPI_Win_free(&window);
    puts("the window worked");
}

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
static const struct test_case CASES[] = {
    CASE(progress_and_order),
    CASE(listening_to_finished_children),
    CASE(a_window_works_or_is_refused),
    {"a_threaded_window_works_or_is_refused", a_window_works_or_is_refused, MPI_THREAD_MULTIPLE},
};

int main(int argc, char **argv) { return arguments = argv, run_cases(argc, argv, CASES, COUNT(CASES)); }
