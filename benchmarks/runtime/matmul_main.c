/* Prints the microseconds of a launch, and how many elements of the products are wrong. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "matmul.h"

#define CHECK(call) do { CUresult status = (call); if (status) { fprintf(stderr, "%s: %d\n", #call, status); exit(1); } } while (0)
enum { M = 256, N = 384, K = 192, TILE = 128, LAUNCHES = 200 };

static uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits >> 16; /* Exact for these small integers. */
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static CUdeviceptr random_matrix(int *values, int count) {
    static uint16_t bits[N * N];
    CUdeviceptr matrix;
    for (int i = 0; i < count; i++) bits[i] = to_bf16(values[i] = rand() % 3 - 1);
    CHECK(cuMemAlloc(&matrix, 2 * count));
    CHECK(cuMemcpyHtoD(matrix, bits, 2 * count));
    return matrix;
}

int main(void) {
    static int a[M * K], b[K * N], noise[M * N];
    static uint16_t product[M * N];
    CUdevice device;
    CUcontext context;
    matmul_kernel kernel;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(matmul_load(&kernel));
    const CUdeviceptr left = random_matrix(a, M * K), right = random_matrix(b, K * N);

    int wrong = 0;
    double start = 0, end = 0;
    for (int rows = TILE; rows <= M; rows += TILE) { /* An odd grid and an even one take different variants. */
        const CUdeviceptr out = random_matrix(noise, M * N);
        start = seconds();
        for (int i = 0; i < LAUNCHES; i++)
            CHECK(matmul_launch(&kernel, NULL, rows / TILE * N / TILE, 1, 1, left, right, out, rows, N, K, K, 1, N, 1, N, 1));
        end = seconds();
        CHECK(cuMemcpyDtoH(product, out, sizeof product));
        for (int i = 0; i < M * N; i++) {
            int sum = 0;
            for (int k = 0; k < K; k++) sum += a[i / N * K + k] * b[k * N + i % N];
            wrong += product[i] != to_bf16(i / N < rows ? sum : noise[i]);
        }
    }
    CHECK(matmul_unload(&kernel));
    printf("%f %d\n", (end - start) / LAUNCHES * 1e6, wrong);
    return 0;
}
