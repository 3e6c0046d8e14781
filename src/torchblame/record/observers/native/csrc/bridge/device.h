// What the observer does for a GPU: its allocator's reports, NVTX ranges, and Kineto's handle.
#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "core_calls.h"

namespace torchblame {

namespace profiler = torch::profiler::impl;
using Slot = c10::ThreadLocalDebugInfo;

// Sits in the thread's profiler slot, which autograd copies to its own threads. A device's
// allocator reports to whatever is there; the CPU's asks first, and is told not to.
class DeviceMemory final : public profiler::ProfilerStateBase {
 public:
  DeviceMemory() : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled)) {}

  static void follow() {
    if (!in_slot()) Slot::_push(c10::DebugInfoKind::PROFILER_STATE, std::make_shared<DeviceMemory>());
  }

  static void unfollow() {
    if (dynamic_cast<DeviceMemory*>(in_slot())) Slot::_pop(c10::DebugInfoKind::PROFILER_STATE);
  }

  profiler::ActiveProfilerType profilerType() override { return profiler::ActiveProfilerType::NONE; }

  // The allocator holds its lock, so the GIL must not be waited for.
  void reportMemoryUsage(void* address, int64_t bytes, size_t total, size_t reserved,
                         c10::Device device) override {
    if (device.is_cpu()) return;
    quietly(
        [&] { core.device_block_changed(text_of(device.str()), address, bytes, total, reserved); });
  }

 private:
  static c10::DebugInfoBase* in_slot() { return Slot::get(c10::DebugInfoKind::PROFILER_STATE); }
};

// Tracing only the device, Kineto needs its state in the slot just to start and to stop. Kept
// here in between, it leaves the slot to DeviceMemory and can be stopped from any thread.
inline auto& kineto_state = *new std::shared_ptr<c10::DebugInfoBase>;

inline void set_kineto_aside() { kineto_state = Slot::_pop(c10::DebugInfoKind::PROFILER_STATE); }

inline void put_kineto_back() {
  if (kineto_state) Slot::_push(c10::DebugInfoKind::PROFILER_STATE, std::exchange(kineto_state, {}));
}

inline std::atomic<at::CallbackHandle> nvtx_handle{0};

inline void start_nvtx() {
  using Context = std::unique_ptr<at::ObserverContext>;
  if (nvtx_handle || !profiler::cudaStubs()->enabled()) return;
  // NVTX keeps a stack for each thread, and an asynchronous range ends on another.
  nvtx_handle = at::addGlobalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& function) -> Context {
        if (!function.isAsync()) profiler::cudaStubs()->rangePush(function.name());
        return nullptr;
      },
      [](const at::RecordFunction& function, at::ObserverContext*) {
        if (!function.isAsync()) profiler::cudaStubs()->rangePop();
      }));
}

inline void stop_nvtx() {
  if (const auto handle = nvtx_handle.exchange(0)) at::removeCallback(handle);
}

}  // namespace torchblame
