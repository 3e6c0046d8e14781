// The floor that any operator profiler pays, an empty callback; and switches for callgrind.
#include <ATen/record_function.h>

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>

extern "C" void count_instructions() { CALLGRIND_START_INSTRUMENTATION; }
extern "C" void zero_count() { CALLGRIND_ZERO_STATS; }
extern "C" void dump_count() {
  CALLGRIND_DUMP_STATS;
  CALLGRIND_STOP_INSTRUMENTATION;
}
#endif

static at::CallbackHandle handle;

extern "C" void add_empty_callback() {
  handle = at::addGlobalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> { return nullptr; },
      [](const at::RecordFunction&, at::ObserverContext*) {}));
}

extern "C" void remove_empty_callback() { at::removeCallback(handle); }
