// Whether the loaded torch lays its types out as the headers did when the bridge was compiled.
//
// A wheel's bridge serves every build of one minor version. The linker notices a function that has
// changed, but not a field that has moved, so this watches one operator whose facts are known.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/record_function.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>

#include "callback.h"
#include "device.h"
#include "shapes.h"

namespace torchblame {

struct SelfCheck {
  static constexpr int64_t kSizes[] = {3, 5};
  static inline const c10::TensorImpl* input = nullptr;
  static inline const char* misread = nullptr;

  // Plain numbers are compared before any pointer is followed, so a mismatch should not crash.
  static const char* check_call(const at::RecordFunction& call) {
    const OpStart start = describe_start(call);
    if (call.scope() != at::RecordScope::FUNCTION || call.isAsync() || call.forwardThreadId() ||
        start.seq_thread != int32_t(at::RecordFunction::currentThreadId())) {
      return "operator records";
    }
    if (!call.needsInputs() || call.inputs().size() != 3 || !call.inputs()[0].isTensor() ||
        call.inputs()[0].toTensor().unsafeGetTensorImpl() != input) {
      return "operator inputs";
    }
    std::string json;
    for (const c10::IValue& value : call.inputs()) {
      append_shape(json, value);
      append_dtype(json, value);
      append_value(json, value);
    }
    return json == R"([3,5]"int16"null[]""0[]""1)" ? nullptr : "operator inputs";
  }

  static const char* check_tensor(const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (impl.has_symbolic_sizes_strides() || impl.numel_default() != 15 || impl.dim_default() != 2 ||
        impl.dtype() != c10::kShort) {
      return "tensors";
    }
    const c10::StorageImpl& storage = *impl.unsafe_storage().unsafeGetStorageImpl();
    return storage.nbytes() == 30 && storage.data_ptr().device().is_cpu() ? nullptr : "storages";
  }

  // torch's own constructor fills the base class, and must stay inside the size that we know.
  static const char* check_profiler_state() {
    constexpr unsigned char kUntouched = 0xA5;
    alignas(DeviceMemory) unsigned char room[sizeof(DeviceMemory) + 1024];
    std::memset(room, kUntouched, sizeof room);
    auto* state = new (room) DeviceMemory;
    const bool fits = std::all_of(room + sizeof(DeviceMemory), std::end(room),
                                  [](unsigned char byte) { return byte == kUntouched; });
    if (!fits || state->config().state != profiler::ProfilerState::Disabled) return "profiler state";
    state->~DeviceMemory();
    return nullptr;
  }

  static void run() {
    if ((misread = check_profiler_state())) return;
    const at::Tensor tensor = at::_ops::empty_memory_format::call(
        c10::fromIntArrayRefKnownNonNegative(kSizes), c10::kShort, {}, {}, {}, {});
    if ((misread = check_tensor(tensor))) return;
    input = tensor.unsafeGetTensorImpl();
    misread = "operator callbacks";  // unless ours is called
    at::RecordFunctionCallback callback(
        [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
          if (std::strcmp(call.name(), "aten::transpose") == 0) misread = check_call(call);
          return nullptr;
        });
    const auto handle = at::addThreadLocalCallback(
        callback.needsInputs(true).scopes({at::RecordScope::FUNCTION}));
    at::_ops::transpose_int::call(tensor, 0, 1);
    at::removeCallback(handle);
  }
};

// Null if all is well. A new thread has none of the program's modes, tracers or profilers.
inline const char* misread_part() {
  const auto run = [](void*) -> void* {
    try {
      SelfCheck::run();
    } catch (const std::exception&) {
      SelfCheck::misread = "operators";
    }
    return nullptr;
  };
  pthread_t thread;
  if (pthread_create(&thread, nullptr, run, nullptr)) return "operators, for want of a thread";
  pthread_join(thread, nullptr);
  return SelfCheck::misread;
}

}  // namespace torchblame
