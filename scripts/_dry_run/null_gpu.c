/* The null GPU: a stub of NVIDIA's libraries, on which torch's CUDA build runs with no GPU.
 *
 * Preloaded, it takes the place of CUDA's runtime and driver, NVML, cuBLAS and NCCL. Device memory
 * is host memory that costs nothing until it is written. Kernels do nothing: Python computes their
 * results, and is told through `null_hook` of NCCL's calls and of the host's waits for the device.
 * All that the host asks of the streams is logged, for the model of a step's time.
 *
 * A function declares only the leading arguments that it reads, which the calling conventions of
 * x86-64 and AArch64 allow. Every other function of those libraries becomes a call of
 * `null_unknown`, in a file that build.py writes.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <library_types.h>
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { GPUS = 8, MOST_STREAMS = 512, MOST_REGIONS = 1 << 16, GRANULARITY = 2 << 20 };

/* A function that succeeds, and does nothing else. */
#define DOES_NOTHING(name) \
    int name(void) { return cudaSuccess; }

/* A function that writes `value` through its first argument, and succeeds. */
#define GIVES(name, type, value) \
    int name(type *out) {        \
        *out = (value);          \
        return cudaSuccess;      \
    }

#define SAME_AS(original, name) int name() __attribute__((alias(#original)));

/* Holds the global lock until the block ends. Never call the hook with it: that takes the GIL. */
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex)
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void unlock(int *held) { pthread_mutex_unlock(&mutex); }

static void *new_handle(void) {
    static uintptr_t last = 0x10000;
    return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

/* ---- The interface to stub.py ---- */

/* A vector clock: for each stream, its latest NCCL launch that is known to come earlier, or 0.
 * Streams, events and communicators each have one. Kernels need none, as they end at once. */
struct clock {
    uint32_t latest[MOST_STREAMS];
};

struct communicator {
    int size, rank;
    size_t charged; /* the memory that is allowed for its buffers */
    struct clock clock;
};

/* What the hook is told. `what` names the event, and decides which other fields are set. */
struct call {
    const char *what, *name;
    struct clock *clock;
    struct communicator *communicator;
    const void *source;
    void *target;
    size_t count;
    int dtype, reduction, peer;
};

/* The GPU to pose as. Python fills it in before CUDA starts. */
struct {
    char name[64];
    int major_capability, multiprocessors, shared_memory;
    size_t memory; /* what it shows */
    size_t limit;  /* what it hands out, which may be more */
} null_gpu;
size_t null_used; /* of that memory */

int (*null_hook)(const struct call *); /* returns 0 if all is well */
bool null_computes_all;                /* if so, a kernel that Python skips is an error */
uint32_t null_undelivered;             /* the first launch whose results Python has yet to write */
struct clock null_polled;              /* what the host has seen to be complete, without waiting */
const volatile char *null_is_finished; /* by the number of a launch; another process writes it */

/* Whether this thread is in an operator whose results Python will write. */
static __thread bool in_operator;

bool null_set_in_operator(bool value) {
    bool before = in_operator;
    in_operator = value;
    return before;
}

/* ---- The log of commands ---- */

/* A stream's handle must look like an aligned pointer, and 0, 1 and 2 all name the default one. */
enum { STREAM_SHIFT = 8, ALL_STREAMS = -1, LOG_SIZE = 1 << 20 };
static int number_of(void *stream) { return (uintptr_t)stream >> STREAM_SHIFT; }

/* As `COMMAND` in recording.py, which explains the fields. */
struct command {
    enum { KERNEL, HOST_COPY, NCCL_LAUNCH, RECORD, STREAM_WAIT, HOST_WAIT } kind;
    int stream, dtype, name;
    uintptr_t subject;
    double flops, bytes, host_seconds;
};

struct command null_log[LOG_SIZE]; /* a ring */
size_t null_log_length;            /* counts the overwritten commands too */
size_t null_last_kernel;           /* the length after the latest kernel, which Python may describe */
double null_host_seconds;          /* the script's own CPU time so far, which Python measures */

static void log_command(struct command command) {
    LOCKED;
    command.host_seconds = null_host_seconds;
    null_log[null_log_length++ % LOG_SIZE] = command;
    if (command.kind == KERNEL) null_last_kernel = null_log_length;
}

/* ---- Errors and versions ---- */

static __thread int last_error;

/* Keeps an error for cudaGetLastError, as the runtime does. Other libraries only return theirs. */
static int fail(int error) {
    if (error) last_error = error;
    return error;
}

int Py_IsInitialized(void) __attribute__((weak));

static int tell_python(struct call call) {
    if (null_hook && !Py_IsInitialized()) return cudaSuccess; /* a destructor, at the very end */
    if (!null_hook) {
        fputs("The null GPU serves a dry run's ranks, not processes that they start.\n", stderr);
        return cudaErrorNotSupported;
    }
    return null_hook(&call) ? cudaErrorNotSupported : cudaSuccess;
}

int null_unknown(const char *name) { return tell_python((struct call){"unknown", name}); }

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(int error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorNotReady: return "device not ready";
    default: return "the null GPU cannot do this";
    }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
const char *cublasGetStatusString(int error) { return cudaGetErrorString(cudaErrorNotSupported); }

int cuGetErrorString(int error, const char **out) {
    *out = cudaGetErrorString(error);
    return cudaSuccess;
}

GIVES(cudaDriverGetVersion, int, NULL_CUDA_VERSION)
GIVES(cudaRuntimeGetVersion, int, NULL_CUDA_VERSION)
GIVES(cuDriverGetVersion, int, NULL_CUDA_VERSION)

/* NVRTC, which is real, asks for the driver's private tables, and does without them. */
int cuGetExportTable(const void **table) {
    *table = NULL;
    return cudaErrorNotSupported;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status)
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

/* ---- The devices: eight GPUs, which share one memory ---- */

static __thread int device;
static bool has_context[GPUS];

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return null_gpu.major_capability;
    case cudaDevAttrMultiProcessorCount: return null_gpu.multiprocessors;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return null_gpu.shared_memory - 1024;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return null_gpu.shared_memory;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
    }
}

