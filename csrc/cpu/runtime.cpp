#include "runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>
#include <stdexcept>

namespace kasam::cpu {
namespace {

TorchParallelFor torch_parallel_for;
TorchNumThreads torch_num_threads;

constexpr double kCyclesWorthAThread = 12000;
constexpr size_t kCacheLine = 64;

// Sanitizers can only see the edges of blocks that come from the heap.
#if defined(__SANITIZE_ADDRESS__) || defined(KASAM_SANITIZE)
constexpr size_t kKeptBytes = 0;
#else
constexpr size_t kKeptBytes = size_t(8) << 20;
#endif

void* allocate(size_t bytes) {
  void* block = nullptr;
  if (posix_memalign(&block, kCacheLine, bytes)) throw std::bad_alloc();
  return block;
}

struct Arena {
  char* memory = nullptr;
  size_t used = 0;
  ~Arena() { std::free(memory); }
};
thread_local Arena arena;

struct Queue {
  int64_t count;
  void (*task)(int64_t, const void*);
  const void* context;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

void drain(int64_t, int64_t, void* pointer) {
  Queue& queue = *static_cast<Queue*>(pointer);
  try {
    for (int64_t index; (index = queue.next++) < queue.count;) queue.task(index, queue.context);
  } catch (...) {
    if (!queue.failed.exchange(true)) queue.error = std::current_exception();
  }
}

}  // namespace

void use_torch_threads(TorchParallelFor parallel_for, TorchNumThreads num_threads) {
  torch_parallel_for = parallel_for;
  torch_num_threads = num_threads;
}

int threads_for(double cycles) {
  if (cycles < 2 * kCyclesWorthAThread) return 1;
  uint32_t threads = 1;
  torch_num_threads(&threads);
  return int(std::clamp(double(threads), 1.0, cycles / kCyclesWorthAThread));
}

void run_tasks(int64_t count, int threads, void (*task)(int64_t, const void*),
               const void* context) {
  Queue queue{count, task, context};
  if (threads == 1 || count == 1) {
    drain(0, 1, &queue);
  } else if (torch_parallel_for(0, std::min<int64_t>(threads, count), 1, drain, &queue)) {
    throw std::runtime_error("torch could not start its threads");
  }
  if (queue.failed) std::rethrow_exception(queue.error);
}

void prefer_huge_pages([[maybe_unused]] const View& result, [[maybe_unused]] int64_t elements) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const int size = result.dtype == DType::kFloat64 ? 8 : result.dtype == DType::kFloat32 ? 4 : 2;
  const auto start = reinterpret_cast<uintptr_t>(result.data), bytes = uintptr_t(elements * size);
  if (!start || bytes < 4 * kHugePage) return;
  const uintptr_t begin = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch() : mark_(arena.used) {}

Scratch::~Scratch() {
  arena.used = mark_;
  while (void* block = heap_blocks_) {
    heap_blocks_ = *static_cast<void**>(block);
    std::free(block);
  }
}

void* Scratch::take_bytes(size_t bytes) {
  Arena& kept = arena;
  const size_t padded = (bytes / kCacheLine + 1) * kCacheLine;
  if (kept.used + padded <= kKeptBytes) {
    if (!kept.memory) kept.memory = static_cast<char*>(allocate(kKeptBytes));
    kept.used += padded;
    return kept.memory + kept.used - padded;
  }
  void* block = allocate(kCacheLine + bytes);
  *static_cast<void**>(block) = heap_blocks_;
  heap_blocks_ = block;
  return static_cast<char*>(block) + kCacheLine;
}

}  // namespace kasam::cpu
