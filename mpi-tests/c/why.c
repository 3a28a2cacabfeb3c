/* Programs for `tagmq why` to explain: ordinary bugs, and correct ones that are slow.
 * A comment such as "at: name" marks a line that a test expects to be named. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define LARGE (4 << 20)

static int rank, size;
static char out[LARGE], in[LARGE];

static void give(int to, int tag, MPI_Comm comm) { MPI_Send(out, 800, MPI_BYTE, to, tag, comm); }

static void take(int from, int tag, MPI_Comm comm) {
    MPI_Recv(in, 800, MPI_BYTE, from, tag, comm, IGNORE); /* at: take */
}

static void sum(MPI_Comm comm) {
    MPI_Allreduce(out, in, 1, MPI_INT, MPI_SUM, comm); /* at: sum */
}

/* Bugs. */

static void wrong_tag(void) {
    int odd = size > 4 ? 4 : 1;
    give((rank + 1) % size, 12, WORLD);
    take((rank + size - 1) % size, rank == odd ? 21 : 12, WORLD);
    sum(WORLD);
}

static void wrong_communicator(void) {
    MPI_Comm solver;
    MPI_Comm_dup(WORLD, &solver);
    MPI_Comm_set_name(solver, "solver");
    if (rank == 0) give(1, 17, solver);
    if (rank == 1) take(0, 17, WORLD);
}

/* The odd ranks, in reverse order: 5, 3 and 1. */
static void wrong_source_in_a_split(void) {
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    MPI_Comm_set_name(half, "half");
    if (rank == 5) give(2, 3, half);
    if (rank == 1) take(1, 3, half);
    MPI_Barrier(half);
}

static void receives_first(void) {
    take((rank + 1) % size, 0, WORLD);
    give((rank + size - 1) % size, 0, WORLD);
}

static void exchange(int bytes) {
    MPI_Send(out, bytes, MPI_BYTE, rank ^ 1, 5, WORLD); /* at: exchange */
    MPI_Recv(in, bytes, MPI_BYTE, rank ^ 1, 5, WORLD, IGNORE);
}

static void large_sends_first(void) { exchange(LARGE); }

static void relies_on_buffering(void) {
    sum(WORLD);
    exchange(8);
}

static void synchronous_send_to_self(void) {
    if (rank == 1) MPI_Ssend(out, 8, MPI_BYTE, 1, 0, WORLD);
}

static void flood(void) {
    for (int i = 0; i < 10000; i++) give(rank ^ 1, 0, WORLD);
}

static void missing_send(void) {
    if (rank == 0) take(2, 0, WORLD);
}

static void wrong_destination(void) {
    if (rank == 0) give(2, 9, WORLD);
    if (rank == 1) take(0, 9, WORLD);
}

static void other_collective(void) {
    if (rank == 2) MPI_Barrier(WORLD); /* at: other_collective */
    else sum(WORLD);
}

static void barrier_for_one(void) {
    if (rank == 0) MPI_Barrier(WORLD);
}

static void skips_a_nonblocking_collective(void) {
    MPI_Request request;
    if (rank == 3) return;
    MPI_Iallreduce(out, in, 1, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, IGNORE);
}

/* By the time that rank 1 hangs, the others are in the next collective. */
static void wrong_root(void) {
    MPI_Bcast(in, 8, MPI_BYTE, rank == 1 ? 2 : 0, WORLD); /* at: wrong_root */
    sum(WORLD);
}

static void gathers_for_itself(void) {
    MPI_Gather(out, 8, MPI_BYTE, in, 8, MPI_BYTE, rank == 1, WORLD);
}

static void skips_a_duplicate(void) {
    MPI_Comm copy;
    if (rank != 1) MPI_Comm_dup(WORLD, &copy); /* at: duplicate */
}

