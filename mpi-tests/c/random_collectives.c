/* Random programs of every collective in every form: random_collectives CASE. SEED picks the
 * program, and CALLS its length. Each rank works out its own answers, gaps and padding included. */
#include "cases.h"
#include <pthread.h>
#include <stdint.h>
#if OMPI_MAJOR_VERSION < 5
#include <mpi-ext.h>
#define INIT(name) MPIX_##name##_init
#else
#define INIT(name) MPI_##name##_init
#endif

enum kind {
    BARRIER, BCAST, GATHER, GATHERV, SCATTER, SCATTERV, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW,
    N_ALLGATHER, N_ALLGATHERV, N_ALLTOALL, N_ALLTOALLV, N_ALLTOALLW,
    REDUCE, ALLREDUCE, REDUCE_SCATTER, REDUCE_SCATTER_BLOCK, SCAN, EXSCAN, KINDS
};
enum form { BLOCKING, NONBLOCKING, PERSISTENT };
enum { MOST = 80 /* ranks */, DEGREE = 4, PENDING = 6 };

static unsigned draw(uint64_t *state, unsigned limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % limit;
}

static unsigned mix(unsigned seed, unsigned a, unsigned b) {
    uint64_t state = seed + ((uint64_t)a << 24) * 977 + (uint64_t)b * 0x9E3779B97F4A7C15u;
    return draw(&state, 1u << 31);
}

/* One rank's place in a communicator. All members draw alike from `shared`. */
struct member {
    MPI_Comm comm, near;
    int rank, size, most_bits;
    uint64_t shared, own;
    /* For each block that is received from a neighbour: its sender, and its number there. */
    int degree, sources[DEGREE], source_blocks[DEGREE], destinations[DEGREE];
};

/* Element i of block b is the int at base[starts[b] + i * strides[b]]. */
struct buffer {
    int *memory, *base, ints, lens[MOST], starts[MOST], strides[MOST];
    int count, counts[MOST], places[MOST];
    MPI_Aint addresses[MOST];
    MPI_Datatype type, types[MOST];
};

struct call {
    enum kind kind;
    enum form form;
    unsigned seed;
    int starts_left, is_in_place;
    MPI_Request request;
    struct buffer from, to;
    char *input, *output, *before, *expected;
    size_t bytes;
};

static MPI_Datatype resized(MPI_Datatype inner, int ints) {
    MPI_Datatype type;
    MPI_Type_create_resized(inner, 0, ints * (MPI_Aint)sizeof(int), &type);
    if (inner != MPI_INT) MPI_Type_free(&inner);
    return MPI_Type_commit(&type), type;
}

static MPI_Datatype strided(int count, int stride) {
    MPI_Datatype type;
    return MPI_Type_vector(count, 1, stride, MPI_INT, &type), type;
}

/* Lays out blocks of the lengths in `lens`, in a way that each rank picks for itself. */
static void lay_out(struct member *m, struct buffer *b, int blocks, char shape) {
    int choice = draw(&m->own, 7), stride = 1, late = 0, end = 0;
    MPI_Datatype inner;
    b->type = MPI_INT, b->count = b->lens[0];
    if (choice == 0) b->type = resized(MPI_INT, stride = 2);
    if (choice == 1) b->type = resized(MPI_INT, stride = -1);
    if (choice == 2) MPI_Type_create_indexed_block(1, 1, (int[]){late = 1}, MPI_INT, &inner), b->type = resized(inner, stride = 3);
    for (int turn = 0; turn < blocks; turn++) {
        int at = shape == 'e' ? turn : blocks - 1 - turn;
        b->counts[at] = b->lens[at], b->places[at] = end, b->types[at] = MPI_INT;
        b->starts[at] = end * stride + late, b->strides[at] = stride;
        if (shape == 'w') {
            b->starts[at] = end * 3, b->strides[at] = 1 + draw(&m->own, 3);
            b->addresses[at] = b->places[at] = b->starts[at] * sizeof(int);
            if (b->strides[at] > 1) b->types[at] = resized(strided(b->lens[at], b->strides[at]), 1), b->counts[at] = 1;
        } else if (shape == 'e' && choice == 3) { /* the columns of a matrix */
            if (turn == 0) b->type = resized(strided(b->lens[0], blocks), 1), b->count = 1;
            b->starts[at] = at, b->strides[at] = blocks;
        }
        end += b->lens[at] + (shape == 'e' ? 0 : draw(&m->own, 2));
    }
    b->ints = end * (shape == 'w' ? 3 : abs(stride)) + 4;
    b->memory = memset(malloc(b->ints * sizeof(int)), GUARD, b->ints * sizeof(int));
    b->base = b->memory + (stride < 0 && shape != 'w' ? b->ints - 2 : 1);
}

