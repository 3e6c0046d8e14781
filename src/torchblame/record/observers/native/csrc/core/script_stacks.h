// Extends a Python stack with the frames and modules of the TorchScript that runs under it.
#pragma once

#include <span>

#include "threads.h"

namespace torchblame {

// `level` reads `name(Type)::method`. Containers are missing from the hierarchy, so `0(Linear)`
// may be `layers.0`: the nearest match is taken, and none if two are as near.
inline int32_t script_child(int32_t parent, std::string_view level) {
  const size_t open = level.find('('), close = level.find(')');
  const auto children = catalog.script_children.find(parent);
  if (close == level.npos || open > close || children == catalog.script_children.end()) return kNone;
  const std::string name(level.substr(0, open));
  const auto type = level.substr(open + 1, close - open - 1);
  int32_t nearest = kNone;
  ptrdiff_t least_depth = PTRDIFF_MAX;
  for (const ScriptChild& child : children->second) {
    if (child.type != type || !(child.path == name || child.path.ends_with("." + name))) continue;
    const ptrdiff_t depth = std::count(child.path.begin(), child.path.end(), '.');
    if (depth <= least_depth) nearest = depth < least_depth ? child.id : kNone;
    least_depth = std::min(depth, least_depth);
  }
  return nearest;
}

inline bool find_script_stack(Text key, int32_t* stack) {
  const int32_t* known = this_thread().script_stacks.find({key.data, key.size});
  if (known) *stack = *known;
  return known;
}

inline int32_t add_script_stack(Text key, int32_t stack, const ScriptStep* steps, size_t count) {
  Thread& thread = this_thread();
  std::lock_guard lock(catalog.lock);
  int32_t module = catalog.innermost_module(stack);
  for (const ScriptStep& step : std::span(steps, count)) {
    if (step.file) {
      stack = catalog.child(stack, step.file, step.function, step.line, kScriptFrame, kNone);
    } else if (const int32_t entered = script_child(module, step.function); entered != kNone) {
      module = entered;
      stack = catalog.child(stack, "<torchscript>", "Module._call_impl", 0, kScriptFrame, module);
    }
  }
  thread.script_stacks.emplace(thread.script_keys.emplace_back(key.data, key.size), stack);
  return stack;
}

}  // namespace torchblame
