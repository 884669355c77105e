// The kernels of oxide_kernels.py in CUDA C++, with int indices, __restrict__ and no checks.
// Each takes the Oxide kernel's arguments, then the lengths that a pointer does not carry.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using u8 = unsigned char;

constexpr int TILE = 16;
constexpr int SQUARE = 32;
constexpr int BINS = 256;
constexpr float SOFTENING = 0.01f;
constexpr int TAPS = 32;
constexpr float GRAVITY = 9.81f;
constexpr int RADIUS = 2;
constexpr double SIGMA = 10.0, RHO = 28.0, BETA = 8.0 / 3;
__device__ constexpr int CX[] = {0, 1, 0, -1, 0, 1, -1, -1, 1};
__device__ constexpr int CY[] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
__device__ constexpr float WEIGHTS[] = {4.0f / 9,  1.0f / 9,  1.0f / 9,  1.0f / 9, 1.0f / 9,
                                        1.0f / 36, 1.0f / 36, 1.0f / 36, 1.0f / 36};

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

__global__ void add_f32(const float* __restrict__ a, const float* __restrict__ b,
                        float* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}

__global__ void add_bf16(const __nv_bfloat16* __restrict__ a, const __nv_bfloat16* __restrict__ b,
                         __nv_bfloat16* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}

__global__ void silu(const __half* __restrict__ x, __half* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    float v = x[i];
    out[i] = v / (1 + expf(-v));
  }
}

__global__ void threshold(const u8* __restrict__ x, u8* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = x[i] > 100 ? 255 : 0;
}

__global__ void grey(const u8* __restrict__ rgb, u8* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = (77 * rgb[3 * i] + 150 * rgb[3 * i + 1] + 29 * rgb[3 * i + 2]) >> 8;
}

__global__ void jacobi(const float* __restrict__ u, float* __restrict__ out, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (0 < r && r < rows - 1 && 0 < c && c < cols - 1) {
    int at = r * cols + c;
    out[at] = 0.25f * (u[at - cols] + u[at + cols] + u[at - 1] + u[at + 1]);
  }
}

__global__ void blur(const float* __restrict__ u, const float* __restrict__ w,
                     float* __restrict__ out, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows - 4 && c < cols - 4) {
    float acc = 0.0f;
    for (int i = 0; i < 5; i++) {
      for (int j = 0; j < 5; j++) acc += w[i * 5 + j] * u[(r + i) * cols + c + j];
    }
    out[r * cols + c] = acc;
  }
}

__global__ void naive_transpose(const float* __restrict__ x, float* __restrict__ out, int rows,
                                int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) out[r * cols + c] = x[c * rows + r];
}

__global__ void min_plus(const float* __restrict__ a, const float* __restrict__ b,
                         float* __restrict__ out, int rows, int cols, int depth) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    float best = INFINITY;
    for (int k = 0; k < depth; k++) best = fminf(best, a[r * depth + k] + b[k * cols + c]);
    out[r * cols + c] = best;
  }
}

__global__ void distances(const float* __restrict__ p, const float* __restrict__ q,
                          float* __restrict__ out, int rows, int cols, int depth) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    float acc = 0.0f;
    for (int k = 0; k < depth; k++) {
      float apart = p[r * depth + k] - q[c * depth + k];
      acc += apart * apart;
    }
    out[r * cols + c] = acc;
  }
}

__global__ void row_norms(const float* __restrict__ x, float* __restrict__ out, int rows,
                          int cols) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < rows) {
    float acc = 0.0f;
    for (int k = 0; k < cols; k++) acc += x[i * cols + k] * x[i * cols + k];
    out[i] = sqrtf(acc);
  }
}

__global__ void count_bytes(const u8* __restrict__ x, int* __restrict__ bins, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(&bins[x[i]], 1);
}

__global__ void atomic_dot(const double* __restrict__ a, const double* __restrict__ b,
                           double* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(out, a[i] * b[i]);
}

__global__ void fir(const float* __restrict__ x, const float* __restrict__ taps,
                    float* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    float acc = 0.0f;
    for (int k = 0; k < TAPS; k++) acc += taps[k] * x[i + k];
    out[i] = acc;
  }
}

__global__ void sobel(const u8* __restrict__ image, u8* __restrict__ out, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    auto at = [&](int i, int j) -> int {
      return image[min(max(r + i, 0), rows - 1) * cols + min(max(c + j, 0), cols - 1)];
    };
    int gx = at(-1, 1) + 2 * at(0, 1) + at(1, 1) - at(-1, -1) - 2 * at(0, -1) - at(1, -1);
    int gy = at(1, -1) + 2 * at(1, 0) + at(1, 1) - at(-1, -1) - 2 * at(-1, 0) - at(-1, 1);
    out[r * cols + c] = min(abs(gx) + abs(gy), 255);
  }
}

