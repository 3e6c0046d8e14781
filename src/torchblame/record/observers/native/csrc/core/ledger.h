// The live blocks of CPU tensor memory, and the devices' allocations, as the bridge reports them.
//
// Between windows only large blocks are followed, which costs little beside filling them.
#pragma once

#include "threads.h"

namespace torchblame {

constexpr size_t kLargeBlockBytes = 64 * 1024;  // LARGE_BLOCK_BYTES in store/schema/memory.py
inline std::atomic<size_t> smallest_followed_bytes{kLargeBlockBytes};  // 0 while observing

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

  FlatMap<const void*, Block> blocks;
  Level level;
  std::vector<AllocEvent> failures;

  void add(const AllocEvent& birth, bool log_now) {
    const auto [entry, added] = blocks.emplace(birth.address, Block{birth, log_now});
    if (!added) {  // its earlier owner freed it past our deleter
      end(*entry, birth.thread);
      *entry = {birth, log_now};
    }
    if (log_now) events.append(birth);
    level.live += birth.bytes;
    if (level.live > level.peak) level = {level.live, level.live, birth.stack};
    if (level.live > run_peak_) {
      run_peak_ = level.live;
      run_peak_at_ = birth.at;
      outlived_peak_.clear();
    }
  }

  void remove(const void* address, int32_t thread) {
    blocks.erase(address, [&](const Block& block) { end(block, thread); });
  }

  // Logs the blocks that were born between windows and are still alive, or were at the run's peak.
  void catch_up() {
    blocks.for_each([&](Block& block) {
      if (!std::exchange(block.logged, true)) events.append(block.birth);
    });
    for (auto* ended : {&outlived_earlier_, &outlived_step_, &outlived_peak_}) {
      for (const AllocEvent& event : *ended) events.append(event);
      ended->clear();
    }
  }

  // At the end of a step.
  Level take_level() {
    step_end_ = ticks();
    outlived_earlier_.swap(outlived_step_);
    outlived_step_.clear();
    return std::exchange(level, {level.live, level.live, kNone});
  }

  void clear() {
    blocks.clear();
    level = {};
    failures.clear();
    outlived_earlier_.clear();
    outlived_step_.clear();
    outlived_peak_.clear();
    run_peak_ = 0;
    run_peak_at_ = 0;
  }

  Log<AllocEvent> events;

 private:
  void end(const Block& block, int32_t thread) {
    const AllocEvent& birth = block.birth;
    level.live -= birth.bytes;
    const bool was_at_peak = birth.at <= run_peak_at_;
    if (!block.logged && !was_at_peak && birth.at > step_end_) return;
    const AllocEvent death{ticks(), birth.address, -birth.bytes, thread, kNone};
    if (block.logged) {
      events.append(death);
    } else {
      auto& ended = was_at_peak ? outlived_peak_ : outlived_step_;
      ended.insert(ended.end(), {birth, death});
    }
  }

  // If that step was the last, these are what it left behind, freed only by the program's end.
  // The level is also taken at moments that turn out to end no step, so the earlier ones stay too.
  std::vector<AllocEvent> outlived_step_, outlived_earlier_;
  std::vector<AllocEvent> outlived_peak_;  // births and deaths, as above
  Ticks step_end_ = 0, run_peak_at_ = 0;
  int64_t run_peak_ = 0;
};

inline Ledger& ledger = *new Ledger;
inline SpinLock ledger_lock;  // only the chunk pool's lock is taken under it

struct DeviceAllocEvent {
  AllocEvent block;
  int64_t total_bytes, reserved_bytes;
  int32_t device;
};

inline Log<DeviceAllocEvent>& device_allocs = *new Log<DeviceAllocEvent>;  // under ledger_lock

inline AllocEvent allocation_here(const void* address, size_t bytes) {
  Thread& thread = this_thread();
  const int32_t stack = thread.current_stack();
  return {ticks(), address, static_cast<int64_t>(bytes), static_cast<int32_t>(thread.id), stack};
}

inline void block_allocated(const void* address, size_t bytes) {
  const AllocEvent birth = allocation_here(address, bytes);
  std::lock_guard lock(ledger_lock);
  ledger.add(birth, observing.load(std::memory_order_relaxed));
}

inline void block_adopted(const void* address, size_t bytes) {
  const auto thread = static_cast<int32_t>(this_thread().id);
  std::lock_guard lock(ledger_lock);
  if (!ledger.blocks.find(address)) ledger.add({ticks(), address, int64_t(bytes), thread, kNone}, true);
}

inline void block_freed(const void* address) {
  const auto thread = static_cast<int32_t>(own_thread ? own_thread->id : kNone);
  std::lock_guard lock(ledger_lock);
  ledger.remove(address, thread);
}

inline void allocation_failed(size_t bytes) {
  const AllocEvent failure = allocation_here(nullptr, bytes);
  std::lock_guard lock(ledger_lock);
  ledger.failures.push_back(failure);
  ledger.catch_up();
}

inline void device_block_changed(Text device, const void* address, int64_t bytes, size_t total,
                                 size_t reserved) {
  if (!observing.load(std::memory_order_relaxed)) return;
  Thread& thread = this_thread();
  const int32_t name = thread.names->by_content({device.data, device.size}).id;
  const int32_t stack = bytes > 0 ? thread.current_stack() : kNone;
  const AllocEvent block{ticks(), address, bytes, static_cast<int32_t>(thread.id), stack};
  std::lock_guard lock(ledger_lock);
  device_allocs.append({block, int64_t(total), int64_t(reserved), name});
}

}  // namespace torchblame
