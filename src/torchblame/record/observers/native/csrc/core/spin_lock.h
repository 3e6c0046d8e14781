// For sections of a few dozen instructions on the path of every allocation, where a mutex's second
// atomic operation would show.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace torchblame {

class SpinLock {
 public:
  void lock() {
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries) {
      // Sleeping, unlike yielding, also lets a holder of lower priority run.
      if (tries > 200) std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace torchblame
