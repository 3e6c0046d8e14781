// The core, as the bridge reaches it.
#pragma once

#include <exception>
#include <string>

#include "../boundary.h"

namespace torchblame {

inline Core core{};

inline Text text_of(const std::string& text) { return {text.data(), text.size()}; }

// torch would log an exception from a callback, once for each operator.
template <class Work>
void quietly(Work work) noexcept {
  try {
    work();
  } catch (const std::exception&) {
    core.note_lost_events();
  }
}

}  // namespace torchblame