static void fill(const struct buffer *b, void *memory, int block, unsigned first) {
    int *at = (int *)memory + (b->base - b->memory) + b->starts[block];
    for (int i = 0; i < b->lens[block]; i++) at[i * b->strides[block]] = first + i;
}

/* MPI keeps what a call still needs. Open MPI reads the arrays again, so they stay as they are. */
static void free_types(const struct buffer *b) {
    for (int at = 0; at <= MOST; at++) {
        MPI_Datatype type = at < MOST ? b->types[at] : b->type;
        if (type && type != MPI_INT) MPI_Type_free(&type);
    }
}

static void *duplicate(const void *bytes, size_t len) { return memcpy(malloc(len + 1), bytes, len); }

/* A quarter of the uneven lengths are 0. Two members get the same for each other. */
static int length(const struct call *c, int longest, char shape, int a, int b) {
    unsigned drawn = mix(c->seed + 1, a < b ? a : b, a < b ? b : a);
    return shape == 'e' ? longest : drawn % 4 == 0 ? 0 : (int)(drawn / 4) % (longest + 1);
}

#define ISSUE(blocking, nonblocking, comm, ...) \
    (c->form == BLOCKING ? MPI_##blocking(__VA_ARGS__, comm) \
     : c->form == NONBLOCKING ? MPI_##nonblocking(__VA_ARGS__, comm, &c->request) \
     : INIT(blocking)(__VA_ARGS__, comm, MPI_INFO_NULL, &c->request)); break

