// The Python module kasam_ops._cpu: picks a build of the kernels and calls it without the GIL.
#include <vector>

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
// Every such processor has F16C too, which older Clangs cannot ask about.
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

Kernels kernels_for(const View& view) {
  return view.dtype == DType::kFloat64 ? active->in_double() : active->in_float();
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
    return run(kernels_for(problem.x).forward, problem);
  });
}

PyObject* backward(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, kBackwardArguments);
    const Problem problem = read_backward(args);
    return run(kernels_for(problem.x).backward, problem);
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
    const Owned shape = shape_of(args[2]);
    problem.samples = integer(shape, 0);
    problem.inputs = integer(shape, 1);
    auto* first = data_of<int64_t>(args[4]);
    View values;
    read_view(args[5], values);
    const auto kernel = kernels_for(problem.x).basis;
    {
      const WithoutGil released;
      kernel(problem, first, values);
    }
    Py_RETURN_NONE;
  });
}

RowList read_row_list(PyObject* values, PyObject* indices) {
  RowList list;
  if (values == Py_None) return list;
  read_view(values, list.values);
  const Owned shape = shape_of(values);
  list.indices = data_of<int64_t>(indices);
  list.rows = integer(shape, 0), list.width = integer(shape, 1);
  return list;
}

// touched_rows(call, bounds, x, scale, weight, None, grad, starts, values, indices) -> count
PyObject* touched_rows(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, 10);
    Problem problem;
    read_operands(args, problem);
    read_signal(args[6], 0, problem.y);
    expect_one_precision(problem);
    auto* starts = data_of<int64_t>(args[7]);
    const RowList sums = read_row_list(args[8], args[9]);
    {
      const WithoutGil released;
      kernels_for(problem.x).touched_rows(problem, starts, sums);
    }
    return PyLong_FromLongLong(starts[problem.inputs]);
  });
}

// compact_rows(values, indices, num_basis) -> count
PyObject* compact_rows(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return guarded([&] {
    expect_arguments(count, 3);
    const RowList list = read_row_list(args[0], args[1]);
    return PyLong_FromLongLong(kernels_for(list.values).compact_rows(list, integer(args[2])));
  });
}

// Each column of `indices` [axes, rows] as one index into the first axes of `shape`. torch does not
// check a sparse tensor's indices.
std::vector<int64_t> flat_indices(PyObject* indices, PyObject* shape) {
  const Owned sizes = shape_of(indices),
              strides(PyObject_CallMethodObjArgs(indices, names.stride, nullptr));
  std::vector<int64_t> flat(integer(sizes, 1));
  const int64_t step = integer(strides, 1);
  for (int64_t axis = 0; axis < integer(sizes, 0); ++axis) {
    const int64_t *index = data_of<int64_t>(indices) + axis * integer(strides, 0),
                  size = integer(shape, axis);
    for (int64_t& place : flat) {
      if (*index < 0 || *index >= size)
        throw std::invalid_argument("a sparse gradient has an index out of range");
      place = place * size + *index, index += step;
    }
  }
  return flat;
}

// lazy_adam(indices, values, parameter, mean, square, peak or None, then AdamStep from `width` on)
PyObject* lazy_adam(PyObject*, PyObject* args) {
  return guarded([&] {
    PyObject *indices, *values, *parameter, *mean, *square, *peak;
    AdamStep step;
    long long width;
    int decoupled, maximize;
    if (!PyArg_ParseTuple(args, "OOOOOOLddddddpp", &indices, &values, &parameter, &mean, &square,
                          &peak, &width, &step.count, &step.lr, &step.beta1, &step.beta2, &step.eps,
                          &step.weight_decay, &decoupled, &maximize)) {
      throw PythonError{};
    }
    const std::vector<int64_t> places = flat_indices(indices, shape_of(parameter));
    read_view(values, step.gradient);
    step.parameter = data_of<void>(parameter), step.mean = data_of<void>(mean);
    step.square = data_of<void>(square), step.peak = data_of<void>(peak);
    step.places = places.data(), step.rows = int64_t(places.size()), step.width = width;
    step.decoupled = decoupled, step.maximize = maximize;
    {
      const WithoutGil released;
      kernels_for(step.gradient).lazy_adam(step);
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
    {"touched_rows", method(touched_rows), METH_FASTCALL, nullptr},
    {"compact_rows", method(compact_rows), METH_FASTCALL, nullptr},
    {"lazy_adam", lazy_adam, METH_VARARGS, nullptr},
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
