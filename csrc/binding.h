// Reads the arguments of a back end's `forward` and `backward` into a Problem, through Python's
// stable ABI alone. kasam_ops/checks.py has already checked them.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <new>
#include <stdexcept>

#include "problem.h"

namespace kasam::binding {

struct PythonError {};  // the Python exception is already set

class Owned {
 public:
  explicit Owned(PyObject* object) : object_(object) {
    if (!object) throw PythonError{};
  }
  Owned(const Owned&) = delete;
  ~Owned() { Py_DECREF(object_); }
  operator PyObject*() const { return object_; }

 private:
  PyObject* object_;
};

struct Names {
  PyObject *data_ptr, *stride, *shape, *dtype, *dtypes;
};
static Names names;

// `dtypes` is a tuple of torch's dtypes, in DType's order.
static inline void initialize(PyObject* dtypes) {
  Py_INCREF(dtypes);
  names = {PyUnicode_InternFromString("data_ptr"), PyUnicode_InternFromString("stride"),
           PyUnicode_InternFromString("shape"), PyUnicode_InternFromString("dtype"), dtypes};
}

static inline PyObject* item(PyObject* tuple, Py_ssize_t index) {
  PyObject* found = PyTuple_GetItem(tuple, index);
  if (!found) throw PythonError{};
  return found;
}

static inline int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

static inline int64_t integer(PyObject* tuple, Py_ssize_t index) {
  return integer(item(tuple, index));
}

// A tensor's memory, or null for None.
template <class T>
T* data_of(PyObject* tensor) {
  if (tensor == Py_None) return nullptr;
  void* data = PyLong_AsVoidPtr(Owned(PyObject_CallMethodObjArgs(tensor, names.data_ptr, nullptr)));
  if (!data) throw std::invalid_argument("a tensor has no memory: its storage was freed");
  return static_cast<T*>(data);
}

static inline Owned shape_of(PyObject* tensor) {
  return Owned(PyObject_GetAttr(tensor, names.shape));
}

// Fills the pointer and dtype, and returns the strides.
static inline Owned read_view(PyObject* tensor, View& view) {
  view.data = data_of<void>(tensor);
  const Owned dtype(PyObject_GetAttr(tensor, names.dtype));
  int index = 0;
  while (item(names.dtypes, index) != dtype) ++index;
  view.dtype = DType(index);
  return Owned(PyObject_CallMethodObjArgs(tensor, names.stride, nullptr));
}

static inline void read_axes(PyObject* tuple, int first, int axes, int64_t* values) {
  for (int axis = 0; axis < axes; ++axis)
    values[kAxes - axes + axis] = integer(tuple, first + axis);
}

static inline void read_signal(PyObject* tensor, int axes, Signal& signal) {
  if (tensor == Py_None) return;
  const Owned strides = read_view(tensor, signal);
  signal.sample = integer(strides, 0);
  signal.channel = integer(strides, 1);
  read_axes(strides, 2, axes, signal.axis);
}

static inline void read_weight(PyObject* tensor, int axes, Table& table) {
  if (tensor == Py_None) return;
  const Owned strides = read_view(tensor, table);
  table.input = integer(strides, 0);
  read_axes(strides, 1, axes, table.tap);
  table.basis = integer(strides, axes + 1);
  table.output = integer(strides, axes + 2);
}

static inline void read_base(PyObject* tensor, int axes, Table& table) {
  if (tensor == Py_None) return;
  const Owned strides = read_view(tensor, table);
  table.output = integer(strides, 0);
  table.input = integer(strides, 1);
  read_axes(strides, 2, axes, table.tap);
}

static inline void read_bias(PyObject* tensor, Table& table) {
  if (tensor != Py_None) table.output = integer(read_view(tensor, table), 0);
}

static inline void read_bounds(PyObject* tensor, Bounds& bounds) {
  if (tensor == Py_None) return;
  const Owned strides = read_view(tensor, bounds);
  bounds.end = integer(strides, 0);
  bounds.channel = integer(strides, 1);
}

// The positions of the fields of kasam_ops.spec.Spec.
enum SpecField {
  kOrder,
  kExtrapolation,
  kDensities,
  kLo,
  kHi,
  kGroups,
  kStride,
  kDilation,
  kPadBefore,
  kPadAfter
};

// Reads a Call, given the length of the K axis.
static inline void read_call(PyObject* call, int64_t num_basis, Problem& problem) {
  PyObject* spec = item(call, 0);
  problem.derivative = int(std::min<int64_t>(integer(call, 1), 1 << 20));
  problem.order = int(integer(spec, kOrder));
  problem.lo = PyFloat_AsDouble(item(spec, kLo));
  problem.hi = PyFloat_AsDouble(item(spec, kHi));
  problem.groups = integer(spec, kGroups);
  problem.num_basis = num_basis;
  const char* const modes[] = {"fade", "constant", "linear", "periodic"};
  int mode = 0;
  while (mode < 3 && PyUnicode_CompareWithASCIIString(item(spec, kExtrapolation), modes[mode])) {
    ++mode;
  }
  problem.extrapolation = Extrapolation(mode);

  PyObject* densities = item(spec, kDensities);
  const Py_ssize_t count = PyTuple_Size(densities);
  if (count > kMaxLevels) throw std::invalid_argument("too many densities");
  problem.num_levels = count > 0 ? int(count) : 1;
  const int overhang = problem.extrapolation == Extrapolation::kPeriodic ? 0 : problem.order;
  for (int32_t level = 0, row = 0; level < problem.num_levels; ++level) {
    const auto density = int32_t(count > 0 ? integer(densities, level) : num_basis);
    problem.levels[level] = {row, density, density - overhang};
    row += density;
  }
}

// The arguments that both kernels start with: call, bounds, x, scale, weight, base. Returns the
// number of spatial axes.
static inline int read_operands(PyObject* const* args, Problem& problem) {
  PyObject* spec = item(args[0], 0);
  const int axes = int(PyTuple_Size(item(spec, kStride)));
  const Owned x_shape = shape_of(args[2]);
  const Owned weight_shape = shape_of(args[4]);
  read_call(args[0], integer(weight_shape, axes + 1), problem);
  problem.samples = integer(x_shape, 0);
  problem.inputs = integer(weight_shape, 0);
  problem.outputs = integer(weight_shape, axes + 2) / problem.groups;
  for (int index = 0; index < axes; ++index) {
    Axis& axis = problem.axes[kAxes - axes + index];
    axis.size = integer(x_shape, 2 + index);
    axis.kernel = integer(weight_shape, 1 + index);
    axis.stride = integer(item(spec, kStride), index);
    axis.dilation = integer(item(spec, kDilation), index);
    axis.padding = integer(item(spec, kPadBefore), index);
    const int64_t padded = axis.size + axis.padding + integer(item(spec, kPadAfter), index);
    axis.output_size = (padded - axis.dilation * (axis.kernel - 1) - 1) / axis.stride + 1;
  }
  read_bounds(args[1], problem.bounds);
  read_signal(args[2], axes, problem.x);
  read_signal(args[3], axes, problem.scale);
  read_weight(args[4], axes, problem.weight);
  read_base(args[5], axes, problem.base);
  return axes;
}

constexpr Py_ssize_t kForwardArguments = 8, kBackwardArguments = 11;

static inline void expect_arguments(Py_ssize_t count, Py_ssize_t expected) {
  if (count != expected) throw std::invalid_argument("wrong number of arguments");
}

// Saved-tensor hooks can change a dtype after the checks, and the kernels would read past the end.
static inline void expect_one_precision(const Problem& problem) {
  const View* views[] = {&problem.scale, &problem.y, &problem.weight, &problem.base, &problem.bias};
  for (const View* view : views) {
    if (view->data && (view->dtype == DType::kFloat64) != (problem.x.dtype == DType::kFloat64)) {
      throw std::invalid_argument("a spline kernel got float64 mixed with another dtype");
    }
  }
}

static inline Problem read_forward(PyObject* const* args) {
  Problem problem;
  const int axes = read_operands(args, problem);
  read_bias(args[6], problem.bias);
  read_signal(args[7], axes, problem.y);
  expect_one_precision(problem);
  return problem;
}

static inline Problem read_backward(PyObject* const* args) {
  Problem problem;
  const int axes = read_operands(args, problem);
  read_signal(args[6], axes, problem.y);
  read_signal(args[7], axes, problem.grad_x);
  read_weight(args[8], axes, problem.grad_weight);
  read_base(args[9], axes, problem.grad_base);
  read_bias(args[10], problem.grad_bias);
  expect_one_precision(problem);
  return problem;
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

// Runs `body`, which returns a new reference, and turns C++ exceptions into Python ones.
template <class Body>
PyObject* guarded(Body body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

}  // namespace kasam::binding
