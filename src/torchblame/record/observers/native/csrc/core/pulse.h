// Looks at every thread's stack some 55 times a second, for the whole run and without the GIL.
//
// It has a catalog of its own, so it needs no open recording and never holds up an operator.
#pragma once

#include <chrono>
#include <random>

#include "caches.h"
#include "clock.h"
#include "columns.h"
#include "heartbeat.h"

namespace torchblame {

// How far the loop has come.
struct Progress {
  std::string stage;
  int64_t steps = 0, loop_thread = kNone;
  int64_t last_step_ns = kNone, longest_pause_ns = kNone;
};

class Pulse {
 public:
  struct Settings {
    std::string heartbeat_path;
    bool counts;  // if not, it serves the heartbeat alone, and ticks less often
    bool with_stacks, through_pipe;
  };

  Catalog stack_names;

  // With the GIL.
  Pulse(const Settings& settings, std::string identity, CompilerEntries compiler_entries)
      : settings_(settings),
        memory_(settings.through_pipe),
        file_(settings.heartbeat_path),
        identity_(std::move(identity)) {
    stack_names.compiler_entries = std::move(compiler_entries);
    stack_names.most_stacks = kMostStacks;
    progress_.loop_thread = syscall(SYS_gettid);
    thread_.start([this] { run(); });
  }

  // JSON, which goes into each heartbeat as it is.
  void set_identity(std::string identity) {
    std::lock_guard lock(thread_.lock);
    identity_ = std::move(identity);
  }

  void set_stage(std::string_view stage) {
    std::lock_guard lock(thread_.lock);
    progress_.stage = stage;
  }

  void note_step(int64_t thread, int64_t end_ns) {
    std::lock_guard lock(thread_.lock);
    if (progress_.steps++) {
      progress_.longest_pause_ns =
          std::max(progress_.longest_pause_ns, end_ns - progress_.last_step_ns);
    }
    progress_.last_step_ns = end_ns;
    progress_.loop_thread = thread;
  }

  // With the GIL: the samples since the last call, and the stacks that are new with them.
  PyObject* take() {
    std::unique_lock lock(thread_.lock);
    const std::vector<Sample> taken = std::exchange(samples_, {});
    lock.unlock();
    Columns<int64_t, int64_t, int64_t, int64_t> samples;
    for (const Sample& s : taken) samples.add(s.time_ns, s.weight_ns, s.thread, s.stack);
    Columns<int64_t, std::string, std::string, int64_t> stacks;
    std::unique_lock naming(stack_names.lock);
    stack_names.stacks.drain([&](int32_t, const auto& row) {
      const auto [file, function, line, kind] = stack_names.frames[std::get<1>(row)];
      const auto& texts = stack_names.frame_texts;
      stacks.add(std::get<0>(row), texts[file], texts[function], line);
    });
    naming.unlock();
    return Py_BuildValue("NN", samples.to_python(), stacks.to_python());
  }

 private:
  static constexpr int64_t kBeatNs = 1'500'000'000, kFirstBeatNs = 1'000'000'000;
  // Threads that have stood still this long are looked at less often; the loop's never is.
  static constexpr int64_t kIdleNs = 1'000'000'000, kIdleTickNs = 100'000'000;
  static constexpr size_t kMostStacks = 200'000, kMostSamples = 1 << 18, kMostFramesShown = 200;

  struct Sample {
    int64_t time_ns, weight_ns, thread;
    int32_t stack;
  };

  struct Watched {
    std::vector<Position> positions;  // innermost first
    std::vector<int64_t> since_ns;    // outermost first: when each frame came to where it is
    int64_t sampled_ns, listed_ns;
    int32_t stack = kNone;
    size_t last_sample = SIZE_MAX;
  };

  void run() {
    ask_for_prompt_wakeups();
    std::minstd_rand random(static_cast<uint32_t>(ticks()));
    // Jitter keeps the samples from locking on to a loop's period.
    std::uniform_int_distribution<int> microseconds(11'000, 25'000);
    const int slowness = !settings_.with_stacks ? 20 : settings_.counts ? 1 : 6;
    int64_t previous_ns = monotonic_ns(), next_beat_ns = previous_ns + kFirstBeatNs;
    std::unique_lock lock(thread_.lock);
    const auto pause = [&] { return std::chrono::microseconds(slowness * microseconds(random)); };
    while (!thread_.changed.wait_for(lock, pause(), [this] { return thread_.ended; })) {
      const int64_t loop_thread = progress_.loop_thread, now_ns = monotonic_ns();
      const bool beats = now_ns >= next_beat_ns;
      lock.unlock();
      try {
        if (settings_.with_stacks) tick(previous_ns, now_ns, loop_thread, beats);
        if (beats) file_.replace_with(heartbeat(now_ns));
      } catch (const std::exception&) {
        // Out of memory: the next tick stands for this one too.
      }
      previous_ns = now_ns;
      if (beats) next_beat_ns = now_ns + kBeatNs;
      lock.lock();
    }
  }

