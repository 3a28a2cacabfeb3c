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

/* Loading UCX overwrites whichever memory hooks are in place. */
static void fresh_after_ucx_loads(void) {
    cached_and_fresh();
    CHECK(!dlopen("libucs.so.0", RTLD_NOW | RTLD_NOLOAD));
    CHECK(dlopen("libucs.so.0", RTLD_NOW));
    new_pages_at_old_addresses();
}

int main(int argc, char **argv) {
    struct test_case jobs[] = {CASE(cached_and_fresh), CASE(fresh_after_ucx_loads)};
    return run_cases(argc, argv, jobs, COUNT(jobs));
}
