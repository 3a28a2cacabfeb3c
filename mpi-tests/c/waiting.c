/* Progress with one side away, and waits that sleep: waiting CASE. A case that fails hangs.
 * REFUSE may hold "membarrier" and "copies", which the kernel then refuses from the start. */
#include "cases.h"

#include <dirent.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static sigset_t nudge;

static void refuse(int call) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {COUNT(steps), steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) abort();
}

static int peer_process(void) {
    int ours = getpid(), theirs;
    MPI_Sendrecv(&ours, 1, MPI_INT, !rank, 9, &theirs, 1, MPI_INT, !rank, 9, WORLD, MPI_STATUS_IGNORE);
    return theirs;
}

/* Stays outside MPI until the peer sends the signal. */
static void be_away(void) {
    int signal;
    CHECK(sigwait(&nudge, &signal) == 0);
}

/* Rank `away` starts its side and leaves. The other starts only then, and finishes alone. */
static void finish_without(int away, size_t longs, int count, int stride, int peer) {
    size_t span = longs * stride;
    long *data = malloc(span * count * sizeof *data);
    MPI_Request *requests = malloc(count * sizeof *requests);
    MPI_Datatype type;
    MPI_Type_vector(longs, 1, stride, MPI_LONG, &type);
    MPI_Type_commit(&type);
    for (size_t i = 0; i < span * count; i++) data[i] = rank == 0 ? (long)i : -1;
    if (rank != away) be_away();
    for (int i = 0; i < count; i++)
        if (rank == 0) (i % 2 ? MPI_Issend : MPI_Isend)(data + i * span, 1, type, 1, 0, WORLD, &requests[i]);
        else MPI_Irecv(data + i * span, 1, type, 0, 0, WORLD, &requests[i]);
    if (rank == away) kill(peer, SIGUSR1), be_away();
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    if (rank != away) kill(peer, SIGUSR1);
    for (size_t i = 0; i < span * count; i += stride) CHECK(data[i] == (long)i);
    MPI_Barrier(WORLD);
    MPI_Type_free(&type);
    free(data), free(requests);
}

static void each_side_finishes_alone(void) {
    int peer = peer_process();
    for (int away = 0; away < 2; away++)
        for (int stride = 1; stride <= 2; stride++) {
            finish_without(away, 1, 2, stride, peer);
            finish_without(away, 500, 1000, stride, peer);
            finish_without(away, MiB / 2, 2, stride, peer);
        }
}

