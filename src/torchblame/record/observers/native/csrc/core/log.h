// An append-only buffer with one writer and one reader, and no lock.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <iterator>
#include <mutex>
#include <new>

#include "../boundary.h"
#include "spin_lock.h"

namespace torchblame {

constexpr size_t kChunkBytes = 32 * 1024;

// Drained chunks are used again, since fresh memory would cost a page fault every few operators.
class ChunkPool {
 public:
  SpinLock lock;
  int64_t in_use = 0;

  void* take() {
    std::unique_lock taking(lock);
    if (in_use >= kMostInUse) return nullptr;
    ++in_use;
    if (spare_count_ > 0) return spares_[--spare_count_];
    taking.unlock();
    // Not from malloc, where they would scatter the program's own small blocks for good.
    void* chunk = mmap(nullptr, kChunkBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return chunk == MAP_FAILED ? nullptr : chunk;
  }

  void give_back(void* chunk) {
    std::unique_lock giving(lock);
    --in_use;
    if (spare_count_ < std::size(spares_)) {
      spares_[spare_count_++] = chunk;
    } else {
      giving.unlock();
      munmap(chunk, kChunkBytes);
    }
  }

 private:
  // If the disk stalls, events are dropped rather than held without bound.
  static constexpr int64_t kMostInUse = (256 << 20) / kChunkBytes;
  void* spares_[(8 << 20) / kChunkBytes] = {};
  size_t spare_count_ = 0;
};

inline ChunkPool chunk_pool;
inline std::atomic<int64_t> filled_chunks{0};
inline std::atomic<bool> events_lost{false};

template <class Work>
void quietly(Work work) noexcept {
  try {
    work();
  } catch (const std::exception&) {
    events_lost = true;
  }
}

template <class Event>
class Log {
 public:
  Log() = default;
  Log(const Log&) = delete;

  ~Log() {
    for (Chunk* chunk = head_ ? head_ : first_.load(); chunk;) chunk = release(chunk);
  }

  void append(const Event& event) {
    append(event, [](Event&) {});
  }

  template <class Complete>
  void append(const Event& event, Complete complete) {
    if (used_ == kCapacity && !grow()) return;
    complete(tail_->events[used_] = event);
    __builtin_prefetch(reinterpret_cast<const char*>(&tail_->events[used_]) + 256, 1, 0);
    tail_->size.store(++used_, std::memory_order_release);
  }

  // For the reader.
  size_t waiting() const {
    size_t count = 0;
    for (const Chunk* chunk = head_ ? head_ : first_.load(); chunk; chunk = chunk->next) {
      count += chunk->size;
    }
    return count - read_;
  }

  template <class Visit>
  void drain(Visit visit) {
    if (!head_) head_ = first_.load(std::memory_order_acquire);
    while (head_) {
      const Chunk* next = head_->next.load(std::memory_order_acquire);
      const size_t size = head_->size.load(std::memory_order_acquire);
      for (; read_ < size; ++read_) visit(head_->events[read_]);
      if (!next) return;
      head_ = release(head_);
      read_ = 0;
    }
  }

 private:
  static constexpr size_t kCapacity = (kChunkBytes - 2 * sizeof(size_t)) / sizeof(Event);

  struct Chunk {
    std::atomic<size_t> size{0};
    std::atomic<Chunk*> next{nullptr};
    Event events[kCapacity];
  };

  [[gnu::noinline]] bool grow() {
    static_assert(sizeof(Chunk) <= kChunkBytes);
    void* memory = chunk_pool.take();
    if (!memory) {
      events_lost = true;
      return false;
    }
    Chunk* chunk = new (memory) Chunk;
    if (tail_) ++filled_chunks;
    (tail_ ? tail_->next : first_).store(chunk, std::memory_order_release);
    tail_ = chunk;
    used_ = 0;
    return true;
  }

  static Chunk* release(Chunk* chunk) {
    Chunk* next = chunk->next.load();
    chunk_pool.give_back(chunk);
    return next;
  }

  std::atomic<Chunk*> first_{nullptr};
  Chunk* tail_ = nullptr;
  size_t used_ = kCapacity;
  Chunk* head_ = nullptr;
  size_t read_ = 0;
};

}  // namespace torchblame