static void move(struct member *m, struct call *c, int longest, int root) {
    static const char SHAPES[] = "eeevevevevwevevw";
    enum kind kind = c->kind;
    char shape = SHAPES[kind];
    int me = m->rank, is_near = kind >= N_ALLGATHER, many = is_near ? m->degree : m->size;
    int is_gather = kind == GATHER || kind == GATHERV, is_scatter = kind == SCATTER || kind == SCATTERV;
    int is_shared = kind == ALLGATHER || kind == ALLGATHERV || kind == N_ALLGATHER || kind == N_ALLGATHERV;
    int sent = kind == BCAST || is_gather || is_shared ? 1 : many, received = kind == BCAST || is_scatter ? 1 : many;
    struct buffer *from = &c->from, *to = &c->to;
    unsigned firsts[2][MOST];
    for (int b = 0; b < sent; b++) {
        int key = is_shared || kind == BCAST ? MOST : is_gather ? root : b;
        from->lens[b] = length(c, longest, shape, me, key), firsts[0][b] = mix(c->seed, me, key);
    }
    for (int b = 0; b < received; b++) {
        int source = kind == BCAST || is_scatter ? root : is_near ? m->sources[b] : b;
        int key = is_shared || kind == BCAST ? MOST : is_near ? m->source_blocks[b] : me;
        to->lens[b] = length(c, longest, shape, source, key), firsts[1][b] = mix(c->seed, source, key);
    }
    lay_out(m, from, sent, sent == 1 && (is_gather || is_shared) ? 'e' : shape);
    lay_out(m, to, received, is_scatter ? 'e' : shape);
    for (int b = 0; b < sent; b++) fill(from, from->memory, b, firsts[0][b]);
    c->is_in_place &= !is_near && kind != BCAST && (me == root || !(is_gather || is_scatter));
    c->output = (char *)to->memory, c->input = (char *)from->memory, c->bytes = to->ints * sizeof(int);
    if (kind == BCAST && me == root) fill(to, to->memory, 0, firsts[1][0]);
    for (int b = 0; c->is_in_place && !is_scatter && b < received; b++)
        if (kind >= ALLTOALL || b == me) fill(to, to->memory, b, firsts[0][kind >= ALLTOALL ? b : 0]);
    c->before = duplicate(c->output, c->bytes), c->expected = duplicate(c->output, c->bytes);
    int gets_data = is_gather ? me == root : !(is_scatter && c->is_in_place);
    for (int b = 0; gets_data && b < received; b++)
        if (!is_near || m->sources[b] != MPI_PROC_NULL) fill(to, c->expected, b, firsts[1][b]);

    void *source = c->is_in_place && !is_scatter ? MPI_IN_PLACE : from->base;
    void *target = c->is_in_place && is_scatter ? MPI_IN_PLACE : to->base;
#define FROM source, from->count, from->type
#define FROM_V source, from->counts, from->places, from->type
#define TO target, to->count, to->type
#define TO_V target, to->counts, to->places, to->type
    switch (kind) {
    case BCAST: ISSUE(Bcast, Ibcast, m->comm, TO, root);
    case GATHER: ISSUE(Gather, Igather, m->comm, FROM, TO, root);
    case GATHERV: ISSUE(Gatherv, Igatherv, m->comm, FROM, TO_V, root);
    case SCATTER: ISSUE(Scatter, Iscatter, m->comm, FROM, TO, root);
    case SCATTERV: ISSUE(Scatterv, Iscatterv, m->comm, FROM_V, TO, root);
    case ALLGATHER: ISSUE(Allgather, Iallgather, m->comm, FROM, TO);
    case ALLGATHERV: ISSUE(Allgatherv, Iallgatherv, m->comm, FROM, TO_V);
    case ALLTOALL: ISSUE(Alltoall, Ialltoall, m->comm, FROM, TO);
    case ALLTOALLV: ISSUE(Alltoallv, Ialltoallv, m->comm, FROM_V, TO_V);
    case ALLTOALLW: ISSUE(Alltoallw, Ialltoallw, m->comm, source, from->counts, from->places, from->types,
                          target, to->counts, to->places, to->types);
    case N_ALLGATHER: ISSUE(Neighbor_allgather, Ineighbor_allgather, m->near, FROM, TO);
    case N_ALLGATHERV: ISSUE(Neighbor_allgatherv, Ineighbor_allgatherv, m->near, FROM, TO_V);
    case N_ALLTOALL: ISSUE(Neighbor_alltoall, Ineighbor_alltoall, m->near, FROM, TO);
    case N_ALLTOALLV: ISSUE(Neighbor_alltoallv, Ineighbor_alltoallv, m->near, FROM_V, TO_V);
    default: ISSUE(Neighbor_alltoallw, Ineighbor_alltoallw, m->near, source, from->counts, from->addresses,
                   from->types, target, to->counts, to->addresses, to->types);
    }
    free_types(from), free_types(to);
}

/* Each element has a way to make one from a number, and a plain loop that combines them. */
#define ELEMENT(name, c_type, make, combine) \
    static void make_##name(void *at, unsigned n) { __typeof__(c_type) *b = at; make; } \
    static void combine_##name(void *from, void *into, int *count, MPI_Datatype *type) { \
        __typeof__(c_type) *a = from, *b = into; \
        for (int i = 0; i < *count; i++, a++, b++) { combine; } \
        (void)type; \
    }
