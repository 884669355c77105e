// CUB's device-wide algorithms behind a C interface, for cub.py.
//
// Each follows CUB's convention: given null storage, it only reports the bytes that it needs.
// The count is an int, so that CUB picks its kernels with 32-bit offsets.

#include <cub/device/device_histogram.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

struct IsPositive {
  __device__ bool operator()(float x) const { return x > 0; }
};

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

// `selected` gets the number of elements written, and stays on the device.
int select_positive_f32(void* storage, size_t* bytes, const float* x, float* out, int count,
                        cudaStream_t stream, int* selected) {
  return cub::DeviceSelect::If(storage, *bytes, x, out, selected, count, IsPositive{}, stream);
}

// sort_keys_u32, and so on.
#define SORT_KEYS(name, Key) \
  int sort_keys_##name(void* storage, size_t* bytes, const Key* x, Key* out, int count, \
                       cudaStream_t stream) { \
    return cub::DeviceRadixSort::SortKeys(storage, *bytes, x, out, count, 0, 8 * sizeof(Key), \
                                          stream); \
  }
SORT_KEYS(u32, uint32_t)
SORT_KEYS(i32, int32_t)
SORT_KEYS(f32, float)
SORT_KEYS(i64, int64_t)

// sort_pairs_f32_i64, and so on: the keys' type, then the values'.
#define SORT_PAIRS(name, Key, Value) \
  int sort_pairs_##name(void* storage, size_t* bytes, const Key* x, Key* out, int count, \
                        cudaStream_t stream, const Value* values, Value* sorted_values) { \
    return cub::DeviceRadixSort::SortPairs(storage, *bytes, x, out, values, sorted_values, \
                                           count, 0, 8 * sizeof(Key), stream); \
  }
SORT_PAIRS(i32_i32, int32_t, int32_t)
SORT_PAIRS(f32_i64, float, int64_t)

// histogram_u8, and so on: `bins` equal bins from `low` up to, but not including, `high`.
#define HISTOGRAM(name, Sample, Level) \
  int histogram_##name(void* storage, size_t* bytes, const Sample* x, int* out, int count, \
                       cudaStream_t stream, int bins, Level low, Level high) { \
    return cub::DeviceHistogram::HistogramEven(storage, *bytes, x, out, bins + 1, low, high, \
                                               count, stream); \
  }
HISTOGRAM(u8, uint8_t, int)
HISTOGRAM(i32, int32_t, int)
HISTOGRAM(f32, float, float)

const char* error_text(int status) { return cudaGetErrorString(static_cast<cudaError_t>(status)); }

}
