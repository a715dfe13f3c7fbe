// The state of the empty GPU, which the stand-ins for CUDA's libraries share.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#define EXPORT extern "C" __attribute__((visibility("default")))

// counters.py has the same fields, in the same order.
struct Counters {
  long launches;
  long captured_launches;
  long replays;
  long waits;
  long illegal_calls;
  long used_bytes;    // all of the card's memory that is taken
  long peak_bytes;    // the most that has been taken at once
  long mapped_bytes;  // the part that was taken through cuMemCreate, as arenas do
  long copies_values;  // Python sets this to make a copy to the host return what was uploaded
  void (*before_mapping)();  // called before mapped_bytes changes
  void (*on_launch)();       // Python sets these two while it looks for call sites
  void (*on_wait)();
};

extern "C" Counters empty_gpu_counters;

// The card, as cards.py describes it in the environment.
struct Card {
  const char* name;
  int capability;  // 90 for sm_90
  size_t memory;
  int shared_memory;  // the most that a block can ask for
  int processors;
  int threads_per_processor;
};

const Card& card();
int card_attribute(int attribute);

constexpr int CUDA_VERSION_NUMBER = 13000;
constexpr size_t PAGE = 2 << 20;

extern thread_local int current_device;
extern thread_local cudaError_t last_error;

// Returns a handle that differs from all earlier ones.
void* new_handle();

// Memory. Addresses are reserved on the host, and cost nothing until they are touched.
enum class Kind { unknown, pinned, device };
char* reserve_addresses(size_t size, int protection);
void add_range(void* start, size_t size, Kind kind);
size_t remove_range(void* start);
Kind kind_of(const void* address);
bool take_memory(size_t size);
void return_memory(size_t size);

// The rules of capture. Each returns cudaSuccess or the error that CUDA would give.
bool is_capturing();
cudaError_t refuse_during_capture(const char* call);
cudaError_t refuse_unless_relaxed(const char* call);
cudaError_t count_launch(void* stream, size_t x, size_t y, size_t z);

// Returns the stand-in for a function of the driver, or null.
void* find_function(const char* name);
