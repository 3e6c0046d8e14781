// Devices, contexts and errors, and what a test may ask through ctypes.CDLL(None).
#include <dlfcn.h>

#include <cstring>

#include "machine.h"

using namespace simgpu;

namespace {

int not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

extern "C" {

int simgpu_has_context(int device) { return machine().devices[device].has_context; }
int64_t simgpu_busy_ns(int device) { return machine().devices[device].busy; }
int simgpu_synchronisations() { return machine().synchronisations; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) {
  *count = machine().devices.size();
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (size_t(device) >= machine().devices.size()) return fail(cudaErrorInvalidDevice);
  use_device(current_device = device);
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -3;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  strcpy(p->name, "Simulated GPU");
  p->major = 8, p->multiProcessorCount = 108, p->warpSize = 32,
  p->totalGlobalMem = machine().capacity;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024,
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = INT32_MAX, p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsPerMultiProcessor = 2048, p->maxBlocksPerMultiProcessor = 32,
  p->l2CacheSize = 40 << 20;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 48 << 10, p->sharedMemPerBlockOptin = 163 << 10,
  p->sharedMemPerMultiprocessor = 164 << 10;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> known{{cudaDevAttrComputeCapabilityMajor, 8},
                                            {cudaDevAttrMultiProcessorCount, 108},
                                            {cudaDevAttrClockRate, 1'000'000},
                                            {cudaDevAttrMaxGridDimX, INT32_MAX},
                                            {cudaDevAttrMaxThreadsPerMultiProcessor, 2048},
                                            {cudaDevAttrWarpSize, 32},
                                            {cudaDevAttrMaxSharedMemoryPerBlock, 48 << 10},
                                            {cudaDevAttrMaxSharedMemoryPerBlockOptin, 163 << 10}};
  *value = known.contains(attribute) ? known.at(attribute) : 0;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = reinterpret_cast<void*>(not_supported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0, *active = simgpu_has_context(device);
  return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&machine().devices[current_device]);
  return CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "a simulated error";
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device;
  return CUDA_SUCCESS;
}
// The driver numbers attributes as the runtime does.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

}  // extern "C"

SUCCEED(cudaProfilerStart)
SUCCEED(cudaProfilerStop)
SUCCEED(cuCtxSetCurrent)
SUCCEED(cuCtxGetLimit)
SUCCEED(cuCtxSetLimit)
SUCCEED(cuDevicePrimaryCtxRetain)
