// Events are stamped with the cycle counter, which costs a fraction of clock_gettime, and are
// converted to CLOCK_MONOTONIC when they are drained.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace torchblame {

using Ticks = int64_t;

inline int64_t monotonic_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

#if defined(__x86_64__)
inline const bool kSteadyCounter = [] {
  unsigned a, b, c, d;
  return __get_cpuid(0x80000007, &a, &b, &c, &d) && (d & (1u << 8));
}();

inline Ticks ticks() {
  return kSteadyCounter ? static_cast<Ticks>(__builtin_ia32_rdtsc()) : monotonic_ns();
}
#else
inline Ticks ticks() { return monotonic_ns(); }
#endif

// Interpolates between moments at which both clocks were read, so no drift builds up.
class Timeline {
 public:
  void anchor() {
    Anchor best{};
    Ticks narrowest = INT64_MAX;
    for (int attempt = 0; attempt < 5; ++attempt) {  // one reading may be preempted
      const Ticks before = ticks();
      const int64_t ns = monotonic_ns();
      const Ticks width = ticks() - before;
      if (width < narrowest) {
        narrowest = width;
        best = {before + width / 2, ns};
      }
    }
    if (!anchors_.empty() && best.at <= anchors_.back().at) return;
    if (anchors_.size() == kMostAnchors) {
      anchors_.erase(anchors_.begin() + 1, anchors_.begin() + kMostAnchors / 2);
      segment_ = 0;
    }
    anchors_.push_back(best);
  }

  // Needs two anchors.
  int64_t to_ns(Ticks at) {
    if (segment_ == 0 || at < anchors_[segment_ - 1].at || at > anchors_[segment_].at) {
      const auto next = std::partition_point(anchors_.begin() + 1, anchors_.end() - 1,
                                             [at](const Anchor& a) { return a.at < at; });
      segment_ = next - anchors_.begin();
      slope_ = double(next->ns - next[-1].ns) / double(next->at - next[-1].at);
    }
    const Anchor& from = anchors_[segment_ - 1];
    return from.ns + static_cast<int64_t>(double(at - from.at) * slope_);
  }

 private:
  struct Anchor {
    Ticks at;
    int64_t ns;
  };
  static constexpr size_t kMostAnchors = 4096;
  std::vector<Anchor> anchors_;
  size_t segment_ = 0;
  double slope_ = 1;
};

}  // namespace torchblame