int cudaDeviceGetAttribute(int *out, int which) {
    *out = attribute(which);
    return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int index) {
    *out = (struct cudaDeviceProp){
        .totalGlobalMem = null_gpu.memory,
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .warpSize = attribute(cudaDevAttrWarpSize),
        .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
        .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
        .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    strcpy(out->name, null_gpu.name);
    /* The ranks of all hosts run on this one, so only the host's number tells their GPUs apart. */
    const char *host = getenv("GROUP_RANK");
    snprintf(out->uuid.bytes, sizeof out->uuid.bytes, "%d:%s", index, host ? host : "0");
    return cudaSuccess;
}

int cudaSetDevice(int index) {
    if (index < 0 || index >= GPUS) return fail(cudaErrorInvalidDevice);
    device = index;
    has_context[index] = true;
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context[index];
    return cudaSuccess;
}

int cuDeviceGet(int *out, int index) {
    *out = index;
    return cudaSuccess;
}

SAME_AS(cudaDeviceGetAttribute, cuDeviceGetAttribute)
GIVES(cudaGetDeviceCount, int, GPUS)
GIVES(cuDeviceGetCount, int, GPUS)
GIVES(cudaGetDevice, int, device)
GIVES(cuCtxGetDevice, int, device)
GIVES(cuCtxGetCurrent, void *, has_context)
GIVES(cuDevicePrimaryCtxRetain, void *, has_context)
GIVES(cudaDeviceCanAccessPeer, int, false)
DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetCurrent)

int cuStreamGetCtx(void *stream, void **out) { return cuCtxGetCurrent(out); }

DOES_NOTHING(cuDevicePrimaryCtxRelease)
DOES_NOTHING(cuLogsRegisterCallback)
DOES_NOTHING(cuLogsUnregisterCallback)

/* Torch counts devices through NVML, and asks it who else uses one that is full. */
int nvmlDeviceGetComputeRunningProcesses(void *gpu, unsigned *count) {
    *count = 0;
    return cudaSuccess;
}

GIVES(nvmlDeviceGetCount_v2, unsigned, GPUS)
DOES_NOTHING(nvmlInit)
DOES_NOTHING(nvmlInit_v2)
DOES_NOTHING(nvmlDeviceGetHandleByPciBusId_v2)

/* ---- Streams and events ---- */

static struct clock streams[MOST_STREAMS];
static int stream_count = 1;

struct clock *null_clock_of(void *stream) { return &streams[number_of(stream)]; }

