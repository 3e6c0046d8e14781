// Counts the live Python objects and NumPy buffers by the stack that made them, for a few steps.
//
// It stands in front of the two allocator domains that the GIL guards, and of NumPy's default
// handler. Unlike tracemalloc it leaves the raw domain alone, and nothing that a late call could
// reach is ever freed, so it can stop while other threads allocate.
#pragma once

#include <pthread.h>

#include <memory>

#include "background.h"
#include "caches.h"
#include "columns.h"
#include "spin_lock.h"
#include "threads.h"

namespace torchblame {

enum HeapKind : int8_t { kPythonObject = 0, kNumpyBuffer = 1 };  // as in store/schema/memory.py

class HeapCounts {
 public:
  void add(const void* address, size_t size, HeapKind kind) {
    int64_t bytes = int64_t((size + 15) & ~size_t{15});
    if (size < kSmallBytes && tracked_ > kMostExact) {
      random_ = random_ * 6364136223846793005ULL + 1442695040888963407ULL;
      if ((random_ >> 33) % kOneIn != 0) return;
      bytes *= kOneIn;
    }
    if (tracked_ > kMostTracked) throw std::length_error("too many blocks");
    OwnMemory memory;
    walk(memory, own_top_frame(), SIZE_MAX, positions_, false);
    const int32_t stack = stacks_.resolve(memory, positions_).value_or(Stack{}).id;
    if (stack == kNone) return;
    remove(address);
    const uint32_t site = 2 * uint32_t(stack) + kind;
    if (site >= live_.size()) live_.resize(2 * site + 2);
    blocks_.emplace(address, {bytes, site});
    live_[site] += bytes;
    ++tracked_;
  }

  void remove(const void* address) {
    blocks_.erase(address, [this](const Block& block) {
      live_[block.site] -= block.bytes;
      --tracked_;
    });
  }

  void forget_code(const void* code) { catalog_.forget_code(code); }

  using Live = Columns<int32_t, int8_t, int64_t>;                          // stack, kind, bytes
  using NewStacks = Columns<int32_t, std::string, std::string, int32_t>;  // parent and place

  void read(Live& live, NewStacks& stacks) {
    for (size_t site = 0; site < live_.size(); ++site) {
      if (live_[site]) live.add(int32_t(site / 2), int8_t(site % 2), live_[site]);
    }
    catalog_.stacks.drain([&](int32_t, const auto& row) {
      const auto [file, function, line, kind] = catalog_.frames[std::get<1>(row)];
      stacks.add(std::get<0>(row), catalog_.frame_texts[file], catalog_.frame_texts[function], line);
    });
  }

 private:
  // Past the first of these, a sample of the small blocks stands for all, to bound our own memory.
  static constexpr size_t kMostExact = 100'000, kMostTracked = 500'000;
  static constexpr size_t kSmallBytes = 1024, kOneIn = 128;

  struct Block {
    int64_t bytes;
    uint32_t site;
  };

  Catalog catalog_;  // not the recording's, under whose lock Python objects are made
  StackCache stacks_{catalog_};
  std::vector<Position> positions_;
  FlatMap<const void*, Block> blocks_;
  std::vector<int64_t> live_;
  size_t tracked_ = 0;
  uint64_t random_ = 1;
};

inline std::atomic<HeapCounts*> heap_counts{nullptr};
inline SpinLock heap_lock;  // NumPy may allocate without the GIL
inline bool heap_counts_are_whole = true;

inline void heap_block_freed(const void* address) {
  if (!address || !heap_counts.load(std::memory_order_relaxed)) return;
  std::lock_guard lock(heap_lock);
  if (HeapCounts* counts = heap_counts) counts->remove(address);
}

// Another code object may get its address.
inline void heap_code_died(const void* code) {
  if (!heap_counts.load(std::memory_order_relaxed)) return;
  std::lock_guard lock(heap_lock);
  if (HeapCounts* counts = heap_counts) counts->forget_code(code);
}

inline void* heap_block_made(void* address, size_t size, HeapKind kind) {
  if (!address || !heap_counts.load(std::memory_order_relaxed)) return address;
  if (own_thread && own_thread->id == ignored_thread) return address;
  std::lock_guard lock(heap_lock);
  try {
    HeapCounts* counts = heap_counts;
    if (counts && heap_counts_are_whole) counts->add(address, size, kind);
  } catch (const std::exception&) {
    heap_counts_are_whole = false;
  }
  return address;
}

// One for each installation, never freed: a tool that came after us may go on calling through it.
class PythonHook {
 public:
  explicit PythonHook(PyMemAllocatorDomain domain) : domain_(domain) {
    PyMem_GetAllocator(domain, &inner_);
    PyMemAllocatorEx ours{this, allocate, allocate_zeroed, resize, release};
    PyMem_SetAllocator(domain, &ours);
  }

  // False once another tool, such as tracemalloc, has started or stopped.
  bool is_outermost() const {
    PyMemAllocatorEx current;
    PyMem_GetAllocator(domain_, &current);
    return current.ctx == this;
  }

  // Under another tool's hook it stays in the chain, and only passes calls on.
  void remove() {
    counts_ = false;
    if (is_outermost()) PyMem_SetAllocator(domain_, &inner_);
  }

