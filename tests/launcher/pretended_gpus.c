/* Preloaded into tritonserver, this stands in for a CUDA runtime with four GPUs.
   It prints each call that would make a context or take memory on a real one. */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2 };
enum { MEMORY_OFFSET = 288, CAPABILITY_OFFSET = 360 }; /* in CUDA 12's cudaDeviceProp */
static int current;

int cudaGetDeviceCount(int *count) { *count = 4; return SUCCESS; }
int cudaGetDevice(int *device) { *device = current; return SUCCESS; }

int cudaGetDeviceProperties_v2(char *properties, int device) {
  int *capability = (int *)(properties + CAPABILITY_OFFSET);
  capability[0] = 9, capability[1] = 0;
  *(size_t *)(properties + MEMORY_OFFSET) = (size_t)80 << 30;
  return SUCCESS;
}

int cudaSetDevice(int device) {
  dprintf(2, "pretended: context on %d\n", current = device);
  return SUCCESS;
}

int cudaMalloc(void **memory, size_t size) {
  dprintf(2, "pretended: %zu MiB on %d\n", size >> 20, current);
  return (*memory = malloc(size)) ? SUCCESS : OUT_OF_MEMORY;
}

int cudaHostAlloc(void **memory, size_t size, unsigned flags) {
  dprintf(2, "pretended: %zu MiB pinned\n", size >> 20);
  return (*memory = malloc(size)) ? SUCCESS : OUT_OF_MEMORY;
}