struct double_int { double value; int index; };
struct short_int { short value; int index; };
/* The map x -> scale * x + shift. Composing them does not commute. */
struct map { unsigned before, scale, between, shift; };
struct dense_map { unsigned scale, shift; };
#define COMPOSE b->shift += b->scale * a->shift, b->scale *= a->scale
#define KEEP(better) if (a->value better b->value || (a->value == b->value && a->index < b->index)) b->value = a->value, b->index = a->index
ELEMENT(byte, unsigned char, *b = n, *b += *a)
ELEMENT(ulong, unsigned long, *b = (unsigned long)n << 40, if (*a > *b) *b = *a)
ELEMENT(int, int, *b = n - (1 << 30), if (*a < *b) *b = *a)
ELEMENT(double, double, *b = n % 1000, *b += *a)
ELEMENT(truth, short, *b = n % 2, *b = *a != *b)
ELEMENT(wide, long double, *b = n % 1000, if (*a > *b) *b = *a)
ELEMENT(least, struct double_int, (b->value = n % 3, b->index = n), KEEP(<))
ELEMENT(most, struct short_int, (b->value = n % 3, b->index = n), KEEP(>))
ELEMENT(map, struct map, (b->scale = n | 1, b->shift = n / 7), COMPOSE)
ELEMENT(dense, struct dense_map, (b->scale = n | 1, b->shift = n / 7), COMPOSE)
ELEMENT(sum, unsigned, *b = n, *b += *a)

static void reduce(struct member *m, struct call *c, int longest, int root) {
#define ROW(name, c_type, ...) {make_##name, combine_##name, sizeof(c_type), __VA_ARGS__}
    struct { void (*make)(void *, unsigned); MPI_User_function *combine; size_t extent; MPI_Datatype type; MPI_Op op; } all[] = {
        ROW(byte, char, MPI_UNSIGNED_CHAR, MPI_SUM), ROW(ulong, long, MPI_UNSIGNED_LONG, MPI_MAX),
        ROW(int, int, MPI_INT, MPI_MIN), ROW(double, double, MPI_DOUBLE, MPI_SUM), ROW(truth, short, MPI_SHORT, MPI_LXOR),
        ROW(wide, long double, MPI_LONG_DOUBLE, MPI_MAX), ROW(least, struct double_int, MPI_DOUBLE_INT, MPI_MINLOC),
        ROW(most, struct short_int, MPI_SHORT_INT, MPI_MAXLOC), ROW(map, struct map, NULL, NULL),
        ROW(dense, struct dense_map, MPI_2INT, NULL), ROW(sum, unsigned, MPI_UNSIGNED, NULL),
    }, e = all[draw(&m->shared, COUNT(all))];
    MPI_Datatype type = e.type, inner;
    MPI_Op op = e.op;
    if (!type) MPI_Type_create_indexed_block(2, 1, (int[]){1, 3}, MPI_UNSIGNED, &inner), type = resized(inner, 4);
    if (!op) MPI_Op_create(e.combine, e.type == MPI_UNSIGNED, &op);
    enum kind kind = c->kind;
    int me = m->rank, is_cut = kind == REDUCE_SCATTER || kind == REDUCE_SCATTER_BLOCK, total = is_cut ? 0 : longest;
    int *counts = c->from.counts, first = 0, count = total;
    for (int r = 0; is_cut && r < m->size; total += counts[r++]) {
        counts[r] = length(c, longest, kind == REDUCE_SCATTER ? 'v' : 'e', r, 0);
        if (r == me) first = total, count = counts[r];
    }
    int operands = kind == SCAN ? me + 1 : kind == EXSCAN ? me : kind == REDUCE && me != root ? 0 : m->size;
    c->is_in_place &= kind != REDUCE || me == root;
    c->bytes = (total + 1) * e.extent;
    c->input = memset(malloc(c->bytes), GUARD, c->bytes), c->output = duplicate(c->input, c->bytes);
    char *part = duplicate(c->input, c->bytes);
    for (int i = 0; i < total; i++) e.make((c->is_in_place ? c->output : c->input) + i * e.extent, mix(c->seed, me, i));
    c->before = duplicate(c->output, c->bytes), c->expected = duplicate(c->output, c->bytes);
    for (int r = operands - 1; r >= 0; r--) {
        for (int i = 0; i < count; i++) e.make((r == operands - 1 ? c->expected : part) + i * e.extent, mix(c->seed, r, first + i));
        if (r < operands - 1) e.combine(part, c->expected, &count, &type);
    }
    free(part);
#define BUFFERS c->is_in_place ? MPI_IN_PLACE : c->input, c->output
    switch (kind) {
    case REDUCE: ISSUE(Reduce, Ireduce, m->comm, BUFFERS, count, type, op, root);
    case ALLREDUCE: ISSUE(Allreduce, Iallreduce, m->comm, BUFFERS, count, type, op);
    case REDUCE_SCATTER: ISSUE(Reduce_scatter, Ireduce_scatter, m->comm, BUFFERS, counts, type, op);
    case REDUCE_SCATTER_BLOCK: ISSUE(Reduce_scatter_block, Ireduce_scatter_block, m->comm, BUFFERS, count, type, op);
    case SCAN: ISSUE(Scan, Iscan, m->comm, BUFFERS, count, type, op);
    default: ISSUE(Exscan, Iexscan, m->comm, c->is_in_place ? MPI_IN_PLACE : c->input, me || c->is_in_place ? c->output : NULL, count, type, op);
    }
    if (!e.type) MPI_Type_free(&type);
    if (!e.op) MPI_Op_free(&op);
}

