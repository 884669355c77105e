/* Launches the kernel `saxpy` of docs/bundles.md through the CUDA driver API, with no Python.
 *
 *     cc launch_saxpy.c -I/usr/local/cuda/include -lcuda -o launch_saxpy
 *     ./launch_saxpy ops.oxk saxpy/0/sm_80/general.ptx
 */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char magic[8];
    uint32_t version, size;
    unsigned char sha256[32];
} Header;

typedef struct {
    uint32_t claimed;
    uint64_t record;
    int64_t grid_barrier[2];
} FaultFlag;

typedef struct {
    uint32_t ready, site;
    uint64_t key;
    uint32_t block[3], thread[3];
    uint64_t values[8];
} Record;

static void require(int condition, const char *problem) {
    if (condition) return;
    fprintf(stderr, "launch_saxpy: %s\n", problem);
    exit(1);
}

static void check(CUresult status) {
    const char *name = "the driver failed";
    if (status != CUDA_SUCCESS) cuGetErrorName(status, &name);
    require(status == CUDA_SUCCESS, name);
}

/* A section's content, with the zero byte after it that PTX needs. The checksum is not read. */
static char *read_section(const char *path, const char *wanted) {
    FILE *file = fopen(path, "rb");
    require(file != NULL, "cannot open the bundle");
    Header header;
    require(fread(&header, sizeof header, 1, file) == 1, "the bundle is truncated");
    require(!memcmp(header.magic, "\x89OXK\r\n\x1a\n", 8), "not an Oxide bundle");
    require(header.version == 1 || header.version == 2, "the bundle is of an unknown version");
    for (;;) {
        uint32_t sizes[2]; /* of the name, and of the content */
        require(fread(sizes, sizeof sizes, 1, file) == 1, "the bundle has no such section");
        size_t size = (size_t)sizes[0] + sizes[1];
        require(size < header.size, "the bundle is damaged");
        char *section = calloc(size + 1, 1);
        require(section != NULL, "out of memory");
        require(fread(section, 1, size, file) == size, "the bundle is truncated");
        if (sizes[0] == strlen(wanted) && !memcmp(section, wanted, sizes[0])) {
            fclose(file);
            return memmove(section, section + sizes[0], (size_t)sizes[1] + 1);
        }
        free(section);
    }
}

enum { N = 1000, BLOCK = 256 };

static void launch(CUfunction saxpy, CUdeviceptr flag, float a, CUdeviceptr x, int64_t x_length,
                   CUdeviceptr y, int64_t y_length) {
    int64_t stride = sizeof(float);
    void *slots[] = {&flag, &a, &x, &x_length, &stride, &y, &y_length, &stride};
    unsigned blocks = (unsigned)((y_length + BLOCK - 1) / BLOCK);
    check(cuLaunchKernel(saxpy, blocks, 1, 1, BLOCK, 1, 1, 0, NULL, slots, NULL));
    check(cuStreamSynchronize(NULL));
}

int main(int count, char **arguments) {
    require(count == 3, "give a bundle, and the name of saxpy's general code in it");
    char *code = read_section(arguments[1], arguments[2]);

    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction saxpy;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));
    check(cuCtxSetCurrent(context));
    check(cuModuleLoadData(&module, code));
    check(cuModuleGetFunction(&saxpy, module, "oxide_saxpy"));
    free(code);

    /* A failing thread sets the flag, in device memory, and fills the record, in host memory. */
    void *pinned;
    CUdeviceptr mapped, flag;
    check(cuMemHostAlloc(&pinned, sizeof(Record), CU_MEMHOSTALLOC_DEVICEMAP));
    Record *record = memset(pinned, 0, sizeof(Record));
    check(cuMemHostGetDevicePointer(&mapped, pinned, 0));
    FaultFlag clear = {.record = mapped};
    check(cuMemAlloc(&flag, sizeof clear));
    check(cuMemcpyHtoD(flag, &clear, sizeof clear));

    float values[N];
    for (int i = 0; i < N; i++) values[i] = (float)i;
    CUdeviceptr x, y;
    check(cuMemAlloc(&x, sizeof values));
    check(cuMemAlloc(&y, sizeof values));
    check(cuMemcpyHtoD(x, values, sizeof values));
    check(cuMemcpyHtoD(y, values, sizeof values));

    launch(saxpy, flag, 2.0f, x, N, y, N);
    require(!record->ready, "the kernel failed");
    check(cuMemcpyDtoH(values, y, sizeof values));
    for (int i = 0; i < N; i++) require(values[i] == 3.0f * i, "the result is wrong");
    printf("y[%d] = %g\n", N - 1, values[N - 1]);

    /* With `x` too short, the last thread fails. The manifest has the message of each site. */
    launch(saxpy, flag, 2.0f, x, N - 1, y, N);
    require(record->ready, "the kernel did not fail");
    printf("block %u, thread %u: index %lld, length %lld\n", record->block[0], record->thread[0],
           (long long)record->values[0], (long long)record->values[1]);
    return 0;
}