 private:
  static const PyMemAllocatorEx& inner(void* self) { return static_cast<PythonHook*>(self)->inner_; }

  static void* made(void* self, void* address, size_t size) {
    const bool counts = static_cast<PythonHook*>(self)->counts_;
    return counts ? heap_block_made(address, size, kPythonObject) : address;
  }

  static void* allocate(void* self, size_t size) {
    return made(self, inner(self).malloc(inner(self).ctx, size), size);
  }
  static void* allocate_zeroed(void* self, size_t count, size_t size) {
    return made(self, inner(self).calloc(inner(self).ctx, count, size), count * size);
  }
  static void* resize(void* self, void* old, size_t size) {
    heap_block_freed(old);
    return made(self, inner(self).realloc(inner(self).ctx, old, size), size);
  }
  static void release(void* self, void* address) {
    heap_block_freed(address);
    inner(self).free(inner(self).ctx, address);
  }

  PyMemAllocatorDomain domain_;
  PyMemAllocatorEx inner_;
  bool counts_ = true;
};

// Replaces the functions inside NumPy's default handler. A handler of our own would cover only one
// thread, and stay on its arrays for life.
class NumpyHook {
 public:
  static void install(PyObject* api) {
    constexpr int kDefaultHandler = 306;  // in the C API's table, from NumPy 1.22
    auto** table = static_cast<PyObject***>(PyCapsule_GetPointer(api, nullptr));
    void* found = table ? PyCapsule_GetPointer(*table[kDefaultHandler], "mem_handler") : nullptr;
    PyErr_Clear();
    auto* handler = static_cast<Handler*>(found);
    if (!handler || handler->version != 1 || handler_) return;
    handler_ = handler;
    inner_ = handler->calls;
    // A thread without the GIL may meet any mix of old and new functions. All share one context.
    std::atomic_thread_fence(std::memory_order_release);
    handler->calls = {inner_.context, allocate, allocate_zeroed, resize, release};
  }

  static void remove() {
    if (handler_ && handler_->calls.allocate == allocate) {
      std::exchange(handler_, nullptr)->calls = inner_;
    }
  }

 private:
  // `PyDataMem_Handler`, so that NumPy's headers are not needed.
  struct Calls {
    void* context;
    void* (*allocate)(void*, size_t);
    void* (*allocate_zeroed)(void*, size_t, size_t);
    void* (*resize)(void*, void*, size_t);
    void (*release)(void*, void*, size_t);
  };
  struct Handler {
    char name[127];
    uint8_t version;
    Calls calls;
  };

  static void* allocate(void* context, size_t size) {
    return heap_block_made(inner_.allocate(context, size), size, kNumpyBuffer);
  }
  static void* allocate_zeroed(void* context, size_t count, size_t size) {
    return heap_block_made(inner_.allocate_zeroed(context, count, size), count * size, kNumpyBuffer);
  }
  static void* resize(void* context, void* old, size_t size) {
    heap_block_freed(old);
    return heap_block_made(inner_.resize(context, old, size), size, kNumpyBuffer);
  }
  static void release(void* context, void* address, size_t size) {
    heap_block_freed(address);
    inner_.release(context, address, size);
  }

  static inline Handler* handler_ = nullptr;
  static inline Calls inner_;
};

inline std::vector<PythonHook*>& python_hooks = *new std::vector<PythonHook*>;

inline void stop_heap_probe() {
  for (PythonHook* hook : std::exchange(python_hooks, {})) hook->remove();
  NumpyHook::remove();
  std::lock_guard lock(heap_lock);
  delete heap_counts.exchange(nullptr);
}

// Takes the capsule of NumPy's C API, or None.
inline PyObject* start_heap_probe(PyObject*, PyObject* numpy_api) {
  // A child abandons the counts, which another thread may have been changing.
  [[maybe_unused]] static const int forks = pthread_atfork(nullptr, nullptr, [] {
    heap_counts = nullptr;
    heap_lock.unlock();
  });
  stop_heap_probe();
  heap_counts_are_whole = true;
  heap_counts = new HeapCounts;
  // Another interpreter shares the allocators, and may have a GIL of its own.
  if (!PyInterpreterState_Next(PyInterpreterState_Head())) {
    for (const auto domain : {PYMEM_DOMAIN_MEM, PYMEM_DOMAIN_OBJ}) {
      python_hooks.push_back(new PythonHook(domain));
    }
  }
  if (PyCapsule_CheckExact(numpy_api)) NumpyHook::install(numpy_api);
  Py_RETURN_NONE;
}

inline PyObject* read_heap_probe(PyObject*, PyObject*) {
  HeapCounts::Live live;
  HeapCounts::NewStacks stacks;
  {
    std::lock_guard lock(heap_lock);
    bool whole = heap_counts && heap_counts_are_whole;
    for (const PythonHook* hook : python_hooks) whole &= hook->is_outermost();
    if (!whole) Py_RETURN_NONE;
    heap_counts.load()->read(live, stacks);
  }
  return Py_BuildValue("NN", live.to_python(), stacks.to_python());
}

}  // namespace torchblame
