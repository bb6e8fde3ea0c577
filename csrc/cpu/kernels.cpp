// One build of the kernels: KASAM_ISA names it, KASAM_VECTOR_BYTES is the width of its registers,
// and KASAM_REAL is the type that it computes in.
#include "basis_window.h"
#include "narrow.h"
#include "wide_backward.h"
#include "wide_forward.h"

namespace kasam::cpu::KASAM_ISA {

template <>
Kernels kernels<Real>() {
  return {
      [](const Problem& problem) { (is_narrow(problem) ? narrow_forward : wide_forward)(problem); },
      [](const Problem& problem) {
        (is_narrow(problem) ? narrow_backward : wide_backward)(problem);
      },
      basis_window,
  };
}

}  // namespace kasam::cpu::KASAM_ISA