static void merge(struct clock *into, const struct clock *from) {
    LOCKED;
    for (int i = 0; i < stream_count; i++)
        if (into->latest[i] < from->latest[i]) into->latest[i] = from->latest[i];
}

/* NCCL runs the launches of a communicator in order, even on different streams. */
void null_add_launch(struct clock *stream, struct communicator *communicator, uint32_t number) {
    stream->latest[stream - streams] = number;
    merge(&communicator->clock, stream);
}

void null_log_launch(struct clock *stream, uint32_t number) {
    log_command((struct command){NCCL_LAUNCH, stream - streams, .subject = number});
}

int cudaStreamCreate(void **out) {
    LOCKED;
    if (stream_count == MOST_STREAMS) return fail(cudaErrorMemoryAllocation);
    *out = (void *)((uintptr_t)stream_count++ << STREAM_SHIFT);
    return cudaSuccess;
}

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

/* No stream has a priority, and none is being captured. */
int cudaStreamGetPriority(void *stream, int *out) {
    *out = 0;
    return cudaSuccess;
}

struct event {
    struct clock clock;
    double recorded_at;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Kernels take no time, so this is the host's. */
int cudaEventElapsedTime(float *milliseconds, struct event *start, struct event *end) {
    *milliseconds = 1000 * (end->recorded_at - start->recorded_at);
    return cudaSuccess;
}

int cudaEventDestroy(struct event *event) {
    free(event);
    return cudaSuccess;
}

int cudaEventRecord(struct event *event, void *stream) {
    log_command((struct command){RECORD, number_of(stream), .subject = (uintptr_t)event});
    LOCKED;
    *event = (struct event){*null_clock_of(stream), now()};
    return cudaSuccess;
}

int cudaStreamWaitEvent(void *stream, struct event *event) {
    log_command((struct command){STREAM_WAIT, number_of(stream), .subject = (uintptr_t)event});
    merge(null_clock_of(stream), &event->clock);
    return cudaSuccess;
}

/* Whether all launches before `clock` have finished. Torch's NCCL watchdog polls while it holds a
 * lock, so this must not need the GIL. */
static int query(const struct clock *clock, bool is_recent) {
    for (int i = 0; i < stream_count; i++) {
        uint32_t launch = clock->latest[i];
        bool is_held = is_recent && null_undelivered && launch >= null_undelivered;
        if (launch && (is_held || !null_is_finished[launch])) return cudaErrorNotReady;
    }
    merge(&null_polled, clock);
    return cudaSuccess;
}

/* A poll that succeeds is as good as a wait, and torch polls on its own. So that this does not hide
 * a missing wait, an operation whose result has not been written seems to take a few seconds. */
int cudaEventQuery(struct event *event) {
    enum { SECONDS = 3 };
    return query(&event->clock, now() - event->recorded_at < SECONDS);
}

int cudaStreamQuery(void *stream) { return query(null_clock_of(stream), false); }

static int synchronize(struct clock *clock, int stream, struct event *event) {
    log_command((struct command){HOST_WAIT, stream, .subject = (uintptr_t)event});
    return tell_python((struct call){"synchronize", .clock = clock});
}

int cudaEventSynchronize(struct event *event) { return synchronize(&event->clock, 0, event); }

int cudaStreamSynchronize(void *stream) {
    return synchronize(null_clock_of(stream), number_of(stream), NULL);
}

int cudaDeviceSynchronize(void) {
    struct clock all = {0};
    for (int i = 0; i < stream_count; i++) merge(&all, &streams[i]);
    return synchronize(&all, ALL_STREAMS, NULL);
}

SAME_AS(cudaStreamCreate, cudaStreamCreateWithFlags)
SAME_AS(cudaStreamCreate, cudaStreamCreateWithPriority)
SAME_AS(cudaStreamGetPriority, cudaStreamIsCapturing)
SAME_AS(cudaStreamGetPriority, cudaStreamGetCaptureInfo)
SAME_AS(cudaEventRecord, cudaEventRecordWithFlags)
GIVES(cudaEventCreate, void *, calloc(1, sizeof(struct event)))
SAME_AS(cudaEventCreate, cudaEventCreateWithFlags)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)

/* ---- Memory ---- */

static struct region {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    size_t charged; /* how much of the GPU's memory it takes */
} regions[MOST_REGIONS];
static int region_count;

