// Extends a Python stack with the frames and modules of the TorchScript that runs under it.
#pragma once

#include <torch/csrc/jit/frontend/source_range.h>

#include <charconv>
#include <sstream>

#include "threads.h"

// Declared here because their header takes longer to compile than all the rest.
namespace torch::jit {
TORCH_API std::vector<StackEntry> currentCallstack();
TORCH_API std::vector<std::string> currentModuleHierarchy();
}  // namespace torch::jit

namespace torchblame {

struct ScriptFrame {
  std::string file, function;
  int line;
};

// The frames that run in one module or inlined function, outermost first.
using Level = std::vector<ScriptFrame>;

// A traced node's "source" is the Python stack at trace time, innermost first, one
// `file(line): function` a line. The frames outside the traced function are dropped.
inline std::vector<Level> traced_levels(const std::string& text) {
  std::vector<Level> levels(1);
  std::istringstream lines(text);
  for (std::string entry; std::getline(lines, entry);) {
    const size_t close = entry.rfind("): ");
    const size_t open = entry.rfind('(', close);
    if (close == std::string::npos || open == std::string::npos) return {};
    ScriptFrame frame{entry.substr(0, open), entry.substr(close + 3), 0};
    const char* digits_end = entry.data() + close;
    if (std::from_chars(entry.data() + open + 1, digits_end, frame.line).ptr != digits_end) return {};
    if (frame.file.ends_with("torch/jit/_trace.py")) break;
    if (!frame.file.ends_with("torch/nn/modules/module.py")) {
      levels.front().insert(levels.front().begin(), std::move(frame));
    } else if (!levels.front().empty()) {
      levels.emplace(levels.begin());
    }
  }
  if (levels.front().empty()) levels.erase(levels.begin());
  return levels;
}

// `entries` is innermost first. The result lines up with the module hierarchy, outermost first.
inline std::vector<Level> script_levels(const std::vector<torch::jit::StackEntry>& entries) {
  std::vector<Level> levels;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    levels.emplace_back();
    // After torch.jit.load, the range points into the archive's code, which maps to the original.
    const auto range = entry->range.findSourceRangeThatGenerated().value_or(entry->range);
    if (!range.source()) continue;
    const auto traced = traced_levels(range.source()->text_str().str());
    for (size_t i = 0; i < traced.size(); ++i) {  // they end at this level
      Level& level = levels[std::max(levels.size() + i, traced.size()) - traced.size()];
      level.insert(level.end(), traced[i].begin(), traced[i].end());
    }
    if (const auto place = range.file_line_col(); place && traced.empty()) {
      levels.back() = {{std::get<0>(*place), entry->filename, int(std::get<1>(*place))}};
    }
  }
  return levels;
}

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

[[gnu::noinline]] inline int32_t script_stack(Thread& thread, int32_t python_stack) {
  const auto entries = torch::jit::currentCallstack();
  const auto levels = torch::jit::currentModuleHierarchy();
  std::string key;
  const auto add_to_key = [&key](auto value) {
    key.append(reinterpret_cast<const char*>(&value), sizeof value);
  };
  add_to_key(python_stack);
  for (const auto& entry : entries) {
    const auto& source = entry.range.source();
    add_to_key(source.get());
    add_to_key(source ? source->starting_line_no() : 0);  // in case the address is reused
    add_to_key(entry.range.start());
    add_to_key(entry.range.end());
  }
  for (const auto& level : levels) key += level;
  const auto known = thread.script_stacks.find(key);
  if (known != thread.script_stacks.end()) return known->second;

  const std::vector<Level> frames = script_levels(entries);
  std::lock_guard lock(catalog_lock);
  int32_t stack = python_stack;
  int32_t module = catalog.innermost_module(stack);
  for (size_t i = 0; i < frames.size(); ++i) {
    const int32_t entered = i < levels.size() ? script_child(module, levels[i]) : kNone;
    if (entered != kNone) {
      module = entered;
      stack = catalog.child(stack, "<torchscript>", "Module._call_impl", 0, kScriptFrame, module);
    }
    for (const ScriptFrame& frame : frames[i]) {
      stack = catalog.child(stack, frame.file, frame.function, frame.line, kScriptFrame, kNone);
    }
  }
  return thread.script_stacks[key] = stack;
}

}  // namespace torchblame
