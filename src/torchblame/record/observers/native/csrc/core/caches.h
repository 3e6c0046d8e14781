// What one thread remembers of the catalog, so that the usual operator takes no lock.
#pragma once

#include <array>

#include "catalog.h"
#include "flat_map.h"

namespace torchblame {

class StackCache {
 public:
  explicit StackCache(Catalog& source) : catalog_(source) {}

  // `positions` is innermost first. Empty when a frame could not be read.
  template <class Memory>
  std::optional<Stack> resolve(Memory& memory, const std::vector<Position>& positions) {
    const uint64_t epoch = address_epoch.load(std::memory_order_acquire);
    if (epoch != epoch_) {
      epoch_ = epoch;
      children_.clear();
      path_.clear();
    }
    auto next = positions.rbegin();
    size_t shared = 0;
    while (shared < path_.size() && next != positions.rend() &&
           path_[shared].instruction == next->instruction && path_[shared].module == next->module) {
      ++shared;
      ++next;
    }
    path_.resize(shared);
    Stack stack = shared ? path_.back().stack : Stack{};
    for (; next != positions.rend() && !stack.in_compiler; ++next) {
      const Key key{stack.id, next->instruction, next->module};
      const Stack* known = children_.find(key);
      bool lasting = true;
      if (known) {
        stack = *known;
      } else if (!look_up(memory, key, *next, stack, lasting)) {
        return std::nullopt;
      }
      path_.push_back({lasting ? next->instruction : this, next->module, stack});
    }
    return stack;
  }

 private:
  struct Key {
    int32_t parent;
    const void *instruction, *module;
    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return reinterpret_cast<size_t>(key.instruction) + 31 * reinterpret_cast<size_t>(key.module) +
             size_t(key.parent) * 0x9E3779B1;
    }
  };
  struct Step {
    const void *instruction, *module;
    Stack stack;
  };

  template <class Memory>
  [[gnu::noinline]] bool look_up(Memory& memory, const Key& key, const Position& at, Stack& stack,
                                 bool& lasting) {
    std::lock_guard lock(catalog_.lock);
    const int32_t module = at.module ? catalog_.module_at(at.module) : kNone;
    const auto child = catalog_.child(memory, key.parent, at, module);
    if (!child) return false;
    stack = *child;
    lasting = !at.module || module != kNone;  // an unnamed module may get its name later
    if (lasting) children_.emplace(key, stack);
    return true;
  }

  Catalog& catalog_;
  uint64_t epoch_ = 0;
  FlatMap<Key, Stack, KeyHash> children_;
  std::vector<Step> path_;
};

struct Name {
  std::string text;
  int32_t id = kNone;
  bool is_backward_task = false;
  bool runs_gradient_formulas = false;  // in TorchScript; they have no line of the program's
};

class NameCache {
 public:
  // An operator's name has a fixed address, but a backward node's is a temporary.
  const Name& find(const char* text) {
    const Name*& recent = recent_[(reinterpret_cast<uintptr_t>(text) >> 4) % recent_.size()];
    if (!recent || std::strcmp(recent->text.c_str(), text) != 0) recent = &by_content(text);
    return *recent;
  }

  const Name& by_content(std::string_view text) {
    if (const auto* known = by_text_.find(text)) return **known;
    Name& name = names_.emplace_back();
    name.text = text;
    name.is_backward_task = text.starts_with("autograd::engine::evaluate_function");
    name.runs_gradient_formulas = text == "<backward op>";
    by_text_.emplace(name.text, &name);
    std::lock_guard lock(catalog.lock);
    name.id = catalog.names.id(name.text);
    return name;
  }

 private:
  std::deque<Name> names_;
  FlatMap<std::string_view, const Name*> by_text_;
  std::array<const Name*, 509> recent_{};
};

}  // namespace torchblame