static int add_region(void **out, struct region region) {
    LOCKED;
    if (null_used + region.charged > null_gpu.limit || region_count == MOST_REGIONS)
        return fail(cudaErrorMemoryAllocation);
    if (!region.start) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        region.start = mmap(NULL, region.size + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (region.start == MAP_FAILED) {
            perror("The null GPU cannot map its memory (see ulimit -v and vm.overcommit_memory)");
            abort(); /* an error code would pass for a full GPU */
        }
        madvise(region.start, region.size, MADV_NOHUGEPAGE);
        madvise(region.start, region.size, MADV_DONTDUMP);
    }
    regions[region_count++] = region;
    null_used += region.charged;
    has_context[device] = true;
    *out = region.start;
    return cudaSuccess;
}

/* Forgets the region at `start`. Returns its size plus the byte that keeps it from being empty. */
static size_t remove_region(void *start) {
    LOCKED;
    for (struct region *region = regions; region < regions + region_count; region++) {
        if (region->start != start) continue;
        size_t size = region->size;
        null_used -= region->charged;
        *region = regions[--region_count];
        return size + 1;
    }
    return 0;
}

int cudaMalloc(void **out, size_t size) {
    if (!null_hook) return fail(null_unknown("cudaMalloc")); /* it says why */
    return add_region(out, (struct region){NULL, size, cudaMemoryTypeDevice, size});
}

int cudaHostAlloc(void **out, size_t size) {
    return add_region(out, (struct region){NULL, size, cudaMemoryTypeHost});
}

int cudaHostRegister(void *start, size_t size) {
    return add_region(&start, (struct region){start, size, cudaMemoryTypeHost});
}

