// One build of the kernels: KASAM_ISA names it, KASAM_VECTOR_BYTES is the width of its registers,
// and KASAM_REAL is the type that it computes in.
#include "basis_window.h"
#include "direct.h"
#include "lazy_adam.h"
#include "narrow.h"
#include "peak.h"
#include "sparse_gradient.h"
#include "wide_backward.h"
#include "wide_forward.h"

namespace kasam::cpu {
namespace {

void forward(const Problem& problem) {
  prefer_huge_pages(problem.y, all_outputs(problem).rows() * problem.groups * problem.outputs);
  if (is_direct(problem)) return direct_forward(problem);
  is_narrow(problem) ? narrow_forward(problem) : wide_forward(problem);
}

void backward(const Problem& problem) {
  prefer_huge_pages(problem.grad_x, all_inputs(problem).rows() * problem.groups * problem.inputs);
  prefer_huge_pages(problem.grad_weight, base_size(problem) * problem.num_basis);
  if (is_direct(problem)) return direct_backward(problem);
  is_narrow(problem) ? narrow_backward(problem) : wide_backward(problem);
}

}  // namespace

template <>
Kernels KASAM_ISA::kernels<Real>() {
  return {forward, backward, basis_window, touched_rows, compact_rows, lazy_adam, spin};
}

}  // namespace kasam::cpu
