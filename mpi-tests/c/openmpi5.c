/* Cases that need Open MPI 5, whose sessions the mpi crate cannot call: openmpi5 CASE. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The linter reads this file with whichever Open MPI is installed. */
#if OMPI_MAJOR_VERSION >= 5

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s does not hold\n", __LINE__, #condition);                  \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

enum { LARGE = 300000, THREADS = 4 };

static char *program;

static int rank_in(MPI_Comm comm)
{
    int rank;
    MPI_Comm_rank(comm, &rank);
    return rank;
}

/* Swaps `count` integers with `peer`. Both sides must give the same `mark`. */
static void swap(MPI_Comm comm, int peer, int tag, int count, int mark)
{
    int *out = malloc(2 * sizeof(int) * count), *in = out + count;
    for (int i = 0; i < count; i++)
        out[i] = mark + i, in[i] = -1;
    MPI_Sendrecv(out, count, MPI_INT, peer, tag, in, count, MPI_INT, peer, tag, comm,
                 MPI_STATUS_IGNORE);
    CHECK(memcmp(in, out, sizeof(int) * count) == 0);
    free(out);
}

static void converse(MPI_Comm comm, int peer, int mark)
{
    swap(comm, peer, 0, 1, mark);
    swap(comm, peer, 0, LARGE, mark);
    MPI_Barrier(comm);
}

static void give_up_restart(int number)
{
    static const char text[] = "the restart hung\n";
    _exit(write(STDERR_FILENO, text, sizeof text - 1) < 0 ? 1 : number);
}

static MPI_Session start_session(const char *thread_level)
{
    MPI_Info info;
    MPI_Session session;
    MPI_Info_create(&info);
    MPI_Info_set(info, "thread_level", thread_level);
    MPI_Session_init(info, MPI_ERRORS_ARE_FATAL, &session);
    MPI_Info_free(&info);
    return session;
}

static MPI_Comm comm_of(MPI_Session session, const char *set, const char *name)
{
    MPI_Group group;
    MPI_Comm comm;
    MPI_Group_from_session_pset(session, set, &group);
    MPI_Comm_create_from_group(group, name, MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
    MPI_Group_free(&group);
    return comm;
}

static void end_session(MPI_Session session, MPI_Comm comm)
{
    MPI_Comm_free(&comm);
    MPI_Session_finalize(&session);
}

/* Finalizing a session has no fence, so one rank starts again while another is still closing. */
static void sessions_in_turn(void)
{
    signal(SIGALRM, give_up_restart);
    for (int turn = 0; turn < 3; turn++) {
        char name[] = {'a' + turn, 0};
        alarm(turn > 0 ? 5 : 0);
        MPI_Session session = start_session("MPI_THREAD_SINGLE");
        alarm(0);
        MPI_Comm comm = comm_of(session, "mpi://WORLD", name);
        int rank = rank_in(comm);
        converse(comm, rank ^ 1, turn);
        if (rank == turn % 2)
            usleep(100000);
        end_session(session, comm);
    }
}

/* Each rank's second communicator has the local number of its peer's first, or of none. */
static void uneven_context_ids(void)
{
    MPI_Init(NULL, NULL);
    int rank = rank_in(MPI_COMM_WORLD), peer = rank ^ 1;
    MPI_Session session = start_session("MPI_THREAD_SINGLE");
    MPI_Comm filler, comms[4];
    if (rank % 2)
        MPI_Comm_dup(MPI_COMM_SELF, &filler);
    comms[0] = comm_of(session, "mpi://WORLD", "first");
    comms[1] = comm_of(session, "mpi://WORLD", "second");
    MPI_Comm_dup(comms[0], &comms[2]);
    MPI_Comm_split(comms[1], 0, rank, &comms[3]);
    for (int i = 0; i < 4; i++)
        MPI_Send(&i, 1, MPI_INT, peer, 5, comms[i]);
    for (int i = 3; i >= 0; i--) {
        MPI_Message message;
        int value;
        MPI_Probe(peer, 5, comms[i], MPI_STATUS_IGNORE);
        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comms[i], &message, MPI_STATUS_IGNORE);
        MPI_Mrecv(&value, 1, MPI_INT, &message, MPI_STATUS_IGNORE);
        CHECK(value == i);
        converse(comms[i], peer, i);
        swap(comms[i], rank, 0, LARGE, i);
        MPI_Comm_free(&comms[i]);
    }
    if (rank % 2)
        MPI_Comm_free(&filler);
    MPI_Session_finalize(&session);
    MPI_Finalize();
}

static void intercommunicator_from_groups(void)
{
    MPI_Session session = start_session("MPI_THREAD_SINGLE");
    MPI_Group all, sides[2];
    MPI_Comm inter, merged;
    int rank, size;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &all);
    MPI_Group_rank(all, &rank);
    MPI_Group_size(all, &size);
    for (int side = 0; side < 2; side++)
        MPI_Group_range_incl(all, 1, (int[][3]){{side, size - 1, 2}}, &sides[side]);
    MPI_Intercomm_create_from_groups(sides[rank % 2], 0, sides[1 - rank % 2], 0, "inter",
                                     MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &inter);
    converse(inter, rank_in(inter), 1);
    MPI_Intercomm_merge(inter, rank % 2, &merged);
    converse(merged, rank_in(merged) ^ 1, 2);
    MPI_Comm_free(&merged);
    end_session(session, inter);
}

struct talker {
    pthread_t thread;
    MPI_Comm comm;
    int tag;
};