int cudaHostUnregister(void *start) {
    return remove_region(start) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

/* Freeing waits for the device as on a GPU, since NCCL may still have to write there. */
int cudaFree(void *start) {
    if (!start) return cudaSuccess;
    int error = null_undelivered ? cudaDeviceSynchronize() : cudaSuccess;
    munmap(start, remove_region(start));
    return error;
}

int cudaMemGetInfo(size_t *available, size_t *total) {
    *available = null_used < null_gpu.memory ? null_gpu.memory - null_used : 0;
    *total = null_gpu.memory;
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, char *pointer) {
    LOCKED;
    *out = (struct cudaPointerAttributes){.device = device, .devicePointer = pointer};
    for (struct region *region = regions; region < regions + region_count; region++)
        if (region->start <= pointer && pointer < region->start + region->size)
            out->type = region->type;
    return cudaSuccess;
}

/* Triton asks this for each tensor's address on the device, and so refuses the CPU's tensors. */
int cuPointerGetAttribute(void **out, int which, void *pointer) {
    struct cudaPointerAttributes attributes;
    cudaPointerGetAttributes(&attributes, pointer);
    *out = pointer;
    return attributes.type == cudaMemoryTypeUnregistered ? cudaErrorInvalidValue : cudaSuccess;
}

SAME_AS(cudaFree, cudaFreeHost)

/* Expandable segments. Their addresses work from the start, so their pages are only counted. */
int cuMemAddressReserve(void **out, size_t size) {
    return add_region(out, (struct region){NULL, size, cudaMemoryTypeDevice});
}

int cuMemCreate(size_t *handle, size_t size) {
    LOCKED;
    if (null_used + size > null_gpu.limit) return cudaErrorMemoryAllocation;
    null_used += size;
    *handle = size;
    return cudaSuccess;
}

int cuMemRelease(size_t handle) {
    LOCKED;
    null_used -= handle;
    return cudaSuccess;
}

SAME_AS(cudaFree, cuMemAddressFree)
GIVES(cuMemGetAllocationGranularity, size_t, GRANULARITY)
DOES_NOTHING(cuMemMap)
DOES_NOTHING(cuMemUnmap)
DOES_NOTHING(cuMemSetAccess)

/* Unless all values are wanted, larger copies are left out, so that their pages stay untouched. */
enum { LARGEST_COPY = 4 << 20 };

/* Whether to make a copy or a fill. If so, NCCL's results that come before it have been written. */
static bool begin_write(size_t size, void *stream) {
    if (in_operator || (size > LARGEST_COPY && !null_computes_all)) return false;
    if (null_undelivered) tell_python((struct call){"use", .clock = null_clock_of(stream)});
    return true;
}

/* Zeroes memory of the host's, and hands its whole pages back to the system. */
static void discard(char *start, size_t size) {
    size_t page = getpagesize(), head = -(uintptr_t)start % page;
    size_t whole = (size - head) / page * page;
    memset(start, 0, head);
    madvise(start + head, whole, MADV_DONTNEED);
    memset(start + head + whole, 0, size - head - whole);
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int kind, void *stream) {
    if (kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyHostToDevice)
        log_command((struct command){HOST_COPY, number_of(stream), .bytes = size});
    else
        log_command((struct command){KERNEL, number_of(stream), .bytes = 2 * size});
    if (begin_write(size, stream))
        memmove(target, source, size);
    else if (kind == cudaMemcpyDeviceToHost && size <= LARGEST_COPY)
        memset(target, 0, size); /* the operator reads back what no kernel has written */
    else if (kind == cudaMemcpyDeviceToHost && !null_computes_all)
        discard(target, size);
    return cudaSuccess;
}

int cudaMemcpy(void *target, const void *source, size_t size, int kind) {
    cudaMemcpyAsync(target, source, size, kind, NULL);
    return cudaStreamSynchronize(NULL);
}

int cudaMemcpyPeerAsync(void *target, int to, const void *source, int from, size_t size,
                        void *stream) {
    return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

int cudaMemsetAsync(void *target, int value, size_t size, void *stream) {
    log_command((struct command){KERNEL, number_of(stream), .bytes = size});
    if (begin_write(size, stream)) memset(target, value, size);
    return cudaSuccess;
}

/* ---- Kernels ---- */

struct dim {
    unsigned x, y, z;
};

/* How the runtime's and the driver's configurations of a launch both begin. */
struct launch {
    struct dim grid, block;
    size_t shared_memory;
    void *stream;
};

static int run_kernel(void *stream, double flops, cudaDataType dtype) {
    log_command((struct command){KERNEL, number_of(stream), dtype, .flops = flops});
    return null_computes_all && !in_operator ? tell_python((struct call){"kernel"}) : cudaSuccess;
}

static int launch(struct dim grid, void *stream) {
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535)
        return cudaErrorInvalidConfiguration;
    return run_kernel(stream, 0, 0);
}

int cudaLaunchKernel(void *kernel, struct dim grid, struct dim block, void **arguments,
                     size_t shared_memory, void *stream) {
    return fail(launch(grid, stream));
}

int cuLaunchKernelEx(const struct launch *given) { return launch(given->grid, given->stream); }
int cudaLaunchKernelExC(const struct launch *given) { return fail(cuLaunchKernelEx(given)); }

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_memory, void *stream) {
    return launch((struct dim){x, y, z}, stream);
}

SAME_AS(cudaLaunchKernel, __cudaLaunchKernel)

/* nvcc compiles `kernel<<<grid, block, shared, stream>>>` to a push and a pop of these values. */
static __thread struct launch pushed;

int __cudaPushCallConfiguration(struct dim grid, struct dim block, size_t shared, void *stream) {
    pushed = (struct launch){grid, block, shared, stream};
    return cudaSuccess;
}

int __cudaPopCallConfiguration(struct dim *grid, struct dim *block, size_t *shared, void **stream) {
    *grid = pushed.grid;
    *stream = pushed.stream;
    return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
    int version = 10 * null_gpu.major_capability;
    *out = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return cudaSuccess;
}

int cuFuncGetAttribute(int *out, int which) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
    *out = which == MAX_THREADS_PER_BLOCK ? 1024 : which == NUM_REGS ? 32 : 0;
    return cudaSuccess;
}

void *__cudaRegisterFatBinary(void) { return new_handle(); }
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaRegisterFunction)
DOES_NOTHING(__cudaRegisterVar)
GIVES(__cudaGetKernel, void *, new_handle())
GIVES(cuModuleLoad, void *, new_handle())
GIVES(cuModuleLoadData, void *, new_handle())
GIVES(cuModuleLoadDataEx, void *, new_handle())
GIVES(cuModuleGetFunction, void *, new_handle())
DOES_NOTHING(cuModuleUnload)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuTensorMapEncodeTiled)

