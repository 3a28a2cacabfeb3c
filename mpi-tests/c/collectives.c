/* Blocking collectives on one host: collectives CASE. SEED picks the random cases.
 * Open MPI's nonblocking collectives, which tagmq leaves alone, give the expected results. */
#include "cases.h"
#include <complex.h>
#include <pthread.h>
#include <stdint.h>

enum kind { BARRIER, BCAST, REDUCE, ALLREDUCE, ALLGATHER, ALLTOALL, KINDS };

/* One member's place in a communicator. All members draw alike from `shared`. */
struct member { MPI_Comm comm; int rank, size; uint64_t shared, own; };

static unsigned draw(uint64_t *state, unsigned limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % limit;
}

static struct member join(MPI_Comm comm, int salt) {
    struct member m = {.comm = comm, .shared = 1000 * atoi(getenv("SEED") ?: "1") + salt};
    MPI_Comm_rank(comm, &m.rank), MPI_Comm_size(comm, &m.size);
    m.own = m.shared * 977 + m.rank;
    return m;
}

/* Spread over the powers of two, with an occasional zero. */
static int draw_count(struct member *m, int most_bits) { return draw(&m->shared, 2 << draw(&m->shared, most_bits)); }

static void finish(MPI_Request *request) { MPI_Wait(request, MPI_STATUS_IGNORE); }

/* Room for some blocks of ints, in a layout that each member picks for itself. */
struct buffer { int *memory, count; size_t bytes; MPI_Datatype type; };

static struct buffer make_buffer(struct member *m, int ints, int blocks) {
    struct buffer b = {.count = ints};
    MPI_Datatype inner = MPI_DATATYPE_NULL;
    MPI_Aint extent = 0, one = sizeof(int);
    switch (draw(&m->own, 7)) {
    case 0: MPI_Type_contiguous(ints, MPI_INT, &b.type), b.count = 1; break;
    case 1: MPI_Type_create_resized(MPI_INT, 0, 2 * one, &b.type); break;
    case 2: MPI_Type_vector(ints, 1, 3, MPI_INT, &b.type), b.count = 1; break;
    case 3: /* contiguous, but starting late and with a gap after each block */
        MPI_Type_create_hindexed(1, &ints, &one, MPI_INT, &inner), b.count = 1, extent = (ints + 3) * one;
        break;
    case 4: /* the blocks are the columns of a matrix */
        MPI_Type_vector(ints, 1, blocks, MPI_INT, &inner), b.count = 1, extent = one;
        break;
    default: MPI_Type_dup(MPI_INT, &b.type);
    }
    if (inner != MPI_DATATYPE_NULL) MPI_Type_create_resized(inner, 0, extent, &b.type), MPI_Type_free(&inner);
    MPI_Type_commit(&b.type);
    size_t room = (3 * (size_t)ints + 4) * blocks;
    b.memory = malloc(b.bytes = room * sizeof(int));
    int first = draw(&m->own, 1 << 30);
    for (size_t i = 0; i < room; i++) b.memory[i] = first + i;
    return b;
}

static void *duplicate(const void *bytes, size_t len) { return memcpy(malloc(len + 1), bytes, len); }

/* The gaps are compared too. */
static void check_movement(struct member *m, enum kind kind, int most_bits) {
    int ints = draw_count(m, most_bits), root = draw(&m->shared, m->size), in_place = draw(&m->shared, 3) == 0;
    struct buffer from = make_buffer(m, ints, kind == ALLTOALL ? m->size : 1);
    struct buffer to = make_buffer(m, ints, kind == BCAST ? 1 : m->size), source = in_place ? to : from;
    char *expected = duplicate(to.memory, to.bytes), *start = (char *)source.memory;
    void *sent = in_place ? MPI_IN_PLACE : from.memory;
    MPI_Datatype sent_type = in_place ? MPI_DATATYPE_NULL : from.type;
    MPI_Aint bound, extent;
    MPI_Request own;
    MPI_Type_get_extent(to.type, &bound, &extent);
    if (kind == BCAST) {
        /* Open MPI's own broadcast cuts the data by each member's datatype, so they must agree. */
        int bytes = ints * sizeof(int), at = 0;
        char *packed = malloc(bytes + 1);
        if (bytes) MPI_Pack(to.memory, to.count, to.type, packed, bytes, &at, m->comm);
        MPI_Ibcast(packed, bytes, MPI_BYTE, root, m->comm, &own), finish(&own);
        if (bytes) MPI_Unpack(packed, bytes, &(int){0}, expected, to.count, to.type, m->comm);
        free(packed);
        MPI_Bcast(to.memory, to.count, to.type, root, m->comm);
    } else if (kind == ALLGATHER) {
        start += in_place ? m->rank * to.count * extent : 0;
        if (ints) MPI_Iallgather(start, source.count, source.type, expected, to.count, to.type, m->comm, &own), finish(&own);
        MPI_Allgather(sent, from.count, sent_type, to.memory, to.count, to.type, m->comm);
    } else {
        if (ints) MPI_Ialltoall(start, source.count, source.type, expected, to.count, to.type, m->comm, &own), finish(&own);
        MPI_Alltoall(sent, from.count, sent_type, to.memory, to.count, to.type, m->comm);
    }
    CHECK(memcmp(expected, to.memory, to.bytes) == 0);
    MPI_Type_free(&from.type), MPI_Type_free(&to.type);
    free(from.memory), free(to.memory), free(expected);
}