static void skips_opening_a_file(void) {
    MPI_File file;
    if (rank != 1) MPI_File_open(WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
}

static void probes_for_a_wrong_tag(void) {
    if (rank == 0) give(1, 1, WORLD);
    if (rank == 1) MPI_Probe(MPI_ANY_SOURCE, 2, WORLD, IGNORE);
}

static void waits_for_any_of_none(void) {
    MPI_Request requests[3] = {MPI_REQUEST_NULL};
    int index;
    if (rank != 0) return;
    for (int from = 1; from < 3; from++)
        MPI_Irecv(in + from, 1, MPI_BYTE, from, MPI_ANY_TAG, WORLD, &requests[from]);
    MPI_Waitany(3, requests, &index, IGNORE);
}

static void long_queues(void) {
    static MPI_Request requests[5000];
    for (int tag = 0; tag < 5000; tag++) {
        MPI_Send(out, 8, MPI_BYTE, rank ^ 1, tag, WORLD);
        MPI_Irecv(in + 8 * tag, 8, MPI_BYTE, rank ^ 1, 5000 + tag, WORLD, &requests[tag]);
    }
    MPI_Waitall(5000, requests, MPI_STATUSES_IGNORE);
}

/* Ranks 0 and 1 are deadlocked, while the others keep busy. */
static void part_of_a_job(void) {
    if (rank < 2) take(rank ^ 1, 0, WORLD);
    for (;; usleep(20000))
        MPI_Sendrecv(out, 8, MPI_BYTE, rank ^ 1, 0, in, 8, MPI_BYTE, rank ^ 1, 0, WORLD, IGNORE);
}

static void tests_for_a_wrong_tag(void) {
    MPI_Request request;
    int is_done = 0;
    if (rank == 0) return give(1, 1, WORLD);
    MPI_Irecv(in, 800, MPI_BYTE, 0, 2, WORLD, &request);
    while (!is_done) MPI_Test(&request, &is_done, IGNORE); /* at: tests_for_a_wrong_tag */
}

/* Correct programs. Each is slow until the test makes the file "go". */

static int may_go(void) { return access("go", F_OK) == 0; }

static void dawdle(void) {
    while (!may_go()) usleep(10000);
}

static void slow_rank(void) {
    if (rank == 1) dawdle();
    sum(WORLD);
}

static void stopped_rank(void) {
    if (rank == 0) raise(SIGSTOP);
    sum(WORLD);
}

static void busy(void) {
    for (int is_over = 0; !is_over; usleep(1000)) {
        is_over = may_go();
        MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_INT, MPI_MAX, WORLD);
    }
}

/* In each of these, rank `us` 0 is blocked on rank 1 of a pair, which looks stuck but is not. */

static void test_loop(MPI_Comm pair, int us) {
    MPI_Request request;
    int is_done;
    if (us == 0) return take(1, 0, pair), give(1, 0, pair);
    MPI_Irecv(in, 800, MPI_BYTE, 0, 0, pair, &request);
    for (; !may_go(); usleep(1000)) MPI_Test(&request, &is_done, IGNORE);
    give(0, 0, pair);
    MPI_Wait(&request, IGNORE);
}

static int on_free(MPI_Comm self, int key, void *pair, void *state) {
    (void)self, (void)key, (void)state;
    dawdle();
    give(0, 0, *(MPI_Comm *)pair);
    return MPI_SUCCESS;
}

/* It sends from inside MPI_Finalize, so it must come last. */
static void finalize_callback(MPI_Comm pair, int us) {
    static MPI_Comm kept;
    int key;
    if (us == 0) return take(1, 0, pair);
    kept = pair;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_free, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &kept);
}

/* Rank 0 needs only one of two, and the other will never come. */
static void one_of_two(MPI_Comm pair, int us) {
    MPI_Request requests[2];
    int index;
    if (us == 1) return dawdle(), give(0, 0, pair);
    MPI_Irecv(in, 800, MPI_BYTE, 0, 0, pair, &requests[0]);
    MPI_Irecv(in, 800, MPI_BYTE, 1, 0, pair, &requests[1]);
    MPI_Waitany(2, requests, &index, IGNORE);
    MPI_Cancel(&requests[0]);
    MPI_Wait(&requests[0], IGNORE);
}

static void slow_sum(void *from, void *into, int *count, MPI_Datatype *type) {
    (void)from, (void)into, (void)count, (void)type;
    dawdle();
}

/* Both wait in MPI, while its progress runs the program's own slow operation. */
static void slow_operation(MPI_Comm pair, int us) {
    MPI_Request request;
    MPI_Op op;
    MPI_Op_create(slow_sum, 1, &op);
    if (us == 1) usleep(300000);
    MPI_Ireduce(out, in, 1, MPI_INT, op, 0, pair, &request);
    MPI_Wait(&request, IGNORE);
    MPI_Barrier(pair);
}

static void window(MPI_Comm pair, int us) {
    MPI_Win window;
    int *base;
    MPI_Win_allocate(sizeof *base, 1, MPI_INFO_NULL, pair, &base, &window);
    if (us == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window), MPI_Win_flush(0, window);
    MPI_Barrier(pair);
    if (us == 0) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    else dawdle();
    MPI_Win_unlock(0, window);
    MPI_Win_free(&window);
}