/* ---- cuBLAS ---- */

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *found) {
    *found = 1;
    return cudaSuccess;
}

size_t cublasLtGetVersion(void) { return NULL_CUBLAS_VERSION; }

struct matrices {
    cudaDataType dtype;
    double elements; /* of one */
    int count;
};

int cublasLtMatrixLayoutCreate(struct matrices **out, int dtype, uint64_t rows, uint64_t columns) {
    *out = malloc(sizeof **out);
    **out = (struct matrices){dtype, (double)rows * columns, 1};
    return cudaSuccess;
}

int cublasLtMatrixLayoutSetAttribute(struct matrices *layout, int which, const int *value) {
    enum { BATCH_COUNT = 5 };
    if (which == BATCH_COUNT) layout->count = *value;
    return cudaSuccess;
}

int cublasLtMatrixLayoutDestroy(struct matrices *layout) {
    free(layout);
    return cudaSuccess;
}

#define OPERAND(name) const void *name##_data, struct matrices *name

/* However they are transposed, the three matrices have m k, k n and m n elements. */
int cublasLtMatmul(void *handle, void *operation, void *alpha, OPERAND(a), OPERAND(b), void *beta,
                   OPERAND(c), OPERAND(d), void *algorithm, void *workspace, size_t workspace_size,
                   void *stream) {
    double terms = sqrt(a->elements * b->elements * d->elements);
    return run_kernel(stream, 2 * terms * d->count, a->dtype);
}

static __thread void *blas_stream; /* torch sets it before each call */

int cublasSetStream_v2(void *handle, void *stream) {
    blas_stream = stream;
    return cudaSuccess;
}

#define SIZES void *handle, int transposes_a, int transposes_b, int m, int n, int k, void *alpha
#define STRIDED(name) void *name, int name##_row_stride, long long name##_stride
#define TYPED(name) void *name, int name##_dtype, int name##_row_stride, long long name##_stride
#define PRODUCTS(count, dtype) run_kernel(blas_stream, 2.0 * m * n * k * count, dtype)

int cublasSgemm_v2(SIZES) { return PRODUCTS(1, CUDA_R_32F); }
int cublasDgemm_v2(SIZES) { return PRODUCTS(1, CUDA_R_64F); }
int cublasGemmEx(SIZES, void *a, int dtype) { return PRODUCTS(1, dtype); }

int cublasSgemmStridedBatched(SIZES, STRIDED(a), STRIDED(b), void *beta, STRIDED(c), int count) {
    return PRODUCTS(count, CUDA_R_32F);
}

int cublasDgemmStridedBatched(SIZES, STRIDED(a), STRIDED(b), void *beta, STRIDED(c), int count) {
    return PRODUCTS(count, CUDA_R_64F);
}

int cublasGemmStridedBatchedEx(SIZES, TYPED(a), TYPED(b), void *beta, TYPED(c), int count) {
    return PRODUCTS(count, a_dtype);
}

/* The time of a product with a vector is that of its bytes. */
static int run_vector_kernel(void) { return run_kernel(blas_stream, 0, 0); }

SAME_AS(run_vector_kernel, cublasSgemv_v2)
SAME_AS(run_vector_kernel, cublasDgemv_v2)
SAME_AS(run_vector_kernel, cublasSdot_v2)
SAME_AS(run_vector_kernel, cublasDdot_v2)
SAME_AS(run_vector_kernel, cublasDotEx)
GIVES(cublasCreate_v2, void *, new_handle())
GIVES(cublasLtCreate, void *, new_handle())
GIVES(cublasLtMatmulDescCreate, void *, new_handle())
GIVES(cublasLtMatmulPreferenceCreate, void *, new_handle())
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasSetPointerMode_v2)

/* ---- NCCL: nccl.py does the work ---- */

struct unique_id {
    char bytes[128];
};

int ncclCommInitRankScalable(struct communicator **out, int size, int rank) {
    *out = calloc(1, sizeof **out);
    (*out)->size = size;
    (*out)->rank = rank;
    return tell_python((struct call){"connect", .communicator = *out});
}

int ncclCommInitRank(struct communicator **out, int size, struct unique_id id, int rank) {
    return ncclCommInitRankScalable(out, size, rank);
}