/* Composes the maps x -> ax + b, which is associative and does not commute. */
static void compose(void *from, void *into, int *count, MPI_Datatype *type) {
    unsigned (*f)[2] = from, (*g)[2] = into;
    (void)type;
    for (int i = 0; i < *count; i++) g[i][1] += g[i][0] * f[i][1], g[i][0] *= f[i][0];
}

struct double_int { double value; int index; };
struct short_int { short value; int index; };

static void check_reduction(struct member *m, enum kind kind, int most_bits) {
    MPI_Op all[] = {MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_BAND, MPI_BOR, MPI_BXOR};
    MPI_Op located[] = {MPI_MAXLOC, MPI_MINLOC}, users, *ops = all;
    int count = draw_count(m, most_bits), root = draw(&m->shared, m->size), choices = COUNT(all);
    int gets_result = kind == ALLREDUCE || m->rank == root, in_place = draw(&m->shared, 3) == 0 && gets_result;
    size_t room = (count + 1) * 16, bytes;
    unsigned char *part = memset(malloc(room), GUARD, room);
    MPI_Datatype type;
    MPI_Request own;
    MPI_Op_create(compose, 0, &users);
/* Small powers of two keep every sum and product exact, whatever the order. */
#define FILL(c_type, mpi_type, ...) \
    type = mpi_type, bytes = count * sizeof(c_type); \
    for (int i = 0; i < count; i++) { c_type *at = (c_type *)part + i; int v = draw(&m->own, 3); __VA_ARGS__; } \
    break
    switch (draw(&m->shared, 11)) {
    case 0: FILL(signed char, MPI_SIGNED_CHAR, *at = v % 2);
    case 1: FILL(unsigned short, MPI_UNSIGNED_SHORT, *at = v % 2);
    case 2: FILL(int, MPI_INT, *at = v - 1);
    case 3: FILL(uint64_t, MPI_UINT64_T, *at = v);
    case 4: choices = 4; FILL(float, MPI_FLOAT, *at = 1 << v);
    case 5: choices = 4; FILL(double, MPI_DOUBLE, *at = 1 << v);
    case 6: choices = 1; FILL(double complex, MPI_C_DOUBLE_COMPLEX, *at = v + 2 * I);
    case 7: choices = 2, ops = located; FILL(struct double_int, MPI_DOUBLE_INT, at->value = v, at->index = m->rank);
    case 8: choices = 2, ops = located; FILL(struct short_int, MPI_SHORT_INT, at->value = v, at->index = m->rank);
    case 9: choices = 2, ops = located; FILL(uint64_t, MPI_2INT, *at = v | (uint64_t)m->rank << 32);
    default: choices = 1, ops = &users; FILL(uint64_t, MPI_2INT, *at = (2 * v + 3) | (uint64_t)m->rank << 32);
    }
    MPI_Op op = ops[draw(&m->shared, choices)];
    unsigned char *expected = memset(malloc(room), GUARD, room);
    unsigned char *result = duplicate(in_place ? part : expected, room);
    MPI_Ireduce(part, expected, count, type, op, root, m->comm, &own), finish(&own);
    MPI_Ibcast(expected, count, type, root, m->comm, &own), finish(&own);
    if (kind == ALLREDUCE) MPI_Allreduce(in_place ? MPI_IN_PLACE : part, result, count, type, op, m->comm);
    else MPI_Reduce(in_place ? MPI_IN_PLACE : part, gets_result ? result : NULL, count, type, op, root, m->comm);
    CHECK(!gets_result || (memcmp(result, expected, bytes) == 0 && result[bytes] == GUARD));
    MPI_Op_free(&users);
    free(part), free(expected), free(result);
}

static void check_random_calls(MPI_Comm comm, int salt, int calls, int most_bits) {
    struct member m = join(comm, salt);
    for (int call = 0; call < calls; call++) {
        enum kind kind = draw(&m.shared, KINDS);
        if (kind == BARRIER) MPI_Barrier(comm);
        else if (kind == REDUCE || kind == ALLREDUCE) check_reduction(&m, kind, most_bits);
        else check_movement(&m, kind, most_bits);
    }
}