static void *talk(void *argument)
{
    struct talker *self = argument;
    for (int round = 0; round < 100; round++) {
        int rank = rank_in(self->comm);
        swap(self->comm, rank ^ 1, self->tag, round % 25 ? 3 : LARGE, round + self->tag);
        for (int i = 0; i < 200; i++)
            swap(self->comm, rank, self->tag, 3, i + self->tag);
    }
    return NULL;
}

/* Holds enough matched probes to make Open MPI grow its pool of them, under its lock. */
static void hold_messages(MPI_Comm comm)
{
    MPI_Message messages[100];
    for (int i = 0; i < 100; i++) {
        MPI_Send(NULL, 0, MPI_INT, rank_in(comm) ^ 1, THREADS, comm);
        MPI_Mprobe(MPI_ANY_SOURCE, THREADS, comm, &messages[i], MPI_STATUS_IGNORE);
    }
    for (int i = 0; i < 100; i++)
        MPI_Mrecv(NULL, 0, MPI_INT, &messages[i], MPI_STATUS_IGNORE);
}

static void threads_in_a_session(void)
{
    MPI_Session session = start_session("MPI_THREAD_MULTIPLE");
    MPI_Comm comm = comm_of(session, "mpi://WORLD", "threads");
    struct talker talkers[THREADS];
    for (int i = 0; i < THREADS; i++) {
        talkers[i] = (struct talker){.comm = comm, .tag = i};
        CHECK(pthread_create(&talkers[i].thread, NULL, talk, &talkers[i]) == 0);
    }
    hold_messages(comm);
    for (int i = 0; i < THREADS; i++)
        pthread_join(talkers[i].thread, NULL);
    end_session(session, comm);
}

/* Open MPI started the plugin for one thread, and does not tell it of the change. */
static void threads_in_a_later_session(void)
{
    MPI_Session session = start_session("MPI_THREAD_SINGLE");
    MPI_Comm comm = comm_of(session, "mpi://WORLD", "single");
    converse(comm, rank_in(comm) ^ 1, 0);
    threads_in_a_session();
    end_session(session, comm);
}

static int is_child(void)
{
    return getenv("OMPI_PARENT_PORT") != NULL;
}

/* Starts MPI, and returns what joins the parents to their children, who run `name` too. */
static MPI_Comm start_family(char *name, int children)
{
    MPI_Comm others;
    MPI_Init(NULL, NULL);
    MPI_Comm_get_parent(&others);
    if (!is_child())
        MPI_Comm_spawn(program, (char *[]){name, NULL}, children, MPI_INFO_NULL, 0, MPI_COMM_WORLD,
                       &others, MPI_ERRCODES_IGNORE);
    return others;
}

static void end_family(MPI_Comm others)
{
    MPI_Comm_disconnect(&others);
    MPI_Finalize();
    if (is_child())
        exit(0);
}

static void spawn(void)
{
    MPI_Comm others = start_family("spawn", 2), merged;
    converse(others, 1 - rank_in(others), 1);
    MPI_Intercomm_merge(others, is_child(), &merged);
    converse(merged, rank_in(merged) ^ 2, 2);
    MPI_Comm_free(&merged);
    end_family(others);
}

/* The parents send nothing. */
static void listen_to_children(void)
{
    MPI_Comm others = start_family("listen_to_children", 2);
    int rank = rank_in(others), heard = 0;
    for (int other = 0; other < 2; other++) {
        int value = rank + 1;
        if (is_child())
            MPI_Ssend(&value, 1, MPI_INT, other, 0, others);
        else
            MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 0, others, MPI_STATUS_IGNORE);
        heard |= value;
    }
    CHECK(is_child() || heard == 3);
    end_family(others);
}

/* The child takes a transport that its parent lacks. */
static void unreachable_child(void)
{
    if (is_child())
        setenv("OMPI_MCA_mtl_tagmq_transports", "ofi", 1);
    MPI_Comm others = start_family("unreachable_child", 1);
    converse(others, 0, 0);
    end_family(others);
}

static void dead_peer(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int rank = rank_in(MPI_COMM_WORLD), value = 0, class;
    converse(MPI_COMM_WORLD, rank ^ 1, 0);
    if (rank == 1)
        raise(SIGKILL);
    MPI_Error_class(MPI_Recv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE), &class);
    CHECK(class == MPI_ERR_PROC_FAILED);
    MPI_Error_class(MPI_Ssend(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD), &class);
    CHECK(class == MPI_ERR_PROC_FAILED);
    MPI_Request requests[2] = {MPI_REQUEST_NULL};
    MPI_Status status = {.MPI_SOURCE = 12345};
    MPI_Irecv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &requests[1]);
    MPI_Error_class(MPI_Waitany(2, requests, &value, &status), &class);
    CHECK(class == MPI_ERR_PROC_FAILED && value == 1 && status.MPI_SOURCE != 12345);
}

int main(int argc, char **argv)
{
#define CASE(name) {#name, name}
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {
        CASE(sessions_in_turn),
        CASE(uneven_context_ids),
        CASE(intercommunicator_from_groups),
        CASE(threads_in_a_session),
        CASE(threads_in_a_later_session),
        CASE(spawn),
        CASE(listen_to_children),
        CASE(unreachable_child),
        CASE(dead_peer),
    };
    program = argv[0];
    for (size_t i = 0; argc == 2 && i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(argv[1], cases[i].name) != 0)
            continue;
        int speaks = strcmp(getenv("PMIX_RANK"), "0") == 0;
        cases[i].run();
        if (speaks)
            puts("cases passed");
        return 0;
    }
    fprintf(stderr, "usage: openmpi5 CASE\n");
    return 2;
}
#endif