  void tick(int64_t previous_ns, int64_t now_ns, int64_t loop_thread, bool everyone) {
    for_each_thread(memory_, oldest_, [&](const PyThreadState* state, int64_t id) {
      Watched& thread = watched_.try_emplace(id, Watched{{}, {}, previous_ns, 0}).first->second;
      thread.listed_ns = now_ns;
      const bool idle = !thread.since_ns.empty() && now_ns - thread.since_ns.back() > kIdleNs;
      if (everyone || id == loop_thread || !idle || now_ns - thread.sampled_ns > kIdleTickNs) {
        look_at(state, id, thread, now_ns);
      }
    });
    std::erase_if(watched_, [&](const auto& entry) { return entry.second.listed_ns != now_ns; });
  }

  // After a torn reading, the next one stands for both.
  void look_at(const PyThreadState* state, int64_t id, Watched& thread, int64_t now_ns) {
    if (!walk(memory_, top_frame(memory_, state), kMostFrames, positions_, false)) return;
    const auto moved = std::mismatch(
        positions_.rbegin(), positions_.rend(), thread.positions.rbegin(), thread.positions.rend(),
        [](const Position& a, const Position& b) { return a.instruction == b.instruction; });
    thread.since_ns.resize(moved.first - positions_.rbegin());
    thread.since_ns.resize(positions_.size(), now_ns);
    thread.positions = positions_;
    if (!settings_.counts) {
      thread.sampled_ns = now_ns;
      return;
    }
    fold_imports(positions_);
    const auto stack = stacks_.resolve(memory_, positions_);
    if (!stack) return;
    const int64_t weight_ns = now_ns - std::exchange(thread.sampled_ns, now_ns);
    if (stack->id != kNone) add({now_ns, weight_ns, id, stack->id}, thread.last_sample);
  }

  // Nobody takes the samples while a stuck thread holds the GIL, so at last they run together.
  void add(const Sample& sample, size_t& last) {
    std::lock_guard lock(thread_.lock);
    if (samples_.size() < kMostSamples) {
      last = samples_.size();
      samples_.push_back(sample);
    } else if (last < samples_.size() && samples_[last].thread == sample.thread) {
      samples_[last].weight_ns += sample.weight_ns;
    }
  }

  std::string heartbeat(int64_t now_ns) {
    timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    std::unique_lock lock(thread_.lock);
    const Progress progress = progress_;
    JsonWriter json{"{\"process\":" + identity_};
    lock.unlock();
    const int64_t wall_ns = wall.tv_sec * 1'000'000'000LL + wall.tv_nsec;
    json.number("wall_ns", wall_ns);
    if (!progress.stage.empty()) json.string("stage", progress.stage);
    json.number("steps", progress.steps);
    json.number("last_step_wall_ns",
                progress.steps ? wall_ns - (monotonic_ns() - progress.last_step_ns) : kNone);
    json.number("longest_pause_ns", progress.longest_pause_ns);
    json.number("resident_bytes", resident_bytes());
    json.number("loop_thread", progress.loop_thread);
    json.open("threads", '[');
    for (const auto& [id, thread] : watched_) {
      if (!thread.positions.empty()) describe(json, id, thread, now_ns);
    }
    json.close(']');
    json.close('}');
    return std::move(json.text);
  }

  void describe(JsonWriter& json, int64_t id, const Watched& thread, int64_t now_ns) {
    json.open(nullptr, '{');
    json.number("id", id);
    json.number("cpu_ns", thread_cpu_ns(id));
    json.open("stack", '[');
    memory_.refresh();
    std::lock_guard lock(stack_names.lock);
    const size_t depth = thread.positions.size();
    for (size_t level = depth - std::min(depth, kMostFramesShown); level < depth; ++level) {
      const auto place = stack_names.place_of(memory_, thread.positions[depth - 1 - level]);
      if (!place) continue;
      json.open(nullptr, '{');
      json.string("file", stack_names.frame_texts[place->file]);
      json.number("line", std::max(place->line, 0));
      json.string("function", stack_names.frame_texts[place->function]);
      json.number("unchanged_ns", now_ns - thread.since_ns[level]);
      json.close('}');
    }
    json.close(']');
    json.close('}');
  }

  const Settings settings_;
  const PyThreadState* const oldest_ = oldest_thread_state();
  ForeignMemory memory_;
  StackCache stacks_{stack_names};
  std::vector<Position> positions_;
  std::map<int64_t, Watched> watched_;
  HeartbeatFile file_;

  // Under the thread's lock
  std::string identity_;
  Progress progress_;
  std::vector<Sample> samples_;
  BackgroundThread thread_;
};

inline Pulse* pulse = nullptr;  // changed only with the GIL

}  // namespace torchblame