static void random_calls(void) {
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    check_random_calls(WORLD, 0, ranks <= 4 ? 600 : 120, ranks <= 4 ? 17 : 13);
    check_random_calls(half, 1, 100, 12);
    MPI_Comm_free(&half);
}

static MPI_Comm thread_comms[3];

static void *one_thread(void *comm) {
    check_random_calls(*(MPI_Comm *)comm, (MPI_Comm *)comm - thread_comms, 100, 14);
    return NULL;
}

static void threads_on_different_communicators(void) {
    pthread_t threads[COUNT(thread_comms)];
    for (size_t t = 0; t < COUNT(threads); t++) MPI_Comm_dup(WORLD, &thread_comms[t]);
    for (size_t t = 0; t < COUNT(threads); t++) pthread_create(&threads[t], NULL, one_thread, &thread_comms[t]);
    for (size_t t = 0; t < COUNT(threads); t++) pthread_join(threads[t], NULL), MPI_Comm_free(&thread_comms[t]);
}

/* The terms are so unlike in size that the order of adding them shows. Ranks arrive in any order. */
static void sums_have_the_same_bits(void) {
    struct member m = join(WORLD, 0);
    for (int count = 1; count < 200000; count *= 7) {
        size_t bytes = count * sizeof(double);
        double *terms = malloc(bytes), *first = malloc(bytes), *sums = malloc(bytes);
        for (int i = 0; i < count; i++) terms[i] = (draw(&m.own, 2001) - 1000.0) / 7 * (1 << draw(&m.own, 30));
        MPI_Allreduce(terms, first, count, MPI_DOUBLE, MPI_SUM, WORLD);
        MPI_Bcast(first, count, MPI_DOUBLE, 0, WORLD);
        for (int round = 0; round < 6; round++) {
            usleep(draw(&m.own, 300));
            memcpy(sums, terms, bytes);
            MPI_Allreduce(round % 2 ? MPI_IN_PLACE : terms, sums, count, MPI_DOUBLE, MPI_SUM, WORLD);
            CHECK(memcmp(first, sums, bytes) == 0);
        }
        free(terms), free(first), free(sums);
    }
}

/* The counters then show who did them. */
static void a_thousand_of_each(void) {
    int value = 1, *all = calloc(2 * ranks, sizeof *all);
    for (int round = 0; round < 1000; round++) {
        MPI_Barrier(WORLD);
        MPI_Bcast(&value, 1, MPI_INT, round % ranks, WORLD);
        MPI_Reduce(&value, all, 1, MPI_INT, MPI_SUM, round % ranks, WORLD);
        MPI_Allgather(&value, 1, MPI_INT, all, 1, MPI_INT, WORLD);
        MPI_Alltoall(all, 1, MPI_INT, all + ranks, 1, MPI_INT, WORLD);
        MPI_Allreduce(all + ranks, all, 1, MPI_INT, MPI_SUM, WORLD);
        CHECK(all[0] == ranks);
    }
    free(all);
}

