// A hash map in one array, for the paths of every operator and allocation: std::unordered_map would
// call malloc for each entry.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace torchblame {

template <class Key, class Value, class Hash = std::hash<Key>>
class FlatMap {
 public:
  // Pointers hold until the next change.
  Value* find(const Key& key) {
    if (slots_.empty()) return nullptr;
    Slot& slot = slots_[place_of(key)];
    return slot.used ? &slot.value : nullptr;
  }

  // Also says whether it was added. An entry that is there already stays as it is.
  std::pair<Value*, bool> emplace(const Key& key, const Value& value) {
    if (2 * (size_ + 1) > slots_.size()) grow();
    Slot& slot = slots_[place_of(key)];
    if (slot.used) return {&slot.value, false};
    slot = {key, value, true};
    ++size_;
    return {&slot.value, true};
  }

  // Hands the value to `last_look` first, if there is one.
  template <class Visit>
  void erase(const Key& key, Visit last_look) {
    if (slots_.empty()) return;
    size_t hole = place_of(key);
    if (!slots_[hole].used) return;
    last_look(slots_[hole].value);
    // Entries that had probed past the hole move up, so that no search ends too soon.
    for (size_t next = wrap(hole + 1); slots_[next].used; next = wrap(next + 1)) {
      if (wrap(next - home_of(slots_[next].key)) >= wrap(next - hole)) {
        slots_[hole] = slots_[next];
        hole = next;
      }
    }
    slots_[hole].used = false;
    --size_;
  }

  template <class Visit>
  void for_each(Visit visit) {
    for (Slot& slot : slots_) {
      if (slot.used) visit(slot.value);
    }
  }

  void clear() { *this = {}; }

 private:
  struct Slot {
    Key key{};
    Value value{};
    bool used = false;
  };

  size_t wrap(size_t place) const { return place & (slots_.size() - 1); }

  // Addresses hash to themselves, and their low bits are all alike.
  size_t home_of(const Key& key) const { return (Hash{}(key) * 0x9E3779B97F4A7C15ULL) >> shift_; }

  size_t place_of(const Key& key) const {
    size_t place = home_of(key);
    while (slots_[place].used && !(slots_[place].key == key)) place = wrap(place + 1);
    return place;
  }

  [[gnu::noinline]] void grow() {
    const auto old = std::exchange(slots_, std::vector<Slot>(size_t{1} << (65 - shift_)));
    --shift_;
    for (const Slot& slot : old) {
      if (slot.used) slots_[place_of(slot.key)] = slot;
    }
  }

  std::vector<Slot> slots_;
  size_t size_ = 0;
  int shift_ = 59;  // 64 less the bits of a place; the first array has 64 slots
};

}  // namespace torchblame
