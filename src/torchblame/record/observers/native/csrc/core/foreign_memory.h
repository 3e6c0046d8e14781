// Reads memory that another thread may free at any moment. The kernel does the copying, so a bad
// address is an error and not a crash.
#pragma once

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace torchblame {

class ForeignMemory {
 public:
  explicit ForeignMemory(bool through_pipe) {
    const char probe = 1;
    char seen;
    if (through_pipe || !fetch(&probe, &seen, 1)) {  // sandboxes may forbid process_vm_readv
      if (pipe2(pipe_, O_CLOEXEC | O_NONBLOCK) != 0) pipe_[0] = pipe_[1] = -1;
    }
  }
  ForeignMemory(const ForeignMemory&) = delete;

  ~ForeignMemory() {
    for (int end : pipe_) {
      if (end >= 0) close(end);
    }
  }

  // Pages are kept until the next call, since a thread's frames lie side by side.
  void refresh() { pages_used_ = 0; }

  template <class T>
  bool read(const T* from, T& to) {
    return copy(from, &to, sizeof to);
  }

  bool copy(const void* from, void* to, size_t size) {
    auto address = reinterpret_cast<uintptr_t>(from);
    for (auto* out = static_cast<char*>(to); size > 0;) {
      const size_t offset = address % kPageBytes;
      const size_t part = std::min(size, kPageBytes - offset);
      const char* bytes = page(address - offset);
      if (!bytes) return false;
      std::memcpy(out, bytes + offset, part);
      out += part;
      address += part;
      size -= part;
    }
    return true;
  }

 private:
  static constexpr size_t kPageBytes = 2048;  // divides every system's page size
  static constexpr size_t kPages = 16;

  const char* page(uintptr_t address) {
    for (size_t i = 0; i < std::min(pages_used_, kPages); ++i) {
      if (addresses_[i] == address) return pages_[i].data();
    }
    const size_t slot = pages_used_ % kPages;
    if (!fetch(reinterpret_cast<const void*>(address), pages_[slot].data(), kPageBytes)) {
      return nullptr;
    }
    ++pages_used_;
    addresses_[slot] = address;
    return pages_[slot].data();
  }

  // Raw system calls, because sanitizers' wrappers would object to reading freed memory.
  bool fetch(const void* from, void* to, size_t size) {
    const auto wanted = static_cast<long>(size);
    if (pipe_[1] < 0) {
      const iovec local{to, size}, remote{const_cast<void*>(from), size};
      return syscall(SYS_process_vm_readv, pid_, &local, 1L, &remote, 1L, 0L) == wanted;
    }
    const long written = syscall(SYS_write, pipe_[1], from, size);
    return written > 0 && ::read(pipe_[0], to, written) == wanted;
  }

  const pid_t pid_ = getpid();
  int pipe_[2] = {-1, -1};
  size_t pages_used_ = 0;
  std::array<uintptr_t, kPages> addresses_{};
  std::array<std::array<char, kPageBytes>, kPages> pages_;
};

}  // namespace torchblame
