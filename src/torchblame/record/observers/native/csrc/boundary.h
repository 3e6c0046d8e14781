// All that the two libraries know of each other.
//
// The core depends on Python's version and includes nothing of torch. The bridge depends on torch's
// version and includes nothing of Python. Only plain data crosses, since torch may be built with
// either of libstdc++'s string layouts.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace torchblame {

constexpr int kBoundaryVersion = 3;  // raise it with any change to this file
constexpr int32_t kNone = -1;

struct Text {
  const char* data;
  size_t size;
};

enum OpKind : int8_t { kOperator = 0, kBackwardNode = 1, kBackwardTask = 2, kScriptFunction = 3 };

struct OpStart {
  const void* call;  // torch's record of it, which only the bridge can read
  const char* name;
  int64_t node_seq;    // a backward node's number, or negative
  int32_t seq_thread;  // autograd's id for this thread; for a backward node, for its forward's
  OpKind kind;
  bool has_inputs = false;
};

// Ids of names.
struct Inputs {
  int32_t shapes = kNone, values = kNone, dtypes = kNone;
};

// With no file, it enters the module that `function` describes as `name(Type)::method`.
struct ScriptStep {
  const char *file, *function;
  int line;
};

struct Range;

// What the bridge calls, from any thread and without the GIL. None of these throws.
struct Core {
  void (*open_op)(const OpStart&);
  void (*close_op)(const void* call);
  Range* (*open_range)(const char* name);  // null if it is not recorded
  void (*close_range)(Range*);             // frees it too
  void (*note_lost_events)();
  int32_t (*name_id)(Text);

  // `key` stands for one place in TorchScript under one Python stack.
  bool (*find_script_stack)(Text key, int32_t* stack);
  int32_t (*add_script_stack)(Text key, int32_t python_stack, const ScriptStep*, size_t count);

  const std::atomic<size_t>* smallest_followed_bytes;
  void (*block_allocated)(const void* address, size_t bytes);
  void (*block_adopted)(const void* address, size_t bytes);
  void (*block_freed)(const void* address);
  void (*allocation_failed)(size_t bytes);
  // `bytes` is negative for a free.
  void (*device_block_changed)(Text device, const void* address, int64_t bytes, size_t total,
                               size_t reserved);
};

// What the core calls. These may throw a std::exception.
struct Bridge {
  void (*watch_operators)(bool with_inputs);
  void (*unwatch_operators)();

  // From inside `Core::open_op` and `Core::close_op`.
  uint64_t (*next_sequence_number)();
  bool (*in_parallel_region)();
  Inputs (*describe_inputs)(const void* call);
  int32_t (*script_stack)(int32_t python_stack);

  bool (*follow_cpu_memory)();  // false if the process has an allocator that cannot be followed
  void (*unfollow_cpu_memory)();
  void (*adopt_storage)(void* storage);

  // These four act on the calling thread's profiler slot.
  void (*follow_device_memory)();
  void (*unfollow_device_memory)();
  void (*set_kineto_aside)();
  void (*put_kineto_back)();

  void (*start_nvtx)();
  void (*stop_nvtx)();
};

// The bridge's one export. It answers null to a core of another version.
using Connect = const Bridge*(int version, const Core*);
constexpr char kConnectSymbol[] = "torchblame_connect";

}  // namespace torchblame