/* Rank 1 reaches each barrier only if rank 0 serves it from inside. */
static void other_traffic_moves(void) {
    unsigned char *data = rank == 0 ? patterned(MiB, 3) : guarded(MiB);
    int value = rank == 0 ? 5 : 0;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Win window;
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Irecv(data, MiB, MPI_BYTE, 1, 0, WORLD, &request);
    if (rank == 1) usleep(50000), MPI_Ssend(data, MiB, MPI_BYTE, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    finish(&request);
    CHECK(data[MiB - 1] == GUARD);

    MPI_Iallreduce(MPI_IN_PLACE, data, MiB, MPI_BYTE, MPI_BAND, WORLD, &request);
    if (rank == 1) usleep(50000), finish(&request);
    MPI_Barrier(WORLD);
    finish(&request);

    int *exposed, fetched = 0;
    MPI_Win_allocate(sizeof value, 1, MPI_INFO_NULL, WORLD, &exposed, &window);
    *exposed = value;
    MPI_Barrier(WORLD);
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
        MPI_Get(&fetched, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_unlock(0, window);
        CHECK(fetched == 5);
    }
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    free(data);
}

/* A sleep shows as a voluntary switch, which neither spinning nor yielding is. */
static void waiting_ranks_sleep(void) {
    struct rusage before, after;
    MPI_Barrier(WORLD);
    getrusage(RUSAGE_THREAD, &before);
    if (rank == 0) usleep(500000);
    MPI_Barrier(WORLD);
    getrusage(RUSAGE_THREAD, &after);
    CHECK(after.ru_nvcsw > before.ru_nvcsw);
}

/* The barrier does not bring in the messages that the last rank leaves for the first. */
static void stale_messages_never_match(void) {
    for (int round = 0; round < 40; round++) {
        MPI_Comm comm;
        int value = -1;
        MPI_Comm_dup(WORLD, &comm);
        MPI_Barrier(comm);
        if (rank == 0) usleep(200);
        for (int i = 0; rank == ranks - 1 && i < 1 + round % 4 * 30; i++) MPI_Send(&value, 1, MPI_INT, 0, 0, comm);
        MPI_Barrier(comm);
        MPI_Comm_free(&comm);
        MPI_Comm_dup(WORLD, &comm);
        if (rank == ranks - 1) MPI_Send(&round, 1, MPI_INT, 0, 0, comm);
        if (rank == 0) MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
        CHECK(rank != 0 || value == round);
        MPI_Comm_free(&comm);
    }
}

static int areas(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    int count = 0;
    while (fgets(line, sizeof line, maps)) count += strstr(line, "tagmq-coll") != NULL;
    fclose(maps);
    return count;
}

static void areas_are_bounded(void) {
    int count = atoi(getenv("COMMUNICATORS") ?: "1000"), one = 1, sum;
    MPI_Comm *comms = malloc(count * sizeof *comms);
    for (int c = 0; c < count; c++) MPI_Comm_dup(WORLD, &comms[c]);
    CHECK(areas() == 0);
    long before = peak_mib();
    for (int c = 0; c < count; c++) MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comms[c]), CHECK(sum == ranks);
    CHECK(areas() == 256 && peak_mib() - before < 32);
    for (int c = 0; c < count; c++) MPI_Comm_free(&comms[c]);
    CHECK(areas() == 0);
    MPI_Barrier(WORLD);
    CHECK(areas() == 1);
    free(comms);
}

/* Ranks 0 and 1 have no room for another area, and the others do. */
static void one_full_member_makes_all_fall_back(void) {
    MPI_Comm pair, comms[256];
    MPI_Comm_split(WORLD, rank < 2, rank, &pair);
    for (size_t c = 0; rank < 2 && c < COUNT(comms); c++) MPI_Comm_dup(pair, &comms[c]), MPI_Barrier(comms[c]);
    MPI_Comm backwards;
    MPI_Comm_split(WORLD, 0, -rank, &backwards);
    int before = areas();
    a_thousand_of_each();
    for (int round = 0; round < 3; round++) {
        int sum = 1;
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, backwards);
        CHECK(sum == ranks && areas() == before);
    }
}

static void wrong_lengths_are_errors(void) {
    int data[4] = {rank, rank, rank, rank}, class, all[4];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Bcast(data, rank == 1 ? 2 : 4, MPI_INT, 0, WORLD), &class);
    CHECK(class == (rank == 1 ? MPI_ERR_TRUNCATE : MPI_SUCCESS) && data[1] == 0 && data[2] == (rank == 1));
    CHECK(MPI_Barrier(WORLD) == MPI_SUCCESS);
    MPI_Error_class(MPI_Allreduce(data, all, rank == 1 ? 2 : 4, MPI_INT, MPI_SUM, WORLD), &class);
    CHECK(class == MPI_ERR_TRUNCATE);
}

/* Needs a launcher that lets the others live on. */
static void a_death_is_an_error(void) {
    int value = 1;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Barrier(WORLD);
    if (rank == ranks - 1) usleep(100000), raise(SIGKILL);
    CHECK(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD) != MPI_SUCCESS);
    CHECK(MPI_Barrier(WORLD) != MPI_SUCCESS);
    printf("rank %d got its errors\n", rank), fflush(stdout);
    MPI_Sendrecv_replace(&value, 1, MPI_INT, 1 - rank, 0, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
    _exit(0);
}

/* Neither call may return. */
static void different_calls(void) {
    int value = 1;
    if (rank == 0) MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD);
    else MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
    CHECK(!"a call returned");
}

#define CASE(name) {#name, name, MPI_THREAD_SINGLE}
static const struct test_case CASES[] = {
    CASE(random_calls),
    {"threads_on_different_communicators", threads_on_different_communicators, MPI_THREAD_MULTIPLE},
    CASE(sums_have_the_same_bits),
    CASE(a_thousand_of_each),
    CASE(other_traffic_moves),
    CASE(waiting_ranks_sleep),
    CASE(stale_messages_never_match),
    CASE(areas_are_bounded),
    CASE(one_full_member_makes_all_fall_back),
    CASE(wrong_lengths_are_errors),
    CASE(a_death_is_an_error),
    CASE(different_calls),
};

int main(int argc, char **argv) { return run_cases(argc, argv, CASES, COUNT(CASES)); }
