/* A CUDA GPU as a library's device. It finds the driver when it first runs, so nothing of CUDA is needed to link. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

enum { WRITE = -1, READ = -2 }; /* as in cuda.py; any other request is a kernel's number */
enum { BLOCK = 256 };
static const uint32_t NONE = UINT32_MAX;

extern const char device_code[], kernel_names[], kernel_names_end[];

/* The driver's functions, as CUDA 12.0 declares them. All give 0 for success. */
#define DRIVER_FUNCTIONS(F)                                               \
    F(cuInit, unsigned)                                                   \
    F(cuGetErrorName, int, const char **)                                 \
    F(cuStreamGetCtx, void *, void **)                                    \
    F(cuStreamSynchronize, void *)                                        \
    F(cuCtxGetId, void *, unsigned long long *)                           \
    F(cuCtxPushCurrent, void *)                                           \
    F(cuCtxPopCurrent, void **)                                           \
    F(cuModuleLoadData, void **, const void *)                            \
    F(cuModuleGetFunction, void **, void *, const char *)                 \
    F(cuModuleUnload, void *)                                             \
    F(cuMemAlloc, uint64_t *, size_t)                                     \
    F(cuMemFree, uint64_t)                                                \
    F(cuMemcpyHtoDAsync, uint64_t, const void *, size_t, void *)          \
    F(cuMemcpyDtoHAsync, void *, uint64_t, size_t, void *)                \
    F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE)

/* What one context holds of this library, until the context ends. */
typedef struct Loaded {
    struct Loaded *next;
    unsigned long long id;
    void *context, *module;
    uint64_t constants;
    void *kernels[];
} Loaded;

typedef struct {
    Runtime runtime; /* first, so that a service can find the rest */
    const Loaded *loaded;
    void *stream;
    uint32_t launches, reporter, lowest_failed;
    int code;
} Run;

const int device_alignment = 16;
static int has_driver;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Loaded *all_loaded;

void device_open(void) {}
void device_set_threads(int32_t count) { (void)count; }

static void find_driver(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*find)(const char *, void **, int, uint64_t, int *) = driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
#define FIND(name, ...) && !find(#name, (void **)&name, 12000, 0, NULL) && name
    has_driver = find DRIVER_FUNCTIONS(FIND) && !cuInit(0);
}

static ix_status failed(int code, ix_error *error) {
    const char *name;
    if (cuGetErrorName(code, &name)) name = "an unknown error";
    return fail(error, IX_BAD_MACHINE, "DeviceError", "A CUDA call failed with %s.", name);
}

static int load(Loaded *into, void *stream) {
    size_t bytes = (size_t)(constant_bytes_end - constant_bytes);
    int code = cuModuleLoadData(&into->module, device_code), number = 0;
    if (code) return code;
    for (const char *name = kernel_names; !code && name < kernel_names_end; name += strlen(name) + 1) {
        code = cuModuleGetFunction(&into->kernels[number++], into->module, name);
    }
    if (!code && bytes) code = cuMemAlloc(&into->constants, bytes);
    if (!code && bytes) code = cuMemcpyHtoDAsync(into->constants, constant_bytes, bytes, stream);
    if (!code && bytes) code = cuStreamSynchronize(stream); /* other streams will read them */
    if (code && into->constants) cuMemFree(into->constants);
    if (code) cuModuleUnload(into->module);
    return code;
}

/* For the stream's context. Only the first call there loads anything. */
static int find_loaded(void *stream, const Loaded **found) {
    enum { OUT_OF_MEMORY = 2 };
    void *context;
    unsigned long long id;
    int code = cuStreamGetCtx(stream, &context);
    if (code || (code = cuCtxGetId(context, &id))) return code;
    pthread_mutex_lock(&lock);
    Loaded *loaded = all_loaded;
    while (loaded && loaded->id != id) loaded = loaded->next;
    if (!loaded && !(code = cuCtxPushCurrent(context))) {
        loaded = calloc(1, sizeof *loaded + (size_t)(kernel_names_end - kernel_names) * sizeof(void *));
        code = loaded ? load(loaded, stream) : OUT_OF_MEMORY;
        if (code) free(loaded);
        else loaded->next = all_loaded, loaded->id = id, loaded->context = context, all_loaded = loaded;
        cuCtxPopCurrent(&context);
    }
    pthread_mutex_unlock(&lock);
    *found = code ? NULL : loaded;
    return code;
}

