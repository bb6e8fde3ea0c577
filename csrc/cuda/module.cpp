// kasam_ops._cuda. `forward` and `backward` take a back end's arguments, then the device's index
// and the stream's handle.
#include "binding.h"
#include "kernels.h"

namespace kasam::cuda {
namespace {

using namespace binding;

constexpr int kXArgument = 2;
PyObject* allocator;  // (x, bytes) -> a tensor on x's device

class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

class WithGil {
 public:
  WithGil() : state_(PyGILState_Ensure()) {}
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

template <Py_ssize_t Count, Problem (*Read)(PyObject* const*),
          void (*Run)(const Problem&, const Queue&)>
PyObject* call(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, Count + 2);
    const Problem problem = Read(args);
    const int device = int(integer(args[Count]));
    Queue queue = {reinterpret_cast<cudaStream_t>(integer(args[Count + 1])), 0, 0, {}};

    // torch's allocator reuses freed memory only in stream order, so these can go once all is
    // queued.
    const Owned scratch(PyList_New(0));
    queue.allocate = [&](int64_t bytes) {
      const WithGil held;
      const Owned tensor(
          PyObject_CallFunction(allocator, "OL", args[kXArgument], (long long)bytes));
      if (PyList_Append(scratch, tensor) < 0) throw PythonError{};
      return PyLong_AsVoidPtr(Owned(PyObject_CallMethodObjArgs(tensor, names.data_ptr, nullptr)));
    };
    {
      const WithoutGil released;  // a launch blocks while the driver's queue is full
      const OnDevice current(device);
      check(cudaDeviceGetAttribute(&queue.processors, cudaDevAttrMultiProcessorCount, device));
      check(cudaDeviceGetAttribute(&queue.shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                   device));
      Run(problem, queue);
    }
    return Py_NewRef(Py_None);
  });
}

PyObject* initialize_module(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, 2);
    initialize(args[0]);
    allocator = Py_NewRef(args[1]);
    return Py_NewRef(Py_None);
  });
}

PyObject* probe_device(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, 1);
    const OnDevice current(int(integer(args[0])));
    probe();
    return Py_NewRef(Py_None);
  });
}

PyMethodDef method(const char* name,
                   PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {method("initialize", initialize_module),
                         method("probe", probe_device),
                         method("forward", call<kForwardArguments, read_forward, forward>),
                         method("backward", call<kBackwardArguments, read_backward, backward>),
                         {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_cuda", nullptr, -1, methods};

}  // namespace
}  // namespace kasam::cuda

PyMODINIT_FUNC PyInit__cuda() { return PyModule_Create(&kasam::cuda::definition); }
