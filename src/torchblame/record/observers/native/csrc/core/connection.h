// Loads the bridge to torch, and gives it the core's side of the boundary.
#pragma once

#include <dlfcn.h>

#include <stdexcept>

#include "ledger.h"
#include "operators.h"
#include "script_stacks.h"

namespace torchblame {

// As `function`, but an exception counts as lost events, and the answer is then `fallback`.
template <auto function, auto... fallback, class... Arguments>
auto shielded(Arguments... arguments) noexcept -> decltype(function(arguments...)) {
  try {
    return function(arguments...);
  } catch (const std::exception&) {
    events_lost = true;
    return (fallback, ...);
  }
}

inline void connect_bridge(const char* path) {
  static const Core core{
      .open_op = shielded<open_op>,
      .close_op = shielded<close_op>,
      .open_range = shielded<open_range, nullptr>,
      .close_range = shielded<close_range>,
      .note_lost_events = [] { events_lost = true; },
      .name_id = shielded<name_id, kNone>,
      .find_script_stack = shielded<find_script_stack, false>,
      .add_script_stack = shielded<add_script_stack, kNone>,
      .smallest_followed_bytes = &smallest_followed_bytes,
      .block_allocated = shielded<block_allocated>,
      .block_adopted = shielded<block_adopted>,
      .block_freed = shielded<block_freed>,
      .allocation_failed = shielded<allocation_failed>,
      .device_block_changed = shielded<device_block_changed>,
  };
  // Never closed: tensors carry the bridge's deleter.
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* connect = library ? dlsym(library, kConnectSymbol) : nullptr;
  if (!connect) throw std::runtime_error(dlerror());
  const Bridge* calls = reinterpret_cast<Connect*>(connect)(kBoundaryVersion, &core);
  if (!calls) throw std::runtime_error("its two libraries are of different versions");
  bridge = *calls;
}

}  // namespace torchblame
