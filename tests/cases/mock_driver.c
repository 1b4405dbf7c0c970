// Stands in for libcuda.so.1. MOCK_CUDA_VERSION is its version, and each pair of digits in
// MOCK_GPUS is the compute capability of one GPU.
#include <stdlib.h>
#include <string.h>

enum { kSuccess = 0, kInvalidValue = 1, kNoDevice = 100 };

int cuDriverGetVersion(int* version) {
  if (!getenv("MOCK_CUDA_VERSION")) abort();
  *version = atoi(getenv("MOCK_CUDA_VERSION"));
  return kSuccess;
}

int cuInit(unsigned flags) { return strlen(getenv("MOCK_GPUS")) ? kSuccess : kNoDevice; }

int cuDeviceGetCount(int* count) {
  *count = strlen(getenv("MOCK_GPUS")) / 2;
  return kSuccess;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute != 75 && attribute != 76) return kInvalidValue;
  *value = getenv("MOCK_GPUS")[2 * device + attribute - 75] - '0';
  return kSuccess;
}