static struct call *begin(struct member *m) {
    struct call *c = calloc(1, sizeof *c);
    c->kind = draw(&m->shared, KINDS), c->form = draw(&m->shared, 3), c->seed = draw(&m->shared, 1 << 30);
    c->is_in_place = draw(&m->shared, 3) == 0, c->request = MPI_REQUEST_NULL;
    int longest = draw(&m->shared, 2 << draw(&m->shared, m->most_bits)), root = draw(&m->shared, m->size);
    if (c->kind >= REDUCE) reduce(m, c, longest, root);
    else if (c->kind != BARRIER) move(m, c, longest, root);
    else if (c->form == BLOCKING) MPI_Barrier(m->comm);
    else if (c->form == NONBLOCKING) MPI_Ibarrier(m->comm, &c->request);
    else INIT(Barrier)(m->comm, MPI_INFO_NULL, &c->request);
    if (c->form == PERSISTENT) c->starts_left = draw(&m->shared, 3), MPI_Start(&c->request);
    return c;
}

static void end(struct member *m, struct call *c) {
    for (;; MPI_Startall(1, &c->request)) {
        for (int tests = draw(&m->own, 3), is_over; tests > 0; tests--) MPI_Test(&c->request, &is_over, MPI_STATUS_IGNORE);
        MPI_Wait(&c->request, MPI_STATUS_IGNORE);
        int is_right = c->bytes == 0 || memcmp(c->output, c->expected, c->bytes) == 0;
        if (!is_right)
            printf("rank %d of %d: kind %d, form %d, in place %d, %zu bytes\n", m->rank, m->size, c->kind, c->form, c->is_in_place, c->bytes);
        CHECK(is_right);
        if (c->starts_left-- == 0) break;
        if (c->bytes) memcpy(c->output, c->before, c->bytes);
    }
    if (c->form == PERSISTENT) MPI_Request_free(&c->request);
    free(c->input), free(c->output), free(c->before), free(c->expected), free(c);
}

/* A grid, whose periodic sides may have 1 or 2 members, or a graph with double edges and loops. */
static void find_neighbours(struct member *m) {
    static const int DISTANCES[DEGREE] = {0, 1, 1, 5};
    int choice = draw(&m->shared, 3), size = m->size, dims[2] = {0}, ones[DEGREE] = {1, 1, 1, 1};
    if (choice == 0 && size > 2) {
        int ends[MOST], edges[2 * MOST];
        for (int r = 0; r < size; r++) ends[r] = 2 * r + 2, edges[2 * r] = (r + size - 1) % size, edges[2 * r + 1] = (r + 1) % size;
        MPI_Graph_create(m->comm, size, ends, edges, 0, &m->near);
        for (m->degree = 0; m->degree < 2; m->degree++)
            m->sources[m->degree] = edges[2 * m->rank + m->degree], m->source_blocks[m->degree] = m->degree ^ 1;
        return;
    }
    m->degree = DEGREE;
    for (int b = 0; b < DEGREE; b++) {
        m->destinations[b] = (m->rank + DISTANCES[b]) % size, m->source_blocks[b] = choice == 1 ? b : b ^ 1;
        m->sources[b] = (m->rank + size - DISTANCES[b] % size) % size;
    }
    if (choice == 1) {
        MPI_Dist_graph_create_adjacent(m->comm, DEGREE, m->sources, ones, DEGREE, m->destinations, ones, MPI_INFO_NULL, 0, &m->near);
        return;
    }
    MPI_Dims_create(size, 2, dims);
    MPI_Cart_create(m->comm, 2, dims, (int[]){draw(&m->shared, 2), 1}, 0, &m->near);
    for (int d = 0; d < 2; d++) MPI_Cart_shift(m->near, d, 1, &m->sources[2 * d], &m->sources[2 * d + 1]);
}

