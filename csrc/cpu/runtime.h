// Threads and scratch memory, shared by every build of the kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../problem.h"

namespace kasam::cpu {

// The signatures of torch's `torch_parallel_for` and `torch_get_num_threads`.
using TorchParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                     void*);
using TorchNumThreads = int32_t (*)(uint32_t*);
void use_torch_threads(TorchParallelFor parallel_for, TorchNumThreads num_threads);

// How many threads are worth waking for about `cycles` of work.
int threads_for(double cycles);

void run_tasks(int64_t count, int threads, void (*task)(int64_t, const void*), const void* context);

// Calls task(0), ..., task(count - 1). Threads take the next task as they come free, so a task's
// result must not depend on who runs it.
template <class Task>
void parallel_tasks(int64_t count, int threads, const Task& task) {
  const auto call = [](int64_t index, const void* context) {
    (*static_cast<const Task*>(context))(index);
  };
  run_tasks(count, threads, call, &task);
}

// Cache-aligned memory that lasts as long as this object. It is cut from a block that the thread
// keeps between calls, which saves the page faults; larger requests go to the heap.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  ~Scratch();

  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(size_t(count) * sizeof(T)));
  }

 private:
  void* take_bytes(size_t bytes);

  size_t mark_;
  void* heap_blocks_ = nullptr;
};

// Asks for huge pages under a large result, whose first writes otherwise spend most of their time
// in page faults.
void prefer_huge_pages(const View& result, int64_t elements);

// Rows of a weight's gradient: `values` [rows, width], and each one's input and basis [rows, 2].
struct RowList {
  View values;
  int64_t* indices = nullptr;
  int64_t rows = 0, width = 0;
};

// One update of contiguous tensors of the gradient's dtype, seen as rows of `width`.
struct AdamStep {
  View gradient;
  void *parameter, *mean, *square, *peak;  // `peak` is AMSGrad's, or null
  const int64_t* places;                   // each gradient row's row in the others
  int64_t rows, width;
  double count, lr, beta1, beta2, eps, weight_decay;
  bool decoupled, maximize;
};

// The entry points of one build, for one type to compute in.
struct Kernels {
  void (*forward)(const Problem&);
  void (*backward)(const Problem&);
  void (*basis)(const Problem&, int64_t* first, View values);
  void (*touched_rows)(const Problem&, int64_t* starts, const RowList& sums);
  int64_t (*compact_rows)(const RowList&, int64_t num_basis);
  void (*lazy_adam)(const AdamStep&);
  int64_t (*spin)();
};

// Each is defined in kernels.cpp.
namespace baseline {
template <class Real>
Kernels kernels();
}
namespace avx2 {
template <class Real>
Kernels kernels();
}
namespace avx512 {
template <class Real>
Kernels kernels();
}

}  // namespace kasam::cpu
