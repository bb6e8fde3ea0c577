// Stands in for CUDA, so that a host compiler builds csrc/cuda unchanged. See device.cpp.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __expf expf
#define __launch_bounds__(...)
#define __builtin_assume(condition) fake::require(condition, "an assumption is false: " #condition)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace fake {

void fail(const char* message);
inline void require(bool condition, const char* message) {
  if (!condition) fail(message);
}
inline void require_aligned(const void* address, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "misaligned address");
}
cudaError_t allow_shared_memory(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread);

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace fake

// A card faults on a misaligned vector, and the host might not.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
  constexpr uint4(unsigned x = 0, unsigned y = 0, unsigned z = 0, unsigned w = 0)
      : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& other) { *this = other; }
  uint4& operator=(const uint4& other);
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return fake::allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel,
                               const Arguments&... arguments) {
  static_assert((sizeof(Arguments) + ...) <= 4096, "a kernel's parameters are limited to 4 KiB");
  return fake::launch(*config, reinterpret_cast<const void*>(kernel),
                      [&] { kernel(arguments...); });
}

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int gap);

inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t{a} * b >> 64; }
inline float __uint_as_float(unsigned bits) { return fake::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return fake::bits_as<unsigned>(value); }
inline float __fdividef(float a, float b) { return a / b; }

template <class T>
void atomicAdd(T* address, T value) {
  *address += value;
}
