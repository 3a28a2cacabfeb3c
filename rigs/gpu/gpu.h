/* The part of CUDA's driver API that gpu_cases.c uses. It is loaded at run time, so
 * mpicc alone builds the cases. GPU_DRIVER names a stand-in for libcuda.so.1. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct { char bytes[64]; } ipc_handle;
struct copy_2d { /* CUDA_MEMCPY2D */
    struct { size_t x, y; int type; const void *host, *device, *array; size_t pitch; } from, to;
    size_t width, height;
};
struct place { int type, id; };
struct mapped_kind { int type, handle_types; struct place place; void *windows; char flags[8]; };
struct access { struct place place; int flags; };
enum { TYPE_UNIFIED = 4, ASK_CONTEXT = 1, ASK_TYPE = 2, ASK_BUFFER_ID = 7, ASK_MANAGED = 8 };

#define DRIVER(F) \
    F(cuInit, "", unsigned) \
    F(cuDeviceGetName, "", char *, int, int) \
    F(cuDevicePrimaryCtxRetain, "", void **, int) \
    F(cuCtxSetCurrent, "", void *) \
    F(cuStreamCreate, "", void **, unsigned) \
    F(cuStreamSynchronize, "", void *) \
    F(cuMemAlloc, "_v2", void **, size_t) \
    F(cuMemAllocManaged, "", void **, size_t, unsigned) \
    F(cuMemAllocAsync, "", void **, size_t, void *) \
    F(cuMemAllocHost, "_v2", void **, size_t) \
    F(cuMemFree, "_v2", void *) \
    F(cuMemFreeHost, "", void *) \
    F(cuMemHostRegister, "_v2", void *, size_t, unsigned) \
    F(cuMemCreate, "", void **, size_t, const struct mapped_kind *, unsigned long long) \
    F(cuMemAddressReserve, "", void **, size_t, size_t, void *, unsigned long long) \
    F(cuMemMap, "", void *, size_t, size_t, void *, unsigned long long) \
    F(cuMemSetAccess, "", void *, size_t, const struct access *, size_t) \
    F(cuMemcpyAsync, "", void *, const void *, size_t, void *) \
    F(cuMemcpy2DAsync, "_v2", const struct copy_2d *, void *) \
    F(cuPointerGetAttributes, "", unsigned, const int *, void **, const void *) \
    F(cuIpcGetMemHandle, "", ipc_handle *, void *) \
    F(cuIpcOpenMemHandle, "_v2", void **, ipc_handle, unsigned) \
    F(cuIpcCloseMemHandle, "", void *)
#define DECLARE(name, version, ...) static int (*name)(__VA_ARGS__);
#define LOAD(name, version, ...) cuda_ok(!(name = dlsym(driver, #name version)), "finding " #name);
#define CUDA(call) cuda_ok(call, #call)
DRIVER(DECLARE)
static void *context, *stream;

static void cuda_ok(int error, const char *what) {
    if (error) fprintf(stderr, "the test's own CUDA call failed with %d: %s\n", error, what), exit(3);
}

/* The stream is non-blocking, so that reading a buffer does not wait for a copy that MPI left running. */
static void start_gpu(void) {
    void *driver = dlopen(getenv("GPU_DRIVER") ?: "libcuda.so.1", RTLD_NOW);
    cuda_ok(!driver, "loading the driver");
    DRIVER(LOAD)
    CUDA(cuInit(0));
    CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    CUDA(cuCtxSetCurrent(context));
    CUDA(cuStreamCreate(&stream, 1));
}

/* Copies between any two kinds of memory, and waits. */
static void copy(void *to, const void *from, size_t bytes) {
    if (bytes) CUDA(cuMemcpyAsync(to, from, bytes, stream));
    CUDA(cuStreamSynchronize(stream));
}
