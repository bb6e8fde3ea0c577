// The Python module kasam_ops._cpu: picks a build of the kernels and calls it without the GIL.
#include "../binding.h"
#include "runtime.h"

namespace kasam::cpu {
namespace {

using namespace binding;

struct Build {
  const char* name;
  bool runs;
  Kernels (*in_float)();
  Kernels (*in_double)();
};

#ifdef KASAM_X86
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
#ifdef KASAM_EMULATE_AVX512
  return has_avx2();
#else
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
#endif
}
#endif

const Build builds[] = {
    {"baseline", true, baseline::kernels<float>, baseline::kernels<double>},
#ifdef KASAM_X86
    {"avx2", has_avx2(), avx2::kernels<float>, avx2::kernels<double>},
    {"avx512", has_avx512(), avx512::kernels<float>, avx512::kernels<double>},
#endif
};
const Build* active = builds;

Kernels kernels_for(const Problem& problem) {
  return problem.x.dtype == DType::kFloat64 ? active->in_double() : active->in_float();
}

PyObject* run(void (*kernel)(const Problem&), const Problem& problem) {
  {
    const WithoutGil released;
    kernel(problem);
  }
  Py_RETURN_NONE;
}

PyObject* forward(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, kForwardArguments);
    const Problem problem = read_forward(args);
    return run(kernels_for(problem).forward, problem);
  });
}

PyObject* backward(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, kBackwardArguments);
    const Problem problem = read_backward(args);
    return run(kernels_for(problem).backward, problem);
  });
}

// basis(call, bounds, x, num_basis, first, values), with x [rows, features] and dense results.
PyObject* basis(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, 6);
    Problem problem;
    read_call(args[0], integer(args[3]), problem);
    read_bounds(args[1], problem.bounds);
    read_signal(args[2], 0, problem.x);
    const Owned shape(PyObject_GetAttr(args[2], names.shape));
    problem.samples = integer(shape, 0);
    problem.inputs = integer(shape, 1);
    void* first =
        PyLong_AsVoidPtr(Owned(PyObject_CallMethodObjArgs(args[4], names.data_ptr, nullptr)));
    View values;
    read_view(args[5], values);
    const auto kernel = kernels_for(problem).basis;
    {
      const WithoutGil released;
      kernel(problem, static_cast<int64_t*>(first), values);
    }
    Py_RETURN_NONE;
  });
}

PyObject* spin(PyObject*, PyObject* in_double) {
  return guarded([&] {
    const Kernels kernels = in_double == Py_True ? active->in_double() : active->in_float();
    return PyLong_FromLongLong(kernels.spin());
  });
}

PyObject* initialize_module(PyObject*, PyObject* args) {
  PyObject* dtypes;
  unsigned long long parallel_for, num_threads;
  if (!PyArg_ParseTuple(args, "OKK", &dtypes, &parallel_for, &num_threads)) return nullptr;
  initialize(dtypes);
  use_torch_threads(reinterpret_cast<TorchParallelFor>(parallel_for),
                    reinterpret_cast<TorchNumThreads>(num_threads));
  for (const Build& build : builds) {
    if (build.runs) active = &build;
  }
  Py_RETURN_NONE;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  return guarded([] {
    const Owned found(PyList_New(0));
    for (const Build& build : builds) {
      if (build.runs && PyList_Append(found, Owned(PyUnicode_FromString(build.name)))) {
        throw PythonError{};
      }
    }
    return PyList_AsTuple(found);
  });
}

PyObject* instruction_set(PyObject*, PyObject*) { return PyUnicode_FromString(active->name); }

PyObject* set_instruction_set(PyObject*, PyObject* name) {
  for (const Build& build : builds) {
    if (build.runs && !PyUnicode_CompareWithASCIIString(name, build.name)) active = &build;
  }
  Py_RETURN_NONE;
}

template <class Function>
PyCFunction method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

PyMethodDef methods[] = {
    {"forward", method(forward), METH_FASTCALL, nullptr},
    {"backward", method(backward), METH_FASTCALL, nullptr},
    {"basis", method(basis), METH_FASTCALL, nullptr},
    {"spin", spin, METH_O, nullptr},
    {"initialize", initialize_module, METH_VARARGS, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"instruction_set", instruction_set, METH_NOARGS, nullptr},
    {"set_instruction_set", set_instruction_set, METH_O, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace kasam::cpu

PyMODINIT_FUNC PyInit__cpu() { return PyModule_Create(&kasam::cpu::definition); }
