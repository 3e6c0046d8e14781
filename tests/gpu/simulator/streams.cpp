// Streams, events and graphs.
#include "machine.h"

using namespace simgpu;

namespace {

constexpr auto kNoId = uint32_t(-1);
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// A query or a wait, from any thread, spoils a capture in the global mode.
bool spoils_capture() {
  LOCKED;
  bool spoiled = false;
  for (Graph* graph : machine().captures) {
    if (graph->forbids_other_calls && thread_mode == cudaStreamCaptureModeGlobal) {
      spoiled = graph->spoiled = true;
    }
  }
  return spoiled;
}

SharedSpan last_in(const Stream& stream) {
  LOCKED;
  return stream.last;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int) {
  LOCKED;
  *handle = reinterpret_cast<cudaStream_t>(
      use_device().streams.emplace_back(new Stream{current_device, machine().next_id++}));
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}
cudaError_t cudaStreamQuery(cudaStream_t handle) {
  CALL(cudaStreamQuery_v3020);
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  return has_ended(last_in(stream_of(handle))) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  CALL(cudaStreamSynchronize_v3020);
  const Stream& stream = stream_of(handle);
  if (spoils_capture() || stream.capture) return fail(cudaErrorStreamCaptureUnsupported);
  ++machine().synchronisations;
  wait_for(last_in(stream));
  trace_wait(call, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_SYNCHRONIZE, stream.device, stream.id,
             kNoId);
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  CALL(cudaDeviceSynchronize_v3020);
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  ++machine().synchronisations;
  std::vector<SharedSpan> lasts;
  {
    LOCKED;
    for (Stream* stream : use_device().streams) lasts.push_back(stream->last);
  }
  std::ranges::for_each(lasts, wait_for);
  trace_wait(call, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_CONTEXT_SYNCHRONIZE, current_device, kNoId,
             kNoId);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  use_device();
  *handle = reinterpret_cast<cudaEvent_t>(new Event{machine().next_id++});
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete &event_of(handle);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  CALL(cudaEventRecord_v3020);
  LOCKED;
  Stream& stream = stream_of(on);
  Event& event = event_of(handle);
  event = {event.id, stream.device, add_task(stream, now(), 0, nullptr), stream.capture};
  trace_event(call, stream, event);
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) {
  return cudaEventRecord(handle, on);
}
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  if (event_of(handle).capture) return fail(cudaErrorCapturedEvent);
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  return has_ended(event_of(handle).at) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  CALL(cudaEventSynchronize_v3020);
  if (spoils_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  ++machine().synchronisations;
  const Event& event = event_of(handle);
  wait_for(event.at);
  trace_wait(call, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_EVENT_SYNCHRONIZE, event.device, kNoId,
             event.id);
  return cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const cudaError_t status = cudaEventQuery(end);
  *ms = (event_of(end).at->end - event_of(start).at->end) / 1e6;
  return status;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t waited, unsigned) {
  CALL(cudaStreamWaitEvent_v3020);
  LOCKED;
  Stream& stream = stream_of(handle);
  const Event& event = event_of(waited);
  if (event.capture) stream.capture = event.capture;
  add_task(stream, 0, 0, [at = event.at](Ns) { return at->end; });
  trace_wait(call, CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT, stream.device, stream.id,
             event.id);
  return cudaSuccess;
}

// Graphs. A replay runs all of its work in a row, on one stream.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  LOCKED;
  Graph* graph = new Graph{{}, machine().next_id++, mode == cudaStreamCaptureModeGlobal};
  machine().captures.insert(stream_of(handle).capture = graph);
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  LOCKED;
  Graph* captured = stream_of(handle).capture;
  for (Stream* stream : use_device().streams) {
    if (stream->capture == captured) stream->capture = nullptr;
  }
  machine().captures.erase(captured);
  *graph = reinterpret_cast<cudaGraph_t>(captured);
  return captured->spoiled ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  *status = stream_of(handle).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Graph* capture = stream_of(handle).capture;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(handle, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Graph*>(graph)->work.size();
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph,
                                          unsigned long long) {
  *exec = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t stream) {
  CALL(cudaGraphLaunch_v10000);
  for (const Work& work : reinterpret_cast<Graph*>(exec)->work) enqueue(call, stream, work);
  return cudaSuccess;
}

}  // extern "C"

SUCCEED(cudaStreamDestroy)
SUCCEED(cudaGraphDestroy)
SUCCEED(cudaGraphExecDestroy)
SUCCEED(cudaUserObjectCreate)
SUCCEED(cudaUserObjectRelease)
SUCCEED(cudaGraphRetainUserObject)
