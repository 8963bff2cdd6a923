/* Uses test_export.py's export, and the driver, and nothing else. Its arguments are values of M; N and K are macros. */
#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

int cuInit(unsigned);
int cuDevicePrimaryCtxRetain(void**, int);
int cuCtxPushCurrent_v2(void*);
int cuMemAlloc_v2(void**, size_t);
int cuMemcpyHtoDAsync_v2(void*, const void*, size_t, void*);
int cuMemcpyDtoHAsync_v2(void*, void*, size_t, void*);
int cuStreamSynchronize(void*);

#define EXPECT(value, wanted) expect(value, wanted, __LINE__)

static void expect(double value, double wanted, int line) {
  if (value == wanted) return;
  fprintf(stderr, "line %d: %g, not %g\n", line, value, wanted);
  exit(1);
}

/* From -1 to 1. */
static int small(size_t index, unsigned salt) { return (int)(((unsigned)index + salt) * 2654435761U >> 20) % 3 - 1; }

static void* upload(size_t count, size_t element_bytes, unsigned salt) {
  const uint16_t halves[3] = {0xBC00, 0, 0x3C00};
  void* host = malloc(count * element_bytes);
  void* device = NULL;
  for (size_t i = 0; i < count; ++i) {
    if (element_bytes == 2) ((uint16_t*)host)[i] = halves[small(i, salt) + 1];
    if (element_bytes == 4) ((float*)host)[i] = (float)small(i, salt);
  }
  EXPECT(cuMemAlloc_v2(&device, count * element_bytes), 0);
  EXPECT(cuMemcpyHtoDAsync_v2(device, host, count * element_bytes, NULL), 0);
  EXPECT(cuStreamSynchronize(NULL), 0);
  free(host);
  return device;
}

static float* download(void* device, size_t count) {
  float* host = malloc(count * sizeof(float));
  EXPECT(cuMemcpyDtoHAsync_v2(host, device, count * sizeof(float), NULL), 0);
  EXPECT(cuStreamSynchronize(NULL), 0);
  return host;
}

static void compare(size_t m, void* y, void* sums) {
  float* got = download(y, m * N);
  float* got_sums = download(sums, N);
  for (size_t column = 0; column < N; ++column) {
    int sum = 0;
    for (size_t row = 0; row < m; ++row) {
      int z = small(column, 3);
      for (size_t k = 0; k < K; ++k) z += small(row * K + k, 1) * small(column * K + k, 2);
      const int wanted = small(row * N + column, 4) + (z > 0 ? z : 0) * 3;
      EXPECT(got[row * N + column], wanted);
      sum += wanted;
    }
    EXPECT(got_sums[column], (float)sum * (float)(512.0 / (double)m));
  }
  free(got);
  free(got_sums);
}

static void try_rows(int64_t m) {
  void *a = upload(m * K, 2, 1), *b = upload(K * N, 2, 2), *bias = upload(N, 4, 3), *x = upload(m * N, 4, 4);
  void *y = upload(m * N, 4, 5), *sums = upload(N, 4, 6), *workspace = NULL;
  size_t bytes = 0;
  EXPECT(layer_workspace_bytes(m, &bytes), 0);
  if (bytes > 0) EXPECT(cuMemAlloc_v2(&workspace, bytes), 0);

  EXPECT(layer(LAYER_M_LOW - 1, a, b, bias, x, 2, y, sums, workspace, bytes, NULL), LAYER_ERROR_M);
  EXPECT(layer(LAYER_M_HIGH + 1, a, b, bias, x, 2, y, sums, workspace, bytes, NULL), LAYER_ERROR_M);
  EXPECT(layer(m, a, b, NULL, x, 2, y, sums, workspace, bytes, NULL), LAYER_ERROR_NULL);
  EXPECT(layer(m, (char*)a + 2, b, bias, x, 2, y, sums, workspace, bytes, NULL), LAYER_ERROR_ALIGNMENT);
  EXPECT(layer(m, a, b, bias, x, 2, a, sums, workspace, bytes, NULL), LAYER_ERROR_OVERLAP);
  EXPECT(layer(m, a, b, bias, x, 2, (char*)x + 16, sums, workspace, bytes, NULL), LAYER_ERROR_OVERLAP);
  if (bytes > 0) EXPECT(layer(m, a, b, bias, x, 2, y, sums, workspace, bytes - 1, NULL), LAYER_ERROR_WORKSPACE);

  EXPECT(layer(m, a, b, bias, x, 2, y, sums, workspace, bytes, NULL), 0);
  compare(m, y, sums);
  EXPECT(layer(m, a, b, bias, x, 2, x, sums, workspace, bytes, NULL), 0);
  compare(m, x, sums);
  puts("ok");
}

int main(int argc, char** argv) {
  void* context = NULL;
  EXPECT(cuInit(0), 0);
  EXPECT(cuDevicePrimaryCtxRetain(&context, 0), 0);
  EXPECT(cuCtxPushCurrent_v2(context), 0);
  for (int i = 1; i < argc; ++i) try_rows(strtol(argv[i], NULL, 10));
  return 0;
}
