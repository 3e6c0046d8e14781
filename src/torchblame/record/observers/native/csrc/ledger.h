// Follows CPU tensor memory by standing in front of torch's allocator.
//
// Unlike the profiler's thread-local reports, this sees every thread, leaves torch.profiler its
// slot, and learns of a block's end whenever that comes, because the block carries our deleter.
// Between windows only large blocks are followed, which costs little beside filling them.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include "operators.h"

namespace torchblame {

constexpr size_t kLargeBlockBytes = 64 * 1024;  // LARGE_BLOCK_BYTES in store/schema.py
inline std::atomic<size_t> smallest_followed{kLargeBlockBytes};  // 0 while observing

struct AllocEvent {
  Ticks at;
  const void* address;
  int64_t bytes;  // negative for a free
  int32_t thread, stack;
};

struct Ledger {
  struct Block {
    AllocEvent birth;
    bool logged;
  };
  struct Level {
    int64_t live = 0, peak = 0;
    int32_t peak_stack = kNone;
  };

  ska::flat_hash_map<const void*, Block> blocks;
  Level level;
  std::vector<AllocEvent> failures;

  void add(const AllocEvent& birth, bool log_now) {
    const auto [entry, added] = blocks.emplace(birth.address, Block{birth, log_now});
    if (!added) {  // its earlier owner freed it past our deleter
      end(entry->second, birth.thread);
      entry->second = {birth, log_now};
    }
    if (log_now) events.append(birth);
    level.live += birth.bytes;
    if (level.live > level.peak) level = {level.live, level.live, birth.stack};
  }

  void remove(const void* address, int32_t thread) {
    const auto entry = blocks.find(address);
    if (entry == blocks.end()) return;
    end(entry->second, thread);
    blocks.erase(entry);
  }

  // Logs the blocks that were born between windows and are still alive.
  void catch_up() {
    for (auto& [address, block] : blocks) {
      if (!std::exchange(block.logged, true)) events.append(block.birth);
    }
    for (const AllocEvent& event : outlived_step_) events.append(event);
    outlived_step_.clear();
  }

  // At the end of a step.
  Level take_level() {
    step_end_ = ticks();
    outlived_step_.clear();
    return std::exchange(level, {level.live, level.live, kNone});
  }

  void clear() {
    blocks = {};
    level = {};
    failures.clear();
    outlived_step_.clear();
  }

  Log<AllocEvent> events;

 private:
  void end(const Block& block, int32_t thread) {
    const AllocEvent& birth = block.birth;
    level.live -= birth.bytes;
    if (!block.logged && birth.at > step_end_) return;
    const AllocEvent death{ticks(), birth.address, -birth.bytes, thread, kNone};
    if (block.logged) {
      events.append(death);
    } else {
      outlived_step_.insert(outlived_step_.end(), {birth, death});
    }
  }

  // If that step was the last, these are what it left behind, freed only by the program's end.
  std::vector<AllocEvent> outlived_step_;
  Ticks step_end_ = 0;
};

inline Ledger& ledger = *new Ledger;
inline SpinLock ledger_lock;  // only the chunk pool's lock is taken under it
inline std::atomic<bool> following_memory{false};

class FollowingAllocator final : public c10::Allocator {
 public:
  // False when the process has an allocator of its own that cannot be followed.
  static bool install() {
    static auto* const self = new FollowingAllocator;
    if (c10::GetCPUAllocator() != self) {
      if (c10::GetCPUAllocator() != inner_ || !inner_deleter_) return false;
      c10::SetCPUAllocator(self);
    }
    return following_memory = c10::GetCPUAllocator() == self;
  }

  static void uninstall() {
    if (following_memory.exchange(false)) c10::SetCPUAllocator(inner_);
  }

  // Takes in a storage that is older than the recording.
  static void adopt(c10::StorageImpl& storage) {
    auto& data = const_cast<c10::DataPtr&>(storage.data_ptr());
    if (!data.get() || data.get() != data.get_context()) return;
    if (!data.compare_exchange_deleter(inner_deleter_, release) && data.get_deleter() != release) {
      return;
    }
    const auto thread = static_cast<int32_t>(this_thread().id);
    std::lock_guard lock(ledger_lock);
    if (ledger.blocks.count(data.get())) return;
    ledger.add({ticks(), data.get(), static_cast<int64_t>(storage.nbytes()), thread, kNone}, true);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < smallest_followed.load(std::memory_order_relaxed)) return inner_->allocate(bytes);
    return allocate_followed(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_->copy_data(to, from, bytes);
  }

 private:
  static AllocEvent here(const void* address, size_t bytes) {
    Thread& thread = this_thread();
    const int32_t stack = thread.current_stack();
    return {ticks(), address, static_cast<int64_t>(bytes), static_cast<int32_t>(thread.id), stack};
  }

  [[gnu::noinline]] static c10::DataPtr allocate_followed(size_t bytes) {
    if (!following_memory.load(std::memory_order_relaxed)) return inner_->allocate(bytes);
    try {
      c10::DataPtr data = inner_->allocate(bytes);
      if (data.get() && data.compare_exchange_deleter(inner_deleter_, release)) {
        quietly([&] {
          const AllocEvent birth = here(data.get(), bytes);
          std::lock_guard lock(ledger_lock);
          ledger.add(birth, observing.load(std::memory_order_relaxed));
        });
      }
      return data;
    } catch (const std::exception&) {
      quietly([&] {
        const AllocEvent failure = here(nullptr, bytes);
        std::lock_guard lock(ledger_lock);
        ledger.failures.push_back(failure);
        ledger.catch_up();
      });
      throw;
    }
  }

  static void release(void* address) {
    if (following_memory.load(std::memory_order_relaxed)) {
      const auto thread = static_cast<int32_t>(own_thread ? own_thread->id : kNone);
      quietly([&] {
        std::lock_guard lock(ledger_lock);
        ledger.remove(address, thread);
      });
    }
    inner_deleter_(address);
  }

  static inline c10::Allocator* const inner_ = c10::GetDefaultCPUAllocator();
  static inline const c10::DeleterFnPtr inner_deleter_ = inner_->raw_deleter();
};

}  // namespace torchblame