static void slow_window(void) { window(WORLD, rank); }

static void file(MPI_Comm pair, int us) {
    MPI_File file;
    MPI_File_open(pair, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    while (us == 1 && !may_go()) {
        MPI_Request request;
        MPI_File_iwrite_at(file, 0, out, 1 << 16, MPI_BYTE, &request);
        MPI_Wait(&request, IGNORE);
        usleep(20000);
    }
    MPI_File_write_at_all(file, us, out, 1, MPI_BYTE, IGNORE);
    MPI_File_close(&file);
}

static void long_messages(MPI_Comm pair, int us) {
    MPI_Datatype scattered;
    MPI_Type_vector(LARGE / 2, 1, 2, MPI_BYTE, &scattered);
    MPI_Type_commit(&scattered);
    for (in[0] = 0; !in[0]; usleep(100000))
        if (us == 0) MPI_Recv(in, 1, scattered, 1, 0, pair, IGNORE);
        else in[0] = may_go(), MPI_Send(in, 1, scattered, 0, 0, pair);
}

static void slow_pairs(void) {
    void (*const ways[])(MPI_Comm, int) = {
        test_loop, one_of_two, slow_operation, window, file, long_messages, finalize_callback,
    };
    MPI_Comm pair;
    MPI_Comm_split(WORLD, rank / 2, 0, &pair);
    ways[rank / 2](pair, rank % 2);
}

static void *send_late(void *nothing) {
    dawdle();
    give(0, 0, WORLD);
    return nothing;
}

static void wrong_tag_beside_a_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, send_late, NULL);
    wrong_tag();
}

static void another_thread(void) {
    pthread_t thread;
    if (rank == 0) return take(1, 0, WORLD), give(1, 0, WORLD);
    pthread_create(&thread, NULL, send_late, NULL);
    take(0, 0, WORLD);
    pthread_join(thread, NULL);
}

/* These may all complete unmatched, whatever `strict` says. */
static void strictly_correct(void) {
    static char space[4096];
    MPI_Buffer_attach(space, sizeof space);
    MPI_Bsend(out, 8, MPI_BYTE, rank ^ 1, 0, WORLD);
    take(rank ^ 1, 0, WORLD);
    MPI_Sendrecv(out, 8, MPI_BYTE, rank ^ 1, 0, in, 8, MPI_BYTE, rank ^ 1, 0, WORLD, IGNORE);
    sum(WORLD);
}

static char *program;

/* The parents wait for each other or for a child, which is of another job. */
static void slow_child(void) {
    MPI_Comm other, all;
    MPI_Comm_get_parent(&other);
    int is_child = other != MPI_COMM_NULL;
    char *arguments[] = {"slow_child", NULL};
    if (!is_child) MPI_Comm_spawn(program, arguments, 1, MPI_INFO_NULL, 0, WORLD, &other, NULL);
    MPI_Intercomm_merge(other, is_child, &all);
    if (is_child) dawdle(), give(0, 0, all);
    else if (rank == 0) take(MPI_ANY_SOURCE, 0, all);
    MPI_Barrier(all);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&other);
}

#define CASE(name) {#name, name}

static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(wrong_tag), CASE(wrong_communicator), CASE(wrong_source_in_a_split),
    CASE(receives_first), CASE(large_sends_first), CASE(relies_on_buffering),
    CASE(synchronous_send_to_self), CASE(flood), CASE(missing_send), CASE(other_collective),
    CASE(barrier_for_one), CASE(skips_a_nonblocking_collective), CASE(probes_for_a_wrong_tag),
    CASE(waits_for_any_of_none), CASE(long_queues), CASE(part_of_a_job),
    CASE(tests_for_a_wrong_tag), CASE(slow_rank), CASE(stopped_rank), CASE(busy),
    CASE(slow_pairs), CASE(another_thread), CASE(slow_child), CASE(strictly_correct),
    CASE(wrong_destination), CASE(slow_window), CASE(skips_a_duplicate),
    CASE(skips_opening_a_file), CASE(wrong_tag_beside_a_thread), CASE(wrong_root),
    CASE(gathers_for_itself),
};

/* why CASE [threads] */
int main(int argc, char **argv) {
    int provided;
    program = argv[0];
    MPI_Init_thread(&argc, &argv, argc > 2 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Barrier(WORLD);
    if (rank == 0) printf("pid = %d\nlauncher = %d\nstarted\n", getpid(), getppid()), fflush(stdout);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            MPI_Finalize(); /* at: finalize */
            return 0;
        }
    return 2;
}
