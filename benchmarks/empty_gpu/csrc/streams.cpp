// Streams, events, graphs and launches. Nothing runs, but calls are counted, and the rules of capture are kept.
#include <cstdio>
#include <mutex>
#include <set>
#include <utility>

#include "device.h"

namespace {

constexpr size_t LARGEST_GRID_Y_OR_Z = 65535;

// These are never destroyed, because torch still calls CUDA while the process exits.
auto& capturing_streams = *new std::set<void*>;
auto& captured_events = *new std::set<void*>;
auto& mutex = *new std::recursive_mutex;

unsigned long long capture_id;
thread_local bool thread_is_capturing;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

struct LaunchConfiguration {
  dim3 grid;
  dim3 block;
  size_t shared_memory;
  void* stream;
};
thread_local LaunchConfiguration pushed;

bool is_captured(void* stream) {
  std::lock_guard lock(mutex);
  return capturing_streams.count(stream);
}

void count_wait() {
  empty_gpu_counters.waits++;
  if (empty_gpu_counters.on_wait) empty_gpu_counters.on_wait();
}

template <typename Handle>
cudaError_t create(Handle* handle) {
  *handle = static_cast<Handle>(new_handle());
  return cudaSuccess;
}

}  // namespace

bool is_capturing() { return thread_is_capturing; }

cudaError_t refuse_during_capture(const char* call) {
  if (!thread_is_capturing) return cudaSuccess;
  empty_gpu_counters.illegal_calls++;
  fprintf(stderr, "[empty GPU] illegal during capture: %s\n", call);
  return last_error = cudaErrorStreamCaptureUnsupported;
}

cudaError_t refuse_unless_relaxed(const char* call) {
  return capture_mode == cudaStreamCaptureModeRelaxed ? cudaSuccess : refuse_during_capture(call);
}

cudaError_t count_launch(void* stream, size_t x, size_t y, size_t z) {
  if (!x || !y || !z || y > LARGEST_GRID_Y_OR_Z || z > LARGEST_GRID_Y_OR_Z) {
    fprintf(stderr, "[empty GPU] a grid of %zu x %zu x %zu is invalid\n", x, y, z);
    return last_error = cudaErrorInvalidConfiguration;
  }
  empty_gpu_counters.launches++;
  if (empty_gpu_counters.on_launch) empty_gpu_counters.on_launch();
  if (!is_captured(stream)) return refuse_unless_relaxed("a launch on another stream");
  empty_gpu_counters.captured_launches++;
  return cudaSuccess;
}

// Streams

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count_wait();
  if (is_captured(stream)) return refuse_during_capture("cudaStreamSynchronize");
  return refuse_unless_relaxed("cudaStreamSynchronize");
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  count_wait();
  return refuse_during_capture("cudaDeviceSynchronize");
}

// Events

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::lock_guard lock(mutex);
  if (is_captured(stream)) {
    captured_events.insert(event);
  } else {
    captured_events.erase(event);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

// A stream that waits for a captured event joins the capture.
EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  std::lock_guard lock(mutex);
  if (thread_is_capturing && captured_events.count(event)) capturing_streams.insert(stream);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t) { return refuse_during_capture("cudaEventSynchronize"); }

EXPORT cudaError_t cudaEventQuery(cudaEvent_t) { return refuse_unless_relaxed("cudaEventQuery"); }

// Autotuners divide by this time, so it is not 0.
EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 5;
  return cudaSuccess;
}

// Graphs

EXPORT cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  std::lock_guard lock(mutex);
  capturing_streams.insert(stream);
  thread_is_capturing = true;
  capture_id++;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  std::lock_guard lock(mutex);
  capturing_streams.clear();
  thread_is_capturing = false;
  return create(graph);
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                            const cudaGraphEdgeData**, size_t* dependencies) {
  static void* graph_under_capture = new_handle();
  if (id) *id = capture_id;
  if (graph) *graph = static_cast<cudaGraph_t>(graph_under_capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

// torch warns of a graph without nodes.
EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t, unsigned long long) {
  return create(executable);
}

EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  empty_gpu_counters.replays++;
  return cudaSuccess;
}

// Launches. nvcc turns <<<...>>> into calls of the functions whose names begin with two underscores.

EXPORT cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return count_launch(stream, grid.x, grid.y, grid.z);
}

EXPORT cudaError_t __cudaLaunchKernel(const void*, dim3 grid, dim3, void**, size_t, cudaStream_t stream) {
  return count_launch(stream, grid.x, grid.y, grid.z);
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, void* stream) {
  pushed = {grid, block, shared_memory, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_memory = pushed.shared_memory;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
