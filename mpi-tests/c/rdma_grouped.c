/* The cases of rigs/rdma.c in few jobs, as a launch in the emulator takes many seconds. */
#define main main_of_single_cases
#include "../../rigs/rdma.c"
#undef main
#include <dlfcn.h>
#include <malloc.h>

/* The C library maps and unmaps a block this large without going through its own symbols. */
static void freed_and_allocated_again(void) {
    mallopt(M_MMAP_THRESHOLD, 128 * KiB);
    for (int round = 0; round < 3; round++) {
        unsigned char *data = SENDER ? patterned(MiB, round) : guarded(MiB);
        transfer(data, MiB, round);
        free(data);
    }
}

static void new_pages_at_old_addresses(void) {
    remapped_send();
    munmap((void *)0x200000000000, MiB);
    remapped_receive();
    munmap((void *)0x200000000000, MiB);
    freed_and_allocated_again();
}

static void cached_and_fresh(void) {
    registrations_are_reused();
    CHECK(registrations > 0);
    new_pages_at_old_addresses();
}

/* No adapter registers a file's read-only pages for writing, and some refuse its writable ones. */
static void mapped_from_a_file(void) {
    FILE *file = tmpfile();
    unsigned char *data = SENDER ? patterned(MiB, 5) : guarded(MiB);
    CHECK(file && fwrite(data, 1, MiB, file) == MiB && fflush(file) == 0);
    free(data);
    data = mmap(NULL, MiB, SENDER ? PROT_READ : PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file), 0);
    CHECK(data != MAP_FAILED);
    transfer(data, MiB, 5);
    munmap(data, MiB), fclose(file);
}

/* The limit on locked memory cannot be raised again, so that case comes last. */
static void every_buffer(void) {
    cached_and_fresh();
    read_only_send();
    mapped_from_a_file();
    little_lockable_memory();
}

/* For a ulimit -l of 8 MiB. The buffers together are more than that, and the last one alone is. */
static void under_a_low_limit(void) {
    for (int round = 0; round < 13; round++) {
        size_t bytes = round < 12 ? MiB : 9 * MiB;
        transfer(SENDER ? patterned(bytes, round) : guarded(bytes), bytes, round);
    }
}

/* Loading UCX overwrites whichever memory hooks are in place. */
static void fresh_after_ucx_loads(void) {
    cached_and_fresh();
    CHECK(!dlopen("libucs.so.0", RTLD_NOW | RTLD_NOLOAD));
    CHECK(dlopen("libucs.so.0", RTLD_NOW));
    new_pages_at_old_addresses();
}

int main(int argc, char **argv) {
    struct test_case jobs[] = {CASE(every_buffer), CASE(under_a_low_limit), CASE(fresh_after_ucx_loads)};
    return run_cases(argc, argv, jobs, COUNT(jobs));
}