/* Several calls are under way at once, among messages and the making of communicators. */
static void run_program(MPI_Comm comm, int salt, int calls) {
    struct member m = {.comm = comm, .shared = 1000 * atoi(getenv("SEED") ?: "1") + salt};
    struct call *pending[PENDING] = {0};
    MPI_Comm_rank(comm, &m.rank), MPI_Comm_size(comm, &m.size);
    CHECK(m.size <= MOST);
    m.own = m.shared * 977 + m.rank, m.most_bits = m.size <= 4 ? 16 : 12;
    for (int done = 0; done < calls; done += 40) {
        MPI_Comm copy;
        MPI_Request making;
        find_neighbours(&m);
        MPI_Comm_idup(comm, &copy, &making);
        for (int call = 0; call < 40; call++) {
            struct call **slot = &pending[draw(&m.shared, PENDING)];
            if (*slot) end(&m, *slot);
            *slot = begin(&m);
            if (draw(&m.own, 40) == 0) usleep(draw(&m.own, 2000));
            if (draw(&m.shared, 8) == 0) {
                int left = (m.rank + m.size - 1) % m.size, value = m.rank;
                MPI_Sendrecv_replace(&value, 1, MPI_INT, (m.rank + 1) % m.size, call, left, MPI_ANY_TAG, comm, MPI_STATUS_IGNORE);
                CHECK(value == left);
            }
            if (call == 20) MPI_Wait(&making, MPI_STATUS_IGNORE), m.comm = copy;
        }
        for (int slot = 0; slot < PENDING; slot++)
            if (pending[slot]) end(&m, pending[slot]), pending[slot] = NULL;
        MPI_Comm_free(&copy), MPI_Comm_free(&m.near), m.comm = comm;
    }
}

static int calls(void) { return atoi(getenv("CALLS") ?: "600"); }

static void one_thread(void) {
    MPI_Comm some;
    run_program(WORLD, 0, calls());
    MPI_Comm_split(WORLD, rank % 3 == 1, -rank, &some);
    run_program(some, 1, calls() / 3);
    MPI_Comm_free(&some);
}

static MPI_Comm thread_comms[3];

static void *run_in_thread(void *comm) {
    return run_program(*(MPI_Comm *)comm, (MPI_Comm *)comm - thread_comms, calls() / 3), NULL;
}

static void threads(void) {
    pthread_t ids[COUNT(thread_comms)];
    /* Open MPI opens its framework for topologies on first use, without a lock. */
    MPI_Cart_create(WORLD, 1, &ranks, (int[]){0}, 0, thread_comms), MPI_Comm_free(thread_comms);
    for (size_t t = 0; t < COUNT(ids); t++) MPI_Comm_dup(WORLD, &thread_comms[t]);
    for (size_t t = 0; t < COUNT(ids); t++) pthread_create(&ids[t], NULL, run_in_thread, &thread_comms[t]);
    for (size_t t = 0; t < COUNT(ids); t++) pthread_join(ids[t], NULL), MPI_Comm_free(&thread_comms[t]);
}

static const struct test_case CASES[] = {{"one_thread", one_thread, MPI_THREAD_SINGLE}, {"threads", threads, MPI_THREAD_MULTIPLE}};

int main(int argc, char **argv) { return run_cases(argc, argv, CASES, COUNT(CASES)); }
