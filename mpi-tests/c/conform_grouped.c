/* The cases of rigs/conform.c in four jobs instead of fourteen, as launching takes most of the time. */
#define main main_of_single_cases
#include "../../rigs/conform.c"
#undef main

static int needs_its_own_job(const struct test_case *c) {
    return c->thread_level != MPI_THREAD_SINGLE || c->run == flood_stays_bounded || c->run == over_4_gib;
}

static void the_rest(void) {
    for (const struct test_case *c = CASES; c < CASES + COUNT(CASES); c++) {
        if (needs_its_own_job(c)) continue;
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
        MPI_Barrier(WORLD);
        c->run();
    }
}

int main(int argc, char **argv) {
    struct test_case jobs[COUNT(CASES) + 1] = {CASE(the_rest)};
    size_t count = 1;
    for (const struct test_case *c = CASES; c < CASES + COUNT(CASES); c++)
        if (needs_its_own_job(c)) jobs[count++] = *c;
    return run_cases(argc, argv, jobs, count);
}
