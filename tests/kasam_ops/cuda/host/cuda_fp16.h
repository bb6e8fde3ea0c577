#pragma once

#if defined(__aarch64__) || defined(__clang__)
using __half = __fp16;
#else
using __half = _Float16;
#endif
