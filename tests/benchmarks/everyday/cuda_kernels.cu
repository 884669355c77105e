// The kernels of oxide_kernels.py in CUDA C++, with int indices, __restrict__ and no checks.
// Each takes the Oxide kernel's arguments, then the lengths that a pointer does not carry.

constexpr int TILE = 16;
constexpr int SQUARE = 32;
constexpr int BINS = 256;
constexpr float SOFTENING = 0.01f;

template <typename Op>
__device__ float warp_reduce(Op op, float value) {
  for (int mask = 1; mask < 32; mask *= 2) value = op(value, __shfl_xor_sync(~0u, value, mask));
  return value;
}

// Like ox.block.reduce, for a block of whole warps: the first warp combines every warp's total.
template <typename Op>
__device__ float block_reduce(Op op, float value, float identity) {
  __shared__ float totals[32], result;
  value = warp_reduce(op, value);
  if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x < 32) {
    value = warp_reduce(op, threadIdx.x < blockDim.x / 32 ? totals[threadIdx.x] : identity);
    if (threadIdx.x == 0) result = value;
  }
  __syncthreads();
  return result;
}

extern "C" {

__global__ void saxpy(float a, const float* __restrict__ x, float* __restrict__ y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}

__global__ void naive_matmul(const float* __restrict__ a, const float* __restrict__ b,
                             float* __restrict__ c, int rows, int cols, int depth) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < rows && col < cols) {
    float total = 0.0f;
    for (int k = 0; k < depth; k++) total += a[row * depth + k] * b[k * cols + col];
    c[row * cols + col] = total;
  }
}

__global__ void tiled_matmul(const float* __restrict__ a, const float* __restrict__ b,
                             float* __restrict__ c, int rows, int cols, int depth) {
  __shared__ float tile_a[TILE][TILE], tile_b[TILE][TILE];
  int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  int x = threadIdx.x, y = threadIdx.y;
  float total = 0.0f;
  for (int first = 0; first < depth; first += TILE) {
    tile_a[y][x] = row < rows && first + x < depth ? a[row * depth + first + x] : 0.0f;
    tile_b[y][x] = first + y < depth && col < cols ? b[(first + y) * cols + col] : 0.0f;
    __syncthreads();
    for (int k = 0; k < TILE; k++) total += tile_a[y][k] * tile_b[k][x];
    __syncthreads();
  }
  if (row < rows && col < cols) c[row * cols + col] = total;
}

__global__ void stencil(const float* __restrict__ u, float* __restrict__ out, int rows, int cols) {
  int i = blockIdx.y * blockDim.y + threadIdx.y, j = blockIdx.x * blockDim.x + threadIdx.x;
  int at = i * cols + j;
  if (0 < i && i < rows - 1 && 0 < j && j < cols - 1) {
    out[at] = 0.2f * (u[at] + u[at - cols] + u[at + cols] + u[at - 1] + u[at + 1]);
  } else if (i < rows && j < cols) {
    out[at] = u[at];
  }
}

__global__ void transpose(const float* __restrict__ a, float* __restrict__ out, int rows,
                          int cols) {
  __shared__ float tile[SQUARE][SQUARE + 1];
  int top = blockIdx.y * SQUARE, left = blockIdx.x * SQUARE;
  int x = threadIdx.x;
  for (int y = threadIdx.y; y < SQUARE; y += blockDim.y) {
    if (top + y < rows && left + x < cols) tile[y][x] = a[(top + y) * cols + left + x];
  }
  __syncthreads();
  for (int y = threadIdx.y; y < SQUARE; y += blockDim.y) {
    if (left + y < cols && top + x < rows) out[(left + y) * rows + top + x] = tile[x][y];
  }
}

__global__ void histogram(const float* __restrict__ x, int* __restrict__ counts, int n) {
  __shared__ int local[BINS];
  for (int b = threadIdx.x; b < BINS; b += blockDim.x) local[b] = 0;
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    atomicAdd(&local[int(x[i] * BINS)], 1);
  }
  __syncthreads();
  for (int b = threadIdx.x; b < BINS; b += blockDim.x) atomicAdd(&counts[b], local[b]);
}

__global__ void csr_matvec(const int* __restrict__ starts, const int* __restrict__ columns,
                           const float* __restrict__ values, const float* __restrict__ x,
                           float* __restrict__ y, int rows) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < rows) {
    float total = 0.0f;
    for (int k = starts[row]; k < starts[row + 1]; k++) total += values[k] * x[columns[k]];
    y[row] = total;
  }
}

__global__ void nbody(const float* __restrict__ position, const float* __restrict__ mass,
                      float* __restrict__ acceleration, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    float x = position[3 * i], y = position[3 * i + 1], z = position[3 * i + 2];
    float ax = 0.0f, ay = 0.0f, az = 0.0f;
    for (int j = 0; j < n; j++) {
      float dx = position[3 * j] - x, dy = position[3 * j + 1] - y, dz = position[3 * j + 2] - z;
      float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + SOFTENING);
      float pull = mass[j] * inverse * inverse * inverse;
      ax += pull * dx;
      ay += pull * dy;
      az += pull * dz;
    }
    acceleration[3 * i] = ax;
    acceleration[3 * i + 1] = ay;
    acceleration[3 * i + 2] = az;
  }
}

__global__ void mandelbrot(float left, float top, float step, int limit, int* __restrict__ out,
                           int rows, int cols) {
  int row = blockIdx.y * blockDim.y + threadIdx.y, col = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < rows && col < cols) {
    float cx = left + col * step, cy = top + row * step;
    float x = 0.0f, y = 0.0f;
    int count = 0;
    while (count < limit && x * x + y * y <= 4.0f) {
      float next_x = x * x - y * y + cx;
      y = 2.0f * x * y + cy;
      x = next_x;
      count++;
    }
    out[row * cols + col] = count;
  }
}

__global__ void softmax(const float* __restrict__ x, float* __restrict__ out, int cols) {
  int row = blockIdx.x;
  float largest = -INFINITY;
  for (int j = threadIdx.x; j < cols; j += blockDim.x) largest = fmaxf(largest, x[row * cols + j]);
  largest = block_reduce([](float a, float b) { return fmaxf(a, b); }, largest, -INFINITY);
  float total = 0.0f;
  for (int j = threadIdx.x; j < cols; j += blockDim.x) total += expf(x[row * cols + j] - largest);
  total = block_reduce([](float a, float b) { return a + b; }, total, 0.0f);
  for (int j = threadIdx.x; j < cols; j += blockDim.x) {
    out[row * cols + j] = expf(x[row * cols + j] - largest) / total;
  }
}

}
