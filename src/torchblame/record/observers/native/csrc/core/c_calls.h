// Notes where Python spent time in a C function that ran no operator. Triton, extensions and graphs
// launch kernels that way, too briefly for the sampler to see. All of this runs with the GIL.
#pragma once

#include "drain.h"
#include "operators.h"

namespace torchblame {

constexpr Ticks kShortestLaunch = 1000;  // in cycles or nanoseconds: less than any launch takes
constexpr size_t kMostCStretches = 1 << 20;

// A part of a C call, between the Python functions that it calls itself.
struct CStretch {
  int64_t thread;
  Ticks start, end;
  int32_t stack;
};

struct CallsOfThread {
  std::vector<bool> is_c;  // for each open call
  Ticks last_event = 0;
  uint64_t ops_then = 0;
};

inline bool watching_c_calls = false;
inline std::vector<CStretch>& c_stretches = *new std::vector<CStretch>;
inline thread_local CallsOfThread own_calls;

inline int on_profile_event(PyObject*, PyFrameObject*, int event, PyObject*) {
  if (!watching_c_calls || !observing) {
    PyEval_SetProfile(nullptr, nullptr);
    return 0;
  }
  quietly([event] {
    CallsOfThread& calls = own_calls;
    if (!calls.is_c.empty() && calls.is_c.back()) {
      Thread& thread = this_thread();
      const Ticks now = ticks();
      const bool may_launch = now - calls.last_event > kShortestLaunch;
      if (may_launch && thread.ops_opened == calls.ops_then &&
          c_stretches.size() < kMostCStretches) {
        const Frame* top = own_top_frame();
        const Frame* caller = top && event == PyTrace_CALL ? top->previous : top;
        c_stretches.push_back({thread.id, calls.last_event, now, thread.stack_under(caller).id});
      }
    }
    if (event == PyTrace_CALL || event == PyTrace_C_CALL) {
      calls.is_c.push_back(event == PyTrace_C_CALL);
    } else if (!calls.is_c.empty()) {
      calls.is_c.pop_back();
    }
    if (!calls.is_c.empty() && calls.is_c.back()) {
      calls.ops_then = this_thread().ops_opened;
      calls.last_event = ticks();
    }
  });
  return 0;
}

// On this thread, unless the program has a profile function of its own.
inline void watch_c_calls() {
  watching_c_calls = options.stacks;
  if (watching_c_calls && !PyThreadState_Get()->c_profilefunc) {
    own_calls.is_c.clear();
    PyEval_SetProfile(on_profile_event, nullptr);
  }
}

// On this thread, until it watches again. A profile function slows all Python, ours too.
inline void pause_c_calls() {
  if (PyThreadState_Get()->c_profilefunc == on_profile_event) PyEval_SetProfile(nullptr, nullptr);
}

// Each thread drops the profile function at its next call.
inline void unwatch_c_calls() { watching_c_calls = false; }

inline PyObject* take_c_calls(PyObject*, PyObject*) {
  Columns<int64_t, int64_t, int64_t, int64_t> taken;
  {
    std::lock_guard lock(drain_lock);
    timeline.anchor();
    for (const CStretch& stretch : std::exchange(c_stretches, {})) {
      taken.add(stretch.thread, timeline.to_ns(stretch.start), timeline.to_ns(stretch.end),
                stretch.stack);
    }
  }
  return taken.to_python();
}

}  // namespace torchblame
