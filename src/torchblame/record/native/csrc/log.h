// An append-only buffer with one writer and one reader, and no lock.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

namespace torchblame {

constexpr int32_t kNone = -1;

// Below malloc's mmap threshold, so drained chunks are reused without page faults.
constexpr size_t kChunkBytes = 32 * 1024;
// If the disk stalls, events are dropped rather than held without bound.
constexpr int64_t kMostChunks = (256 << 20) / kChunkBytes;

inline std::atomic<int64_t> live_chunks{0};
inline std::atomic<int64_t> filled_chunks{0};
inline std::atomic<bool> events_lost{false};

template <class Event>
class Log {
 public:
  Log() = default;
  Log(const Log&) = delete;

  ~Log() {
    for (Chunk* chunk = head_ ? head_ : first_.load(); chunk;) chunk = release(chunk);
  }

  void append(const Event& event) {
    if (used_ == kCapacity && !grow()) return;
    tail_->events[used_] = event;
    tail_->size.store(++used_, std::memory_order_release);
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
  static constexpr size_t kCapacity = kChunkBytes / sizeof(Event);

  struct Chunk {
    std::atomic<size_t> size{0};
    std::atomic<Chunk*> next{nullptr};
    Event events[kCapacity];
  };

  [[gnu::noinline]] bool grow() {
    Chunk* chunk = live_chunks < kMostChunks ? new (std::nothrow) Chunk : nullptr;
    if (!chunk) {
      events_lost = true;
      return false;
    }
    ++live_chunks;
    if (tail_) ++filled_chunks;
    (tail_ ? tail_->next : first_).store(chunk, std::memory_order_release);
    tail_ = chunk;
    used_ = 0;
    return true;
  }

  static Chunk* release(Chunk* chunk) {
    Chunk* next = chunk->next.load();
    delete chunk;
    --live_chunks;
    return next;
  }

  std::atomic<Chunk*> first_{nullptr};
  Chunk* tail_ = nullptr;
  size_t used_ = kCapacity;
  Chunk* head_ = nullptr;
  size_t read_ = 0;
};

}  // namespace torchblame
