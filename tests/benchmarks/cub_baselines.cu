// CUB's device-wide algorithms behind a C interface, for cub.py.
//
// Each follows CUB's convention: given null storage, it only reports the bytes that it needs.
// The count is an int, so that CUB picks its kernels with 32-bit offsets.

#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>

extern "C" {

int sum_f32(void* storage, size_t* bytes, const float* x, float* out, int count,
            cudaStream_t stream) {
  return cub::DeviceReduce::Sum(storage, *bytes, x, out, count, stream);
}

int max_f32(void* storage, size_t* bytes, const float* x, float* out, int count,
            cudaStream_t stream) {
  return cub::DeviceReduce::Max(storage, *bytes, x, out, count, stream);
}

int argmax_f32(void* storage, size_t* bytes, const float* x, int64_t* out, int count,
               cudaStream_t stream) {
  // CUB also writes the greatest value.
  static float* greatest = nullptr;
  if (!greatest) {
    if (cudaError_t status = cudaMalloc(&greatest, sizeof(float))) return status;
  }
  return cub::DeviceReduce::ArgMax(storage, *bytes, x, greatest, out, count, stream);
}

int inclusive_sum_f32(void* storage, size_t* bytes, const float* x, float* out, int count,
                      cudaStream_t stream) {
  return cub::DeviceScan::InclusiveSum(storage, *bytes, x, out, count, stream);
}

const char* error_text(int status) { return cudaGetErrorString(static_cast<cudaError_t>(status)); }

}
