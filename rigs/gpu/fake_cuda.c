/* A stand-in for libcuda.so.1, enough for Open MPI 5's accelerator/cuda and gpu_cases.c. Touching
 * "device" memory faults; only a copy reaches its bytes, which lie SPAN further on. No IPC.
 *   cc -shared -fPIC -O2 -Wl,-soname,libcuda.so.1 fake_cuda.c -o libcuda.so.1 */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SPAN (16UL << 30) /* device memory, then its bytes, then managed memory */
#define SUCCEEDS(name) int name() { return 0; }
#define REFUSES(name) int name() { return 1; }
#define GIVES(name, type, value) int name(type *answer) { return *answer = (type)(value), 0; }
static char *base;
static atomic_size_t used, copies, strays, queries;
static __thread void *current, *pushed;

__attribute__((constructor)) static void start(void) {
    base = mmap(NULL, 3 * SPAN, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(base + SPAN, 2 * SPAN, PROT_READ | PROT_WRITE);
}
__attribute__((destructor)) static void end(void) {
    if (getenv("FAKE_CUDA_COUNTS") && copies) fprintf(stderr, "%zu copies, %zu of them with no context, %zu queries\n", copies, strays, queries);
}
static size_t area(const void *pointer) { return ((size_t)pointer - (size_t)base) / SPAN; }
static void *bytes_of(void *pointer) { return area(pointer) == 0 ? (char *)pointer + SPAN : pointer; }
static char *take(size_t bytes) { return base + atomic_fetch_add(&used, (bytes + 511) & ~511UL); }

int cuMemAlloc_v2(void **pointer, size_t bytes) { return *pointer = take(bytes), 0; }
int cuMemAllocAsync(void **pointer, size_t bytes) { return *pointer = take(bytes), 0; }
int cuMemAddressReserve(void **pointer, size_t bytes) { return *pointer = take(bytes), 0; }
int cuMemAllocManaged(void **pointer, size_t bytes) { return *pointer = take(bytes) + 2 * SPAN, 0; }
int cuMemAllocHost_v2(void **pointer, size_t bytes) { return !(*pointer = malloc(bytes)); }
int cuMemFreeHost(void *pointer) { return free(pointer), 0; }
int cuMemcpyAsync(void *to, void *from, size_t bytes) {
    copies++;
    strays += !current;
    return memmove(bytes_of(to), bytes_of(from), bytes), 0;
}
int cuCtxSetCurrent(void *context) { return current = context, 0; }
int cuCtxPushCurrent_v2(void *context) { return pushed = current, current = context, 0; }
int cuCtxPopCurrent_v2(void **context) { return *context = current, current = pushed, 0; }
int cuDeviceGetName(char *name) { return strcpy(name, "no GPU: fake_cuda.c"), 0; }
int cuDeviceGetPCIBusId(char *id) { return strcpy(id, "0000:00:00.0"), 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return (void)device, *flags = 0, *active = 1, 0; }

int cuPointerGetAttributes(unsigned count, const int *asked, void **answers, const void *pointer) {
    int managed = area(pointer) == 2, ours = managed || area(pointer) == 0;
    queries++;
    for (unsigned i = 0; i < count; i++) {
        if (asked[i] == 1) *(void **)answers[i] = ours ? base : NULL;
        if (asked[i] == 2) *(int *)answers[i] = ours ? 2 : 0;
        if (asked[i] == 8) *(int *)answers[i] = managed;
    }
    return 0;
}

typedef void *handle;
GIVES(cuCtxGetCurrent, handle, current) GIVES(cuDevicePrimaryCtxRetain, handle, base) GIVES(cuStreamCreate, handle, base)
GIVES(cuEventCreate, handle, base) GIVES(cuCtxGetDevice, int, 0) GIVES(cuDeviceGet, int, 0) GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGetAttribute, int, 0) GIVES(cuDeviceCanAccessPeer, int, 0)
SUCCEEDS(cuInit) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuMemFree_v2) SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuMemCreate) SUCCEEDS(cuMemMap) SUCCEEDS(cuMemSetAccess) SUCCEEDS(cuMemRelease) SUCCEEDS(cuPointerSetAttribute)
REFUSES(cuMemRetainAllocationHandle) REFUSES(cuPointerGetAttribute) REFUSES(cuMemGetAccess) REFUSES(cuMemPoolGetAccess)
REFUSES(cuMemGetAddressRange_v2) REFUSES(cuMemGetAllocationPropertiesFromHandle) REFUSES(cuMemcpy2DAsync_v2)
REFUSES(cuIpcGetMemHandle) REFUSES(cuIpcOpenMemHandle_v2) REFUSES(cuIpcCloseMemHandle)
REFUSES(cuIpcGetEventHandle)

/* Open MPI 4.1 wants these too. */
int cuMemcpy(void *into, void *from, size_t length) { return cuMemcpyAsync(into, from, length); }
int cuStreamWaitEvent(void) { return 0; }
int cuEventSynchronize(void) { return 0; }
int cuIpcOpenEventHandle(void) { return 801; }
int cuIpcOpenMemHandle(void) { return 801; }