__global__ void padded_conv(const float* __restrict__ x, const float* __restrict__ w,
                            float* __restrict__ out, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    float acc = 0.0f;
    for (int i = 0; i < 3; i++) {
      for (int j = 0; j < 3; j++) {
        if (0 <= r + i - 1 && r + i - 1 < rows && 0 <= c + j - 1 && c + j - 1 < cols) {
          acc += w[i * 3 + j] * x[(r + i - 1) * cols + c + j - 1];
        }
      }
    }
    out[r * cols + c] = acc;
  }
}

__global__ void heat_3d(float rate, const float* __restrict__ u, float* __restrict__ out, int nz,
                        int ny, int nx) {
  int z = blockIdx.z * blockDim.z + threadIdx.z, y = blockIdx.y * blockDim.y + threadIdx.y;
  int x = blockIdx.x * blockDim.x + threadIdx.x;
  if (0 < z && z < nz - 1 && 0 < y && y < ny - 1 && 0 < x && x < nx - 1) {
    int at = (z * ny + y) * nx + x;
    float around = u[at - ny * nx] + u[at + ny * nx] + u[at - nx] + u[at + nx];
    around += u[at - 1] + u[at + 1];
    out[at] = u[at] + rate * (around - 6 * u[at]);
  }
}

__global__ void particles(float dt, float* __restrict__ position, float* __restrict__ velocity,
                          int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    velocity[3 * i + 2] -= GRAVITY * dt;
    for (int k = 0; k < 3; k++) position[3 * i + k] += velocity[3 * i + k] * dt;
  }
}

__global__ void adamw(float lr, float beta1, float beta2, float eps, float decay, int step,
                      const float* __restrict__ grad, float* __restrict__ p, float* __restrict__ m,
                      float* __restrict__ v, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    float g = grad[i];
    m[i] = beta1 * m[i] + (1 - beta1) * g;
    v[i] = beta2 * v[i] + (1 - beta2) * g * g;
    float m_hat = m[i] / (1 - powf(beta1, step)), v_hat = v[i] / (1 - powf(beta2, step));
    p[i] = p[i] * (1 - lr * decay) - lr * m_hat / (sqrtf(v_hat) + eps);
  }
}

__global__ void grid_stride_saxpy(float a, const float* __restrict__ x, float* __restrict__ y,
                                  int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    y[i] = a * x[i] + y[i];
  }
}

__global__ void gather(const float* __restrict__ table, const int* __restrict__ indices,
                       float* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = table[indices[i]];
}

__global__ void alpha_blend(const u8* __restrict__ overlay, const u8* __restrict__ background,
                            u8* __restrict__ out, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    int at = r * cols + c;
    int alpha = overlay[4 * at + 3];
    for (int k = 0; k < 3; k++) {
      int mixed = alpha * overlay[4 * at + k] + (255 - alpha) * background[3 * at + k];
      out[3 * at + k] = (mixed + 127) / 255;
    }
  }
}

__global__ void demosaic(const u8* __restrict__ raw, u8* __restrict__ rgb, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (0 < r && r < rows - 1 && 0 < c && c < cols - 1) {
    int at = r * cols + c;
    int here = raw[at];
    int across = raw[at - 1] + raw[at + 1];
    int down = raw[at - cols] + raw[at + cols];
    int corners = raw[at - cols - 1] + raw[at - cols + 1];
    corners += raw[at + cols - 1] + raw[at + cols + 1];
    int red, green, blue;
    if (r % 2 == 0 && c % 2 == 0) {
      red = here, green = (across + down) / 4, blue = corners / 4;
    } else if (r % 2 == 0) {
      red = across / 2, green = here, blue = down / 2;
    } else if (c % 2 == 0) {
      red = down / 2, green = here, blue = across / 2;
    } else {
      red = corners / 4, green = (across + down) / 4, blue = here;
    }
    rgb[3 * at] = red;
    rgb[3 * at + 1] = green;
    rgb[3 * at + 2] = blue;
  }
}

__global__ void bilateral(float sigma_space, float sigma_value, const float* __restrict__ image,
                          float* __restrict__ out, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    float total = 0.0f, weights = 0.0f;
    for (int i = -RADIUS; i <= RADIUS; i++) {
      for (int j = -RADIUS; j <= RADIUS; j++) {
        if (0 <= r + i && r + i < rows && 0 <= c + j && c + j < cols) {
          float value = image[(r + i) * cols + c + j], apart = value - image[r * cols + c];
          float far = (i * i + j * j) / (2 * sigma_space * sigma_space);
          float unlike = apart * apart / (2 * sigma_value * sigma_value);
          float weight = expf(-far - unlike);
          total += weight * value;
          weights += weight;
        }
      }
    }
    out[r * cols + c] = total / weights;
  }
}

__global__ void decibels(const float2* __restrict__ spectrum, float* __restrict__ out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = 20 * log10f(hypotf(spectrum[i].x, spectrum[i].y) + 1e-10f);
}

