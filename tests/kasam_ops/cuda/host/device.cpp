// A pretend card. Blocks run one after another, and a block's threads are fibers that switch only
// at barriers and shuffles, so each runs as far ahead of the others as CUDA would allow.
//
// It is stricter than a card. Shared memory starts as NaN, an asynchronous copy lands only when it
// is waited for, and a barrier that some thread skips is an error. Running in reverse order
// changes the result of any race.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks

#include <cxxabi.h>
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cuda_pipeline.h"
#include "cuda_runtime.h"

constexpr size_t kSharedBytes = 256 << 10, kGuardBytes = 16 << 10, kStackBytes = 64 << 10;
constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr unsigned char kPoison = 0xff;

dim3 threadIdx, blockIdx, blockDim;

namespace kasam::cuda {
uint4 shared_memory[kSharedBytes / sizeof(uint4)];
}

namespace {

enum class Stop { kBarrier, kShuffle, kEnd };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Thread {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  Stop stop;
  float offered, exchanged;
  std::vector<Copy> copies;
  size_t committed;
};

int processors, shared_limit, current_device;
bool reversed;
std::string error, launches;
std::map<const void*, size_t> shared_allowed;

Thread threads[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* body;

void pause_at(Stop stop) {
  Thread& thread = threads[threadIdx.x];
  thread.stop = stop;
  if (!_setjmp(thread.context)) _longjmp(scheduler, 1);
}

void serve_blocks() {
  for (;;) {
    (*body)();
    fake::require(threads[threadIdx.x].copies.empty(), "a thread ended with a copy in flight");
    pause_at(Stop::kEnd);
  }
}

// swapcontext makes a system call, so it only starts a fiber.
void resume(unsigned index) {
  Thread& thread = threads[index];
  threadIdx = index;
  if (_setjmp(scheduler)) return;
  if (thread.stack) _longjmp(thread.context, 1);
  thread.stack.reset(new char[kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = thread.stack.get();
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, serve_blocks, 0);
  setcontext(&start);
}

unsigned in_order(unsigned index, unsigned count) { return reversed ? count - 1 - index : index; }

bool agree(const Thread* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Thread& t) { return t.stop == first->stop; });
}

void run_to_barrier(unsigned warp) {
  Thread* lanes = threads + warp * kWarp;
  do {
    for (unsigned lane = 0; lane < kWarp; ++lane) lanes[lane].exchanged = lanes[lane].offered;
    for (unsigned lane = 0; lane < kWarp; ++lane) resume(warp * kWarp + in_order(lane, kWarp));
  } while (lanes->stop == Stop::kShuffle && agree(lanes, kWarp));
}

void run_block(size_t shared_bytes) {
  auto* shared = reinterpret_cast<unsigned char*>(kasam::cuda::shared_memory);
  std::memset(shared, kPoison, shared_bytes + kGuardBytes);
  const unsigned warps = blockDim.x / kWarp;
  do {
    for (unsigned warp = 0; warp < warps; ++warp) run_to_barrier(in_order(warp, warps));
    fake::require(agree(threads, blockDim.x), "some threads skipped a barrier or a shuffle");
  } while (error.empty() && threads->stop == Stop::kBarrier);
  // One test's fault must not reach the next.
  if (!error.empty()) std::generate_n(threads, kMaxThreads, [] { return Thread{}; });
  const unsigned char* guard = shared + shared_bytes;
  fake::require(*guard == kPoison && !std::memcmp(guard, guard + 1, kGuardBytes - 1),
                "a write past the end of shared memory");
}

std::string name_of(const void* kernel) {
  Dl_info info;
  dladdr(kernel, &info);
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(info.dli_sname, nullptr, nullptr, nullptr), free);
  return name.get();
}

}  // namespace

void fake::fail(const char* message) {
  if (error.empty()) error = message;
}

cudaError_t fake::allow_shared_memory(const void* kernel, int bytes) {
  require(bytes <= shared_limit, "more shared memory than the card has");
  shared_allowed[kernel] = bytes;
  return error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

cudaError_t fake::launch(const cudaLaunchConfig_t& config, const void* kernel,
                         const std::function<void()>& thread) {
  launches += std::to_string(current_device) + " " +
              std::to_string(reinterpret_cast<uintptr_t>(config.stream)) + " " + name_of(kernel) +
              "\n";
  body = &thread;
  blockDim = config.blockDim;
  require(config.gridDim.x > 0, "an empty grid");
  require(blockDim.x > 0 && blockDim.x <= kMaxThreads && blockDim.x % kWarp == 0, "a bad block");
  require(config.dynamicSmemBytes <= std::max<size_t>(48 << 10, shared_allowed[kernel]) &&
              config.dynamicSmemBytes <= size_t(shared_limit),
          "too much shared memory");
  for (unsigned block = 0; error.empty() && block < config.gridDim.x; ++block) {
    blockIdx = in_order(block, config.gridDim.x);
    run_block(config.dynamicSmemBytes);
  }
  return error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

uint4& uint4::operator=(const uint4& other) {
  // Or the compiler would take both to be aligned.
  const void* volatile addresses[] = {this, &other};
  for (const void* address : addresses) fake::require_aligned(address, sizeof(uint4));
  std::memcpy(const_cast<void*>(addresses[0]), addresses[1], sizeof(uint4));
  return *this;
}

void __syncthreads() { pause_at(Stop::kBarrier); }

float __shfl_xor_sync(unsigned, float value, int gap) {
  threads[threadIdx.x].offered = value;
  pause_at(Stop::kShuffle);
  return threads[threadIdx.x ^ gap].exchanged;
}

void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  fake::require_aligned(to, bytes);
  fake::require_aligned(from, bytes);
  std::memset(to, kPoison, bytes);
  threads[threadIdx.x].copies.push_back({to, from, bytes});
}

void __pipeline_commit() { threads[threadIdx.x].committed = threads[threadIdx.x].copies.size(); }

void __pipeline_wait_prior(size_t unfinished) {
  Thread& thread = threads[threadIdx.x];
  fake::require(unfinished == 0, "only a wait for all copies is modelled");
  fake::require(thread.committed == thread.copies.size(), "a wait for an uncommitted copy");
  for (const Copy& copy : thread.copies) std::memcpy(copy.to, copy.from, copy.bytes);
  thread.copies.clear();
  thread.committed = 0;
}

static std::string last_error;

cudaError_t cudaGetLastError() {
  last_error = std::move(error);
  error.clear();
  return last_error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? processors : shared_limit;
  return cudaSuccess;
}

extern "C" {

void configure_card(int processor_count, int shared_bytes, bool reverse) {
  processors = processor_count;
  shared_limit = shared_bytes;
  reversed = reverse;
  shared_allowed.clear();
  launches.clear();
}

// "device stream kernel" on each line.
const char* launch_log() { return launches.c_str(); }

int selected_device() { return current_device; }
}
