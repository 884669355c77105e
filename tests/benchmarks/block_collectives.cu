// CUB's block primitives, in the loop of `block_collectives.py`.

#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

// CUB gives the total to thread 0 alone, so it goes to the others through shared memory. That
// barrier also lets the next pass use the storage again.
template <typename T, int THREADS, cub::BlockReduceAlgorithm ALGORITHM>
struct Reduce {
  using Cub = cub::BlockReduce<T, THREADS, ALGORITHM>;
  __device__ static T sum(T value) {
    __shared__ typename Cub::TempStorage storage;
    __shared__ T total;
    value = Cub(storage).Sum(value);
    if (threadIdx.x == 0) total = value;
    __syncthreads();
    return total;
  }
};

template <typename T, int THREADS, cub::BlockScanAlgorithm ALGORITHM>
struct Scan {
  using Cub = cub::BlockScan<T, THREADS, ALGORITHM>;
  __device__ static T sum(T value) {
    __shared__ typename Cub::TempStorage storage;
    Cub(storage).InclusiveSum(value, value);
    __syncthreads();
    return value;
  }
};

template <typename Collective, typename T>
__device__ void repeat(const T* __restrict__ x, T* __restrict__ out, int passes) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  T value = x[i], total = 0;
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    total += Collective::sum(value);
    value += 1;
  }
  out[i] = total;
}

#define KERNEL(NAME, T, THREADS, ...)                                              \
  extern "C" __global__ void __launch_bounds__(THREADS)                            \
      NAME##_##THREADS(const T* __restrict__ x, T* __restrict__ out, int passes) { \
    repeat<__VA_ARGS__>(x, out, passes);                                           \
  }

#define REDUCE(WAY, DTYPE, T, THREADS) \
  KERNEL(reduce_##WAY##_##DTYPE, T, THREADS, Reduce<T, THREADS, cub::BLOCK_REDUCE_##WAY>)

#define SCAN(WAY, DTYPE, T, THREADS) \
  KERNEL(scan_##WAY##_##DTYPE, T, THREADS, Scan<T, THREADS, cub::BLOCK_SCAN_##WAY>)

#define KERNELS(DTYPE, T, THREADS)                   \
  REDUCE(WARP_REDUCTIONS, DTYPE, T, THREADS)         \
  REDUCE(RAKING, DTYPE, T, THREADS)                  \
  REDUCE(RAKING_COMMUTATIVE_ONLY, DTYPE, T, THREADS) \
  SCAN(RAKING, DTYPE, T, THREADS)                    \
  SCAN(RAKING_MEMOIZE, DTYPE, T, THREADS)            \
  SCAN(WARP_SCANS, DTYPE, T, THREADS)

#define SIZES(DTYPE, T) \
  KERNELS(DTYPE, T, 128) KERNELS(DTYPE, T, 256) KERNELS(DTYPE, T, 512) KERNELS(DTYPE, T, 1024)

SIZES(float32, float)
SIZES(int32, int)
