// Writes the heartbeat that store/heartbeat.py reads. Nothing here needs the GIL.
#pragma once

#include <sys/stat.h>

#include <cstdio>

#include "background.h"

namespace torchblame {

class JsonWriter {
 public:
  std::string text;

  void open(const char* key, char bracket) {
    begin(key);
    text += bracket;
  }
  void close(char bracket) { text += bracket; }

  // Null if negative.
  void number(const char* key, int64_t value) {
    begin(key);
    text += value < 0 ? "null" : std::to_string(value);
  }

  void string(const char* key, const std::string& value) {
    begin(key);
    text += '"';
    for (size_t i = 0; i < value.size(); ++i) {
      const auto byte = [&](size_t ahead) { return static_cast<uint8_t>(value[i + ahead]); };
      char escape[16];
      if (byte(0) == 0xED && i + 2 < value.size() && byte(1) >= 0xA0) {
        // A lone surrogate, from a path that isn't UTF-8, is spelt out as the tables have it.
        std::snprintf(escape, sizeof escape, "\\\\u%04x",
                      0xD000 | (byte(1) & 63) << 6 | (byte(2) & 63));
        text += escape;
        i += 2;
      } else if (byte(0) < 0x20 || byte(0) == '"' || byte(0) == '\\') {
        std::snprintf(escape, sizeof escape, "\\u%04x", byte(0));
        text += escape;
      } else {
        text += value[i];
      }
    }
    text += '"';
  }

 private:
  void begin(const char* key) {
    if (!text.empty() && text.back() != '{' && text.back() != '[') text += ',';
    if (key) ((text += '"') += key) += "\":";
  }
};

inline int64_t resident_bytes() {
  char text[64] = {};
  const int file = ::open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  if (file < 0) return kNone;
  const bool filled = ::read(file, text, sizeof text - 1) > 0;
  ::close(file);
  long long pages;
  return filled && std::sscanf(text, "%*s %lld", &pages) == 1 ? pages * getpagesize() : kNone;
}

// The clock that pthread_getcpuclockid would give, from the thread's id alone.
inline int64_t thread_cpu_ns(int64_t thread) {
  timespec used;
  const auto clock = static_cast<clockid_t>(~static_cast<uint32_t>(thread) << 3 | 6);
  return clock_gettime(clock, &used) == 0 ? used.tv_sec * 1'000'000'000LL + used.tv_nsec : kNone;
}

// Has a thread of its own, so that a slow disk costs no samples.
class HeartbeatFile {
 public:
  explicit HeartbeatFile(std::string path) : path_(std::move(path)) {
    thread_.start([this] { run(); });
  }

  void replace_with(std::string text) {
    {
      std::lock_guard lock(thread_.lock);
      waiting_ = std::move(text);
    }
    thread_.changed.notify_one();
  }

 private:
  void run() {
    std::unique_lock lock(thread_.lock);
    while (true) {
      thread_.changed.wait(lock, [this] { return thread_.ended || !waiting_.empty(); });
      if (thread_.ended) return;
      const std::string text = std::exchange(waiting_, {});
      lock.unlock();
      write(text);
      lock.lock();
    }
  }

  // A failure is left for the recording's own writer to report.
  void write(const std::string& text) {
    if (!std::exchange(has_folder_, true)) make_folders();
    const int file = ::open(draft_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, mode());
    if (file < 0) return;
    const bool whole = ::write(file, text.data(), text.size()) == ssize_t(text.size());
    if (::close(file) != 0 || !whole || std::rename(draft_.c_str(), path_.c_str()) != 0) {
      unlink(draft_.c_str());
    }
  }

  // No more readable than the recording beside it.
  mode_t mode() const {
    struct stat beside;
    const std::string description = path_.substr(0, path_.rfind('/')) + "/process.json";
    return stat(description.c_str(), &beside) == 0 ? beside.st_mode & 0666 : 0600;
  }

  void make_folders() {
    for (size_t end = path_.find('/', 1); end != path_.npos; end = path_.find('/', end + 1)) {
      mkdir(path_.substr(0, end).c_str(), 0777);
    }
  }

  const std::string path_, draft_ = path_ + ".draft";
  std::string waiting_;
  bool has_folder_ = false;
  BackgroundThread thread_;
};

}  // namespace torchblame