/* Python fills in the new communicator, since only it knows which other ranks have this colour. */
int ncclCommSplit(struct communicator *parent, int colour, int key, struct communicator **out) {
    *out = colour < 0 ? NULL : calloc(1, sizeof **out);
    return tell_python((struct call){"split", .communicator = parent, .target = *out});
}

int ncclCommCount(struct communicator *communicator, int *out) {
    *out = communicator->size;
    return cudaSuccess;
}

int ncclCommUserRank(struct communicator *communicator, int *out) {
    *out = communicator->rank;
    return cudaSuccess;
}

int ncclCommGetAsyncError(struct communicator *communicator, int *out) {
    *out = 0;
    return cudaSuccess;
}

/* Takes memory for a communicator's buffers. Returns how many bytes are lacking, if it cannot. */
size_t null_charge(struct communicator *communicator, size_t size) {
    LOCKED;
    if (null_used + size > null_gpu.limit) return null_used + size - null_gpu.limit;
    null_used += size;
    communicator->charged += size;
    return 0;
}

int ncclCommDestroy(struct communicator *communicator) {
    LOCKED;
    null_used -= communicator->charged;
    communicator->charged = 0;
    return cudaSuccess;
}

const char *ncclGetErrorString(void) { return cudaGetErrorString(cudaErrorNotSupported); }
const char *ncclGetLastError(void) { return ""; }
int ncclGroupStart(void) { return tell_python((struct call){"group_start"}); }
int ncclGroupEnd(void) { return tell_python((struct call){"group_end"}); }

SAME_AS(ncclCommInitRank, ncclCommInitRankConfig)
SAME_AS(ncclCommDestroy, ncclCommAbort)
SAME_AS(cudaMalloc, ncclMemAlloc)
SAME_AS(cudaFree, ncclMemFree)
GIVES(ncclGetVersion, int, NULL_NCCL_VERSION)
GIVES(ncclGetUniqueId, struct unique_id, (struct unique_id){"null"})
DOES_NOTHING(ncclCommFinalize)

/* Makes a reduction that scales its terms before summing. Python numbers it through `target`. */
int ncclRedOpCreatePreMulSum(int *out, void *factor, int dtype) {
    struct call call = {"scaled_sum", .source = factor, .target = out, .dtype = dtype};
    return tell_python(call);
}

DOES_NOTHING(ncclRedOpDestroy)

static int post(struct call call, struct communicator *communicator, void *stream) {
    call.communicator = communicator;
    call.clock = null_clock_of(stream);
    merge(call.clock, &communicator->clock);
    return tell_python(call);
}

#define BUFFERS const void *source, void *target, size_t count, int dtype
#define PLACE struct communicator *communicator, void *stream
#define POST(operation, ...)                                                             \
    post((struct call){"post", operation, .count = count, .dtype = dtype, __VA_ARGS__}, \
         communicator, stream)

int ncclAllReduce(BUFFERS, int reduction, PLACE) {
    return POST("all_reduce", .source = source, .target = target, .reduction = reduction);
}

int ncclReduceScatter(BUFFERS, int reduction, PLACE) {
    return POST("reduce_scatter", .source = source, .target = target, .reduction = reduction);
}

int ncclReduce(BUFFERS, int reduction, int root, PLACE) {
    return POST("reduce", .source = source, .target = target, .reduction = reduction, .peer = root);
}

int ncclAllGather(BUFFERS, PLACE) { return POST("all_gather", .source = source, .target = target); }
int ncclAlltoAll(BUFFERS, PLACE) { return POST("all_to_all", .source = source, .target = target); }

int ncclGather(BUFFERS, int root, PLACE) {
    return POST("gather", .source = source, .target = target, .peer = root);
}

int ncclScatter(BUFFERS, int root, PLACE) {
    return POST("scatter", .source = source, .target = target, .peer = root);
}

int ncclBroadcast(BUFFERS, int root, PLACE) {
    return POST("broadcast", .source = source, .target = target, .peer = root);
}

int ncclBcast(void *buffer, size_t count, int dtype, int root, PLACE) {
    return ncclBroadcast(buffer, buffer, count, dtype, root, communicator, stream);
}

int ncclSend(const void *source, size_t count, int dtype, int peer, PLACE) {
    return POST("send", .source = source, .peer = peer);
}

int ncclRecv(void *target, size_t count, int dtype, int peer, PLACE) {
    return POST("recv", .target = target, .peer = peer);
}
