// Allocations and copies.
#include <sys/mman.h>

#include <cstring>

#include "machine.h"

using namespace simgpu;

namespace {

// Each one's device and size.
std::map<void*, std::pair<int, size_t>>& blocks() {
  static auto* all = new std::map<void*, std::pair<int, size_t>>;
  return *all;
}

size_t& highest_use(int device) {
  static auto* all = new std::vector<size_t>(machine().devices.size());
  return (*all)[device];
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** block, size_t bytes) {
  CALL(cudaMalloc_v3020);
  LOCKED;
  if (use_device().used + bytes > machine().capacity) return fail(cudaErrorMemoryAllocation);
  *block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0);
  use_device().used += bytes;
  highest_use(current_device) = std::max(highest_use(current_device), use_device().used);
  blocks()[*block] = {current_device, bytes};
  return cudaSuccess;
}
cudaError_t cudaFree(void* block) {
  CALL(cudaFree_v3020);
  LOCKED;
  if (auto found = blocks().extract(block)) {
    machine().devices[found.mapped().first].used -= found.mapped().second;
    munmap(block, found.mapped().second);
  }
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = machine().capacity, *free = *total - use_device().used;
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned) {
  *block = malloc(bytes);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* block) {
  free(block);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  *attributes = {};
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  CALL(cudaMemcpyAsync_v3020);
  if (bytes <= kCopiedBytes) memmove(to, from, bytes);
  const auto copy = kind == cudaMemcpyHostToDevice   ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                    : kind == cudaMemcpyDeviceToHost ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                                     : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
  const Ns duration = 2'000 + bytes / (copy == CUPTI_ACTIVITY_MEMCPY_KIND_DTOD ? 700 : 20);
  enqueue(call, stream, {CUPTI_ACTIVITY_KIND_MEMCPY, nullptr, duration, bytes, copy});
  return cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  CALL(cudaMemsetAsync_v3020);
  if (bytes <= kCopiedBytes) memset(to, value, bytes);
  enqueue(call, stream, {CUPTI_ACTIVITY_KIND_MEMSET, nullptr, Ns(2'000 + bytes / 1500), bytes});
  return cudaSuccess;
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  *static_cast<CUdeviceptr*>(value) = address;  // Triton asks only for the device's address
  return CUDA_SUCCESS;
}

// The backend cudaMallocAsync. A device's pool is all of its memory, and its handle the index.

cudaError_t cudaMallocAsync(void** block, size_t bytes, cudaStream_t) {
  return cudaMalloc(block, bytes);
}
cudaError_t cudaFreeAsync(void* block, cudaStream_t) { return cudaFree(block); }
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  *pool = reinterpret_cast<cudaMemPool_t>(intptr_t(device));
  return cudaSuccess;
}
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  const int device = reinterpret_cast<intptr_t>(pool);
  const bool highest =
      attribute == cudaMemPoolAttrUsedMemHigh || attribute == cudaMemPoolAttrReservedMemHigh;
  *static_cast<uint64_t*>(value) = highest ? highest_use(device) : machine().devices[device].used;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  *static_cast<uint64_t*>(value) = 0;
  return cudaSuccess;
}

// For torch.cuda.memory.CUDAPluggableAllocator.

void* simgpu_allocate(size_t bytes, int, cudaStream_t) {
  void* block = nullptr;
  cudaMalloc(&block, bytes);
  return block;
}
void simgpu_free(void* block, size_t, int, cudaStream_t) { cudaFree(block); }

}  // extern "C"

SUCCEED(cudaHostRegister)
SUCCEED(cudaHostUnregister)
SUCCEED(cudaMemPoolSetAttribute)
SUCCEED(cudaMemPoolTrimTo)