ix_status device_begin(const ix_workspace *workspace, const char **constants, ix_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_driver);
    if (!has_driver) {
        return fail(error, IX_BAD_MACHINE, "DeviceError", "No CUDA device can be used. It takes an NVIDIA GPU and its driver.");
    }
    const Loaded *loaded;
    int code = find_loaded(workspace->stream, &loaded);
    if (code) return failed(code, error);
    *constants = (const char *)loaded->constants;
    return IX_OK;
}

/* `words` holds the number of addresses, and then the kernel's parameter. */
static int launch(Run *run, int64_t *words, int64_t number) {
    enum { INVALID_VALUE = 1 };
    int64_t *header = words + 1 + words[0], threads = *header;
    if (threads <= 0) return 0;
    if (threads > (int64_t)INT32_MAX * BLOCK) return INVALID_VALUE;
    uint32_t filled[] = {(uint32_t)(threads >> 32), (uint32_t)threads, run->launches++, run->reporter};
    memcpy(header, filled, sizeof filled);
    void *parameters[] = {words + 1};
    unsigned blocks = (unsigned)((threads + BLOCK - 1) / BLOCK);
    return cuLaunchKernel(run->loaded->kernels[number], blocks, 1, 1, BLOCK, 1, 1, 0, run->stream, parameters, NULL);
}

/* `words` holds the addresses of the status and of a size, either of which may be 0, and where the size goes. */
static int read_back(Run *run, const int64_t *words) {
    struct __attribute__((packed)) {
        uint32_t dispatch, thread, site;
        int64_t first, second;
    } status = {.dispatch = NONE};
    int code = words[0] ? cuMemcpyDtoHAsync(&status, (uint64_t)words[0], sizeof status, run->stream) : 0;
    if (!code && words[1]) code = cuMemcpyDtoHAsync((void *)words[2], (uint64_t)words[1], sizeof(int64_t), run->stream);
    int waited = cuStreamSynchronize(run->stream);
    if ((run->code = code ? code : waited)) return STATUS_RAISED;
    if (status.dispatch == NONE) return STATUS_OK;
    run->runtime.failure = (Failure){status.site, status.first, status.second};
    run->lowest_failed = status.thread;
    return STATUS_CHECK_FAILED;
}

/* `words` holds the target, the source, the bytes, and whether the source may be gone before the stream gets there. */
static int write_bytes(Run *run, const int64_t *words) {
    int code = words[2] ? cuMemcpyHtoDAsync((uint64_t)words[0], (const void *)words[1], (size_t)words[2], run->stream) : 0;
    return !code && words[3] ? cuStreamSynchronize(run->stream) : code;
}

static int serve(Runtime *runtime, const int64_t *words, int64_t request) {
    Run *run = (Run *)runtime;
    if (request == READ) return read_back(run, words);
    run->code = request == WRITE ? write_bytes(run, words) : launch(run, (int64_t *)words, request);
    return run->code ? STATUS_RAISED : STATUS_OK;
}

int device_run(const Entry *entry, Runtime *memory, int64_t *frame, const ix_workspace *workspace, ix_error *error) {
    Run run = {.runtime = *memory, .stream = workspace->stream, .reporter = NONE};
    run.runtime.call = serve;
    int code = find_loaded(run.stream, &run.loaded);
    if (code || (code = cuCtxPushCurrent(run.loaded->context))) return failed(code, error), STATUS_RAISED;
    int status = entry->run(&run.runtime, frame);
    if (status == STATUS_CHECK_FAILED && entry == &program.checks) { /* any thread may have been the first to report */
        run.launches = 0, run.reporter = run.lowest_failed;
        if (entry->run(&run.runtime, frame) == STATUS_RAISED) status = STATUS_RAISED;
    }
    void *popped;
    cuCtxPopCurrent(&popped);
    memory->failure = run.runtime.failure;
    if (status == STATUS_RAISED) failed(run.code, error);
    return status;
}
