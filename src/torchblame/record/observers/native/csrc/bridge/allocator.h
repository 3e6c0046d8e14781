// Follows CPU tensor memory by standing in front of torch's allocator.
//
// Unlike the profiler's thread-local reports, this sees every thread, leaves torch.profiler its
// slot, and learns of a block's end whenever that comes, because the block carries our deleter.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include "core_calls.h"

namespace torchblame {

class FollowingAllocator final : public c10::Allocator {
 public:
  static bool install() {
    static auto* const self = new FollowingAllocator;
    if (c10::GetCPUAllocator() != self) {
      if (c10::GetCPUAllocator() != inner_ || !inner_deleter_) return false;
      c10::SetCPUAllocator(self);
    }
    return following_ = c10::GetCPUAllocator() == self;
  }

  static void uninstall() {
    if (following_.exchange(false)) c10::SetCPUAllocator(inner_);
  }

  // Takes in a storage that is older than the recording.
  static void adopt(void* address) {
    if (!following_) return;
    auto& storage = *static_cast<c10::StorageImpl*>(address);
    auto& data = const_cast<c10::DataPtr&>(storage.data_ptr());
    if (!data.get() || data.get() != data.get_context()) return;
    if (data.compare_exchange_deleter(inner_deleter_, release) || data.get_deleter() == release) {
      core.block_adopted(data.get(), storage.nbytes());
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    const size_t smallest = core.smallest_followed_bytes->load(std::memory_order_relaxed);
    return bytes < smallest ? inner_->allocate(bytes) : allocate_followed(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

 private:
  [[gnu::noinline]] static c10::DataPtr allocate_followed(size_t bytes) {
    if (!following_.load(std::memory_order_relaxed)) return inner_->allocate(bytes);
    try {
      c10::DataPtr data = inner_->allocate(bytes);
      if (data.get() && data.compare_exchange_deleter(inner_deleter_, release)) {
        core.block_allocated(data.get(), bytes);
      }
      return data;
    } catch (const std::exception&) {
      core.allocation_failed(bytes);
      throw;
    }
  }

  static void release(void* address) {
    if (following_.load(std::memory_order_relaxed)) core.block_freed(address);
    inner_deleter_(address);
  }

  static inline std::atomic<bool> following_{false};
  static inline c10::Allocator* const inner_ = c10::GetDefaultCPUAllocator();
  static inline const c10::DeleterFnPtr inner_deleter_ = inner_->raw_deleter();
};

}  // namespace torchblame
