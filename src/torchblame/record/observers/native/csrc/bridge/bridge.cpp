// The part of the native observer that depends on torch's version. One translation unit, so torch's
// headers are read once.
#include <ATen/SequenceNumber.h>

#include "allocator.h"
#include "callback.h"
#include "device.h"
#include "script.h"
#include "self_check.h"
#include "shapes.h"

namespace at {
TORCH_API bool in_parallel_region();
}

using namespace torchblame;

// The loader asks this first, and connects only a bridge that answers null.
extern "C" [[gnu::visibility("default")]] const char* torchblame_self_check() {
  return misread_part();
}

extern "C" [[gnu::visibility("default")]] Connect torchblame_connect;

const Bridge* torchblame_connect(int version, const Core* calls) {
  static const Bridge bridge{
      .watch_operators = watch_operators,
      .unwatch_operators = unwatch_operators,
      .next_sequence_number = at::sequence_number::peek,
      .in_parallel_region = at::in_parallel_region,
      .describe_inputs = describe_inputs,
      .script_stack = script_stack,
      .follow_cpu_memory = FollowingAllocator::install,
      .unfollow_cpu_memory = FollowingAllocator::uninstall,
      .adopt_storage = FollowingAllocator::adopt,
      .follow_device_memory = DeviceMemory::follow,
      .unfollow_device_memory = DeviceMemory::unfollow,
      .set_kineto_aside = set_kineto_aside,
      .put_kineto_back = put_kineto_back,
      .start_nvtx = start_nvtx,
      .stop_nvtx = stop_nvtx,
  };
  if (version != kBoundaryVersion) return nullptr;
  core = *calls;
  return &bridge;
}