static void cancel_needs_no_call_from_the_peer(void) {
    MPI_Request request;
    MPI_Status status;
    int peer = peer_process(), is_cancelled;
    if (rank == 1) kill(peer, SIGUSR1);
    be_away();
    if (rank == 1) return;
    MPI_Issend(&rank, 1, MPI_INT, 1, 0, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(is_cancelled);
    kill(peer, SIGUSR1);
}

/* Returns once the thread is seen in that state many times running. */
static void await_state(int thread, char wanted) {
    char path[64], state;
    snprintf(path, sizeof path, "/proc/%d/stat", thread);
    for (int looks = 0; looks < 10; looks = state == wanted ? looks + 1 : 0) {
        FILE *file = fopen(path, "r");
        CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
        fclose(file);
        usleep(500);
    }
}

static void await_sleep(int thread) { await_state(thread, 'S'); }

/* Other ranks' one-sided calls may need this one to poll, and cannot ring it. */
static void a_wait_polls_only_while_there_is_a_window(void) {
    MPI_Win window;
    void *memory;
    int peer = peer_process();
    MPI_Win_allocate(8, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    if (rank == 0) usleep(200000), await_state(peer, 'R');
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    if (rank == 0) await_sleep(peer);
    MPI_Barrier(WORLD);
}

static void every_blocking_call_sleeps(void) {
    int peer = peer_process(), index, count;
    for (int call = 0; call < 10; call++) {
        MPI_Request request;
        MPI_Message message;
        if (rank == 0) await_sleep(peer);
        if (call == 0) MPI_Barrier(WORLD);
        else if (call == 1) MPI_Ibarrier(WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
        else if (call == 2 && rank == 0) MPI_Recv(NULL, 0, MPI_BYTE, 1, 0, WORLD, MPI_STATUS_IGNORE);
        else if (call == 2) MPI_Ssend(NULL, 0, MPI_BYTE, 0, 0, WORLD);
        else if (rank == 0) MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
        if (rank == 0 || call < 3) continue;
        if (call == 3) MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE);
        if (call <= 4) MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        if (call == 5) MPI_Mprobe(0, 0, WORLD, &message, MPI_STATUS_IGNORE);
        if (call == 5) MPI_Mrecv(NULL, 0, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        if (call >= 6) MPI_Irecv(NULL, 0, MPI_BYTE, 0, 0, WORLD, &request);
        if (call == 6) MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (call == 7) MPI_Waitall(1, &request, MPI_STATUSES_IGNORE);
        if (call == 8) MPI_Waitany(1, &request, &index, MPI_STATUS_IGNORE);
        if (call == 9) MPI_Waitsome(1, &request, &count, &index, MPI_STATUSES_IGNORE);
    }
}

static MPI_Request to_cancel;

static void *send_then_cancel(void *unused) {
    MPI_Request request = to_cancel;
    await_sleep(getpid());
    MPI_Send(&rank, 1, MPI_INT, rank, 0, WORLD);
    await_sleep(getpid());
    MPI_Cancel(&request);
    return unused;
}

static void another_thread_ends_a_sleep(void) {
    pthread_t thread;
    MPI_Status status;
    int value = -1, is_cancelled;
    MPI_Irecv(NULL, 0, MPI_BYTE, rank, 1, WORLD, &to_cancel);
    MPI_Request request = to_cancel;
    pthread_create(&thread, NULL, send_then_cancel, NULL);
    MPI_Recv(&value, 1, MPI_INT, rank, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &is_cancelled);
    CHECK(value == rank && is_cancelled);
    pthread_join(thread, NULL);
}

static int helper;

/* Returns how many there are, and notes the last in `helper`. None may take an asynchronous signal. */
static int helpers(void) {
    char path[300], line[256];
    int found = 0;
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *thread; (thread = readdir(threads));) {
        snprintf(path, sizeof path, "/proc/self/task/%s/status", thread->d_name);
        FILE *file = fopen(path, "r");
        int is_helper = file && fgets(line, sizeof line, file) && strstr(line, "tagmq-helper");
        unsigned long long blocked;
        while (is_helper && fgets(line, sizeof line, file))
            if (sscanf(line, "SigBlk: %llx", &blocked) == 1) CHECK(blocked >> (SIGINT - 1) & blocked >> (SIGALRM - 1) & 1);
        if (is_helper) found++, helper = atoi(thread->d_name);
        if (file) fclose(file);
    }
    closedir(threads);
    return found;
}

static void helper_survives_a_forked_child(void) {
    int status, child = fork();
    if (child == 0) exit(0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    each_side_finishes_alone();
    CHECK(helpers() == 1);
}

static long helper_naps(void) {
    char path[64], line[256];
    long naps = -1;
    CHECK(helpers() == 1);
    await_sleep(helper);
    snprintf(path, sizeof path, "/proc/%d/status", helper);
    FILE *file = fopen(path, "r");
    while (file && fgets(line, sizeof line, file)) sscanf(line, "voluntary_ctxt_switches: %ld", &naps);
    CHECK(naps >= 0);
    fclose(file);
    return naps;
}

/* Rank 1 is away while small messages arrive, whose sender needs nothing from it. */
static void helper_rests_unless_a_peer_waits(void) {
    enum { MESSAGES = 20 };
    int peer = peer_process(), value;
    if (rank == 0) {
        kill(peer, SIGUSR1), be_away();
        for (int i = 0; i < MESSAGES; i++) MPI_Send(&i, 1, MPI_INT, 1, 0, WORLD), usleep(10000);
        kill(peer, SIGUSR1);
        return be_away();
    }
    be_away();
    long naps = helper_naps();
    kill(peer, SIGUSR1), be_away();
    CHECK(helper_naps() == naps);
    kill(peer, SIGUSR1);
    for (int i = 0; i < MESSAGES; i++) MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE), CHECK(value == i);
}

static void no_helper(void) {
    peer_process();
    CHECK(helpers() == 0);
}

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
#define THREADED(name) {"threaded_" #name, name, MPI_THREAD_MULTIPLE}
static const struct test_case CASES[] = {
    CASE(each_side_finishes_alone), THREADED(each_side_finishes_alone),
    CASE(every_blocking_call_sleeps), THREADED(every_blocking_call_sleeps),
    CASE(cancel_needs_no_call_from_the_peer), THREADED(another_thread_ends_a_sleep),
    CASE(helper_survives_a_forked_child), CASE(no_helper),
    CASE(a_wait_polls_only_while_there_is_a_window), CASE(helper_rests_unless_a_peer_waits),
};

int main(int argc, char **argv) {
    const char *refused = getenv("REFUSE") ? getenv("REFUSE") : "";
    if (strstr(refused, "membarrier")) refuse(SYS_membarrier);
    if (strstr(refused, "copies")) refuse(SYS_process_vm_readv), refuse(SYS_process_vm_writev);
    sigemptyset(&nudge), sigaddset(&nudge, SIGUSR1);
    sigprocmask(SIG_BLOCK, &nudge, NULL);
    int result = run_cases(argc, argv, CASES, COUNT(CASES));
    /* The kernel may list a thread for a moment after it has been joined. */
    while (helpers() > 0) usleep(1000);
    return result;
}
