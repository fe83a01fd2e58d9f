/* As much of libcuda as Triton needs to load a kernel and launch it. Nothing runs. */

#include <stdint.h>

int launches;

int cuLaunchKernelEx() { launches++; return 0; }
int cuPointerGetAttribute(uint64_t *result, int attribute, uint64_t pointer) { *result = pointer; return 0; }
int cuCtxGetCurrent(void **context) { *context = &launches; return 0; }
int cuModuleLoadData(void **module) { *module = &launches; return 0; }
int cuModuleGetFunction(void **function) { *function = &launches; return 0; }

/* Sizes of shared memory, as on the smallest of the GPUs. */
int cuDeviceGetAttribute(int *value) { *value = 99 * 1024; return 0; }

/* Attribute 0 is the most threads that a block may have. */
int cuFuncGetAttribute(int *value, int attribute) { *value = attribute == 0 ? 1024 : 0; return 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDeviceGetCount)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuStreamIsCapturing)