__global__ void beamform(const short* __restrict__ signals, const int* __restrict__ delays,
                         const float* __restrict__ gains, float* __restrict__ out, int beams,
                         int samples, int microphones, int recorded) {
  int beam = blockIdx.y * blockDim.y + threadIdx.y, t = blockIdx.x * blockDim.x + threadIdx.x;
  if (beam < beams && t < samples) {
    float total = 0.0f;
    for (int m = 0; m < microphones; m++) {
      total += gains[m] * signals[m * recorded + t + delays[beam * microphones + m]];
    }
    out[beam * samples + t] = total;
  }
}

__global__ void gray_scott(float du, float dv, float feed, float kill, const float* __restrict__ u,
                           const float* __restrict__ v, float* __restrict__ new_u,
                           float* __restrict__ new_v, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    int up = (r - 1 + rows) % rows, down = (r + 1) % rows;
    int left = (c - 1 + cols) % cols, right = (c + 1) % cols;
    int at = r * cols + c;
    auto laplacian = [&](const float* a) {
      return a[up * cols + c] + a[down * cols + c] + a[r * cols + left] + a[r * cols + right] -
             4 * a[at];
    };
    float reaction = u[at] * v[at] * v[at];
    new_u[at] = u[at] + du * laplacian(u) - reaction + feed * (1 - u[at]);
    new_v[at] = v[at] + dv * laplacian(v) + reaction - (feed + kill) * v[at];
  }
}

__global__ void lattice_boltzmann(float omega, const float* __restrict__ cells,
                                  float* __restrict__ out, int rows, int cols) {
  int r = blockIdx.y * blockDim.y + threadIdx.y, c = blockIdx.x * blockDim.x + threadIdx.x;
  if (r < rows && c < cols) {
    float f[9], density = 0.0f, ux = 0.0f, uy = 0.0f;
    for (int k = 0; k < 9; k++) {
      f[k] = cells[((r - CY[k] + rows) % rows * cols + (c - CX[k] + cols) % cols) * 9 + k];
      density += f[k];
      ux += CX[k] * f[k];
      uy += CY[k] * f[k];
    }
    ux /= density;
    uy /= density;
    for (int k = 0; k < 9; k++) {
      float along = CX[k] * ux + CY[k] * uy;
      float series = 1 + 3 * along + 4.5f * along * along - 1.5f * (ux * ux + uy * uy);
      out[(r * cols + c) * 9 + k] = f[k] + omega * (WEIGHTS[k] * density * series - f[k]);
    }
  }
}

__global__ void lorenz(float step, double* __restrict__ state, int n) {
  auto slope = [](double x, double y, double z) {
    return double3{SIGMA * (y - x), x * (RHO - z) - y, x * y - BETA * z};
  };
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) {
    double dt = step, x = state[3 * i], y = state[3 * i + 1], z = state[3 * i + 2];
    double3 a = slope(x, y, z);
    double3 b = slope(x + dt / 2 * a.x, y + dt / 2 * a.y, z + dt / 2 * a.z);
    double3 c = slope(x + dt / 2 * b.x, y + dt / 2 * b.y, z + dt / 2 * b.z);
    double3 d = slope(x + dt * c.x, y + dt * c.y, z + dt * c.z);
    state[3 * i] = x + dt / 6 * (a.x + 2 * b.x + 2 * c.x + d.x);
    state[3 * i + 1] = y + dt / 6 * (a.y + 2 * b.y + 2 * c.y + d.y);
    state[3 * i + 2] = z + dt / 6 * (a.z + 2 * b.z + 2 * c.z + d.z);
  }
}

__global__ void batch_norm(float eps, const __half* __restrict__ x, const float* __restrict__ mean,
                           const float* __restrict__ variance, const float* __restrict__ gamma,
                           const float* __restrict__ beta, __half* __restrict__ out, int batch,
                           int channels, int pixels) {
  int n = blockIdx.z * blockDim.z + threadIdx.z, c = blockIdx.y * blockDim.y + threadIdx.y;
  int p = blockIdx.x * blockDim.x + threadIdx.x;
  if (n < batch && c < channels && p < pixels) {
    int at = (n * channels + c) * pixels + p;
    out[at] = (float(x[at]) - mean[c]) / sqrtf(variance[c] + eps) * gamma[c] + beta[c];
  }
}

__global__ void rotary(const __nv_bfloat16* __restrict__ x, const float* __restrict__ cos,
                       const float* __restrict__ sin, __nv_bfloat16* __restrict__ out, int tokens,
                       int heads, int width) {
  int t = blockIdx.z * blockDim.z + threadIdx.z, h = blockIdx.y * blockDim.y + threadIdx.y;
  int d = blockIdx.x * blockDim.x + threadIdx.x;
  if (t < tokens && h < heads && d < width) {
    int half = width / 2, at = (t * heads + h) * width + d;
    float other = d < half ? -x[at + half] : x[at - half];
    out[at] = float(x[at]) * cos[t * width + d] + other * sin[t * width + d];
  }
}

}
