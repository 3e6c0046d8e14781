// NCCL between the ranks of one machine. A collective is a kernel that ends once every member's
// stream has reached it, so one that a rank never joins stays unfinished while the host runs on.
// No values pass between ranks: each gets its own back, as if all had the same.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <numeric>
#include <thread>

#include "machine.h"

using namespace simgpu;

namespace {

constexpr int kMostRanks = 8, kRing = 256;
constexpr int kChannels =
    1 + kMostRanks * kMostRanks;  // collectives, then each sender and receiver
constexpr Ns kLatency = 10'000;
constexpr size_t kBytesANs = 10;

struct Arrival {
  std::atomic<uint64_t> number;  // written last; counts from 1
  uint64_t signature;
  Ns time;
};

struct Split {
  std::atomic<uint64_t> number;
  int color, key;
  ncclUniqueId id;
};

// What a communicator's members share.
struct Board {
  std::atomic<int> joined;
  Split splits[kRing][kMostRanks];
  Arrival arrivals[kChannels][kRing][kMostRanks];
};

}  // namespace

struct ncclComm {
  Board* board;
  int rank, size;
  uint64_t issued[kChannels] = {}, splits = 0;
  std::atomic<bool> aborted = false;
};

namespace {

struct Operation {
  ncclComm* comm;
  const char* kernel;
  size_t bytes;
  std::vector<int> members;
  int channel;
  uint64_t number;

  // Members that disagree on what it is wait for each other for good.
  uint64_t signature() const { return std::hash<std::string_view>()(kernel) + bytes; }

  void arrive(Ns time) const {
    Arrival& own = comm->board->arrivals[channel][number % kRing][comm->rank];
    if (own.number == number) return;
    own.signature = signature(), own.time = time;
    own.number = number;
  }

  Ns last_arrival() const {
    if (comm->aborted) return now();
    Ns last = 0;
    for (const int member : members) {
      const Arrival& other = comm->board->arrivals[channel][number % kRing][member];
      if (other.number != number || other.signature != signature()) return kUnknown;
      last = std::max(last, other.time);
    }
    return last;
  }
};

thread_local int open_groups = 0;
thread_local std::map<Stream*, std::vector<Operation>> grouped;

// A group's operations on one stream are one kernel.
void launch_grouped() {
  for (const auto& [stream, operations] : std::exchange(grouped, {})) {
    CALL(cudaLaunchKernelExC_v11060);
    Work work{CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, operations[0].kernel, kLatency};
    for (const Operation& operation : operations) work.duration += operation.bytes / kBytesANs;
    work.gate = [operations](Ns reached) {
      for (const Operation& operation : operations) operation.arrive(reached);
      for (const Operation& operation : operations)
        reached = std::max(reached, operation.last_arrival());
      return reached;
    };
    enqueue(call, reinterpret_cast<cudaStream_t>(stream), work);
  }
}

ncclResult_t issue(ncclComm* comm, cudaStream_t stream, const char* kernel, size_t bytes,
                   std::vector<int> members, int channel) {
  grouped[&stream_of(stream)].push_back(
      {comm, kernel, bytes, members, channel, ++comm->issued[channel]});
  if (!open_groups) launch_grouped();
  return ncclSuccess;
}

size_t size_of(size_t count, ncclDataType_t type) {
  constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // in the enumeration's order
  return count * kSizes[type];
}

ncclResult_t collective(const char* kernel, const void* from, void* to, size_t bytes, int copies,
                        ncclComm* comm, cudaStream_t stream) {
  for (int i = 0; from && to && i < copies && bytes <= kCopiedBytes; ++i) {
    memmove(static_cast<char*>(to) + i * bytes, from, bytes);
  }
  std::vector<int> members(comm->size);
  std::iota(members.begin(), members.end(), 0);
  return issue(comm, stream, kernel, bytes, members, 0);
}

ncclResult_t transfer(int sender, int receiver, size_t bytes, ncclComm* comm, cudaStream_t stream) {
  // A rank's transfer to itself is one operation for each end, with nobody to wait for.
  const auto members = sender == receiver ? std::vector<int>{} : std::vector{sender, receiver};
  return issue(comm, stream, "ncclDevKernel_SendRecv", bytes, members,
               1 + sender * kMostRanks + receiver);
}

ncclComm* join(const ncclUniqueId& id, int rank, int size) {
  // A rank's streams move on, and so let others go, also while its host makes no call.
  static std::once_flag once;
  std::call_once(once, [] {
    std::thread([] {
      for (;; pause_briefly()) release_held_up();
    }).detach();
  });
  const int file = open(id.internal, O_RDWR | O_CLOEXEC);
  void* shared = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (shared == MAP_FAILED || size > kMostRanks) return nullptr;
  auto* comm = new ncclComm{static_cast<Board*>(shared), rank, size};
  ++comm->board->joined;
  return comm;
}

}  // namespace

extern "C" {

// The id is the path of a file in this process's memory, so nothing is left behind.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const int file = memfd_create("simulated nccl", MFD_CLOEXEC);
  *id = {};
  snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(Board)) ? ncclSystemError : ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  use_device();
  if (!(*comm = join(id, rank, size))) return ncclSystemError;
  while ((*comm)->board->joined < size) pause_briefly();
  return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  for (int rank = 0; rank < size; ++rank) {
    use_device(devices ? devices[rank] : rank);
    if (!(comms[rank] = join(id, rank, size))) return ncclSystemError;
  }
  return ncclSuccess;
}
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  const uint64_t number = ++parent->splits;
  Split* all = parent->board->splits[number % kRing];
  Split& own = all[parent->rank];
  own.color = color, own.key = key;
  ncclGetUniqueId(&own.id);
  own.number = number;
  std::vector<std::pair<int, int>> members;  // keys and ranks in the parent
  for (int rank = 0; rank < parent->size; ++rank) {
    while (all[rank].number != number) pause_briefly();
    if (all[rank].color == color) members.emplace_back(all[rank].key, rank);
  }
  *comm = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  std::ranges::sort(members);
  const int rank = std::ranges::find(members, std::pair{key, parent->rank}) - members.begin();
  return ncclCommInitRank(comm, members.size(), all[members[0].second].id, rank);
}
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->aborted = true;
  return ncclSuccess;
}
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGroupStart() {
  ++open_groups;
  return ncclSuccess;
}
ncclResult_t ncclGroupEnd() {
  if (!--open_groups) launch_grouped();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclDevKernel_AllReduce", from, to, size_of(count, type), 1, comm, stream);
}
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t,
                        int, ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclDevKernel_Reduce", from, to, size_of(count, type), 1, comm, stream);
}
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclDevKernel_ReduceScatter", from, to, size_of(count, type), 1, comm, stream);
}
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclDevKernel_AllGather", from, to, size_of(count, type), comm->size, comm,
                    stream);
}
ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclDevKernel_SendRecv", from, to, size_of(count, type) * comm->size, 1, comm,
                    stream);
}
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclDevKernel_Broadcast", from, to, size_of(count, type), 1, comm, stream);
}
ncclResult_t ncclBcast(void* values, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(values, values, count, type, root, comm, stream);
}
ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return transfer(comm->rank, peer, size_of(count, type), comm, stream);
}
ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return transfer(peer, comm->rank, size_of(count, type), comm, stream);
}

}  // extern "C"

SUCCEED(ncclCommDestroy)
SUCCEED(ncclCommFinalize)
SUCCEED(ncclCommRegister)
SUCCEED(ncclCommDeregister)
