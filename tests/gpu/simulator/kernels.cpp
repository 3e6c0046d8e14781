// Launches of kernels, through the runtime as torch's are, and through the driver as Triton's are.
#include <cstring>

#include "machine.h"

using namespace simgpu;

namespace {

Ns duration_of(dim3 grid, dim3 block) {
  return 2'000 + Ns(grid.x) * grid.y * grid.z * block.x * block.y * block.z / 25;
}

thread_local struct {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
} configuration;

std::map<const void*, const char*>& kernel_names() {
  static auto* names = new std::map<const void*, const char*>;
  return *names;
}

cudaError_t launch(const void* function, dim3 grid, dim3 block, void** arguments,
                   cudaStream_t stream) {
  CALL(cudaLaunchKernel_v7000);
  const auto known = kernel_names().find(function);
  const char* name = known == kernel_names().end() ? "kernel" : known->second;
  // `torch.cuda._sleep(n)` takes n nanoseconds, so that a test can plant a cost.
  const Ns duration =
      strstr(name, "spin_kernel") ? *static_cast<int64_t*>(arguments[0]) : duration_of(grid, block);
  enqueue(call, stream, {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, name, duration});
  return cudaSuccess;
}

}  // namespace

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const char* function, char*, const char* name) {
  kernel_names()[function] = name;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared,
  *stream = configuration.stream;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** a, size_t,
                               cudaStream_t s) {
  return launch(f, grid, block, a, s);
}
cudaError_t cudaLaunchKernel(const void* f, dim3 grid, dim3 block, void** a, size_t,
                             cudaStream_t s) {
  return launch(f, grid, block, a, s);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* c, const void* f, void** a) {
  return launch(f, c->gridDim, c->blockDim, a, c->stream);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024, attributes->ptxVersion = attributes->binaryVersion = 80;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 4;
  return cudaSuccess;
}

// A loaded function's handle is its name.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(strdup(name));
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned, CUstream stream, void**,
                        void**) {
  CALL(cudaLaunchKernel_v7000);
  const Ns duration = duration_of({x, y, z}, {block_x, block_y, block_z});
  enqueue(
      call, stream,
      {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, reinterpret_cast<const char*>(function), duration});
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments,
                          void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, 0, c->hStream, arguments, extra);
}

}  // extern "C"

SUCCEED(__cudaRegisterFatBinaryEnd)
SUCCEED(__cudaRegisterVar)
SUCCEED(__cudaUnregisterFatBinary)
SUCCEED(cudaFuncSetAttribute)
SUCCEED(cuFuncSetAttribute)
SUCCEED(cuFuncSetCacheConfig)
SUCCEED(cuModuleLoad)
SUCCEED(cuModuleLoadData)
SUCCEED(cuModuleUnload)
