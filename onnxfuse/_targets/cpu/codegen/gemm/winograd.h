// 3 x 3 convolution by Winograd's F(OUTPUTS x OUTPUTS, 3 x 3): 16 multiplications for each 2 x 2 output tile in place of 36,
// or 36 for each 4 x 4 one in place of 144.
//
// A task transforms a block of input tiles, and runs one GEMM for each of the POINTS and each panel of the
// transformed weights. The transforms subtract pixels, which turns an infinity into NaN and lets a huge pixel swamp
// its neighbours even where its own weight is tiny. So a task fails if a result is not finite or an input tile's
// dynamic range is too wide, and the direct convolution then runs instead. The generated functors:
//
//   load_pixel(call, image, y, x, tap_y, tap_x, staging) returns the channels under that tap, or null for padding.
//   epilogue is as in gemm.h.

#define SIDE (OUTPUTS + 2)
#define POINTS (SIDE * SIDE)
#define MAX_DYNAMIC_RANGE 64
#define ALONG_SIDE(i) UNROLLED for (int i = 0; i < SIDE; ++i)
#define EACH_OUTPUT(i) UNROLLED for (int i = 0; i < OUTPUTS; ++i)

// B^T d and A^T m along one axis, for the points 0, 1, -1, then 2 and -2 if OUTPUTS is 4, and infinity.
#if OUTPUTS == 2
INLINE void input_line(const vf32* d, vf32* y) { y[0] = d[0] - d[2], y[1] = d[1] + d[2], y[2] = d[2] - d[1], y[3] = d[1] - d[3]; }
INLINE void output_line(const vf32* m, vf32* y) { y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] - m[3]; }
#else
INLINE vf32 plus_times(vf32 x, f32 factor, vf32 y) { return multiply_add(splat_f32(factor), y, x); }
INLINE void input_line(const vf32* d, vf32* y) {
  const vf32 even1 = plus_times(d[4], -4, d[2]), odd1 = plus_times(d[3], -4, d[1]), even2 = d[4] - d[2], odd2 = d[3] - d[1];
  y[0] = plus_times(even2, 4, d[0] - d[2]), y[1] = even1 + odd1, y[2] = even1 - odd1;
  y[3] = plus_times(even2, 2, odd2), y[4] = plus_times(even2, -2, odd2), y[5] = plus_times(d[5] - d[3], -4, odd2);
}
INLINE void output_line(const vf32* m, vf32* y) {
  const vf32 even1 = m[1] + m[2], odd1 = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
  y[0] = m[0] + even1 + even2, y[1] = plus_times(odd1, 2, odd2), y[2] = plus_times(even1, 4, even2);
  y[3] = plus_times(odd1, 8, odd2) + m[5];
}
#endif

// Whether the nonzero pixels, each measured by its largest channel, are within MAX_DYNAMIC_RANGE of each other.
INLINE int has_safe_range(const f32* pixels[SIDE][SIDE]) {
  f32 smallest = INFINITE, largest = 0;
  ALONG_SIDE(i) {
    vf32 magnitudes[SIDE] = {0};
    for (int channel = 0; channel < CHANNELS; channel += LANES)
      ALONG_SIDE(j) magnitudes[j] = max_f32(abs_f32(load_f32(pixels[i][j] + channel, LANES)), magnitudes[j]);
    ALONG_SIDE(j) {
      ALL_REDUCE_LANES(magnitudes[j], max_f32);
      const f32 magnitude = magnitudes[j][0];
      largest = magnitude > largest ? magnitude : largest, smallest = magnitude > 0 && magnitude < smallest ? magnitude : smallest;
    }
  }
  return largest <= MAX_DYNAMIC_RANGE * smallest;
}

// Computes B^T d B for one tile, and returns has_safe_range.
INLINE int transform_input(const Call* call, Index image, Index y, Index x, Index height, Index width, f32* staging, f32* to,
                           Index plane) {
  const f32 *pixels[SIDE][SIDE], *const zeros = staging + POINTS * CHANNELS;
  ALONG_SIDE(i) ALONG_SIDE(j) {
    // Past the third, each row or column is the last tap of a further output, which the image may lack.
    const int down = i > 2 ? i - 2 : 0, right = j > 2 ? j - 2 : 0;
    const int exists = (!down || y + down < height) && (!right || x + right < width);
    const f32* found = exists ? load_pixel(call, image, y + down, x + right, i - down, j - right, staging + (SIDE * i + j) * CHANNELS) : 0;
    pixels[i][j] = found ? found : zeros;
  }
  for (int channel = 0; channel < CHANNELS; channel += LANES) {
    vf32 d[SIDE], line[SIDE], half[SIDE][SIDE];
    ALONG_SIDE(j) {
      ALONG_SIDE(i) d[i] = load_f32(pixels[i][j] + channel, LANES);
      input_line(d, line);
      ALONG_SIDE(i) half[i][j] = line[i];
    }
    ALONG_SIDE(i) {
      input_line(half[i], line);
      ALONG_SIDE(j) store_f32(to + (SIDE * i + j) * plane + channel, line[j], LANES);
    }
  }
  return has_safe_range(pixels);
}

// Computes A^T m A for one tile. Returns NaN in the lanes that had a non-finite result, and zero in the others.
INLINE vf32 transform_output(const f32* acc, Index plane, f32 results[OUTPUTS][OUTPUTS][NR]) {
  vf32 check = {0};
  for (int column = 0; column < NR; column += LANES) {
    vf32 m[SIDE], line[OUTPUTS], half[OUTPUTS][SIDE];
    ALONG_SIDE(j) {
      ALONG_SIDE(i) m[i] = load_f32(acc + (SIDE * i + j) * plane + column, LANES);
      output_line(m, line);
      EACH_OUTPUT(i) half[i][j] = line[i];
    }
    EACH_OUTPUT(i) {
      output_line(half[i], line);
      EACH_OUTPUT(j) store_f32(results[i][j] + column, line[j], LANES);
      UNROLLED for (int j = 0; j < OUTPUTS; j += 2) check = multiply_add(line[j] + line[j + 1], (vf32){0}, check);
    }
  }
  return check;
}

// Returns whether the task's results are valid, and stops early if they are not.
INLINE int run_winograd(const Call* call, Index task, const f32* weights, Index images, Index height, Index width,
                        Index block_tiles, Index nc_panels) {
  const Index tiles_x = ceil_div(width, OUTPUTS), per_image = ceil_div(height, OUTPUTS) * tiles_x, n_blocks = ceil_div(PANELS, nc_panels);
  const Index first_tile = quotient(task, n_blocks) * block_tiles,
              tile_count = index_min(images * per_image - first_tile, block_tiles);
  const Index first_panel = modulo(task, n_blocks) * nc_panels, end_panel = index_min(first_panel + nc_panels, PANELS);
  const Index micro_tiles = ceil_div(tile_count, MR), step = index_min(ceil_div(2 * NR * sizeof(f32), micro_tiles), 64);
  const Index min_height = quotient(tile_count, micro_tiles), tall_micro_tiles = tile_count - micro_tiles * min_height;
  // One vector of padding maps the planes to different cache sets.
  const Index input_plane = block_tiles * CHANNELS + LANES, acc_plane = block_tiles * NR + LANES;
  f32* const inputs = (f32*)call->scratch;
  f32* const acc = inputs + POINTS * input_plane;
  f32* const staging = acc + POINTS * acc_plane;
  struct { Index image, y, x; } origins[MAX_TILES];

  __builtin_memset(staging + POINTS * CHANNELS, 0, CHANNELS * sizeof(f32));
  for (Index i = 0; i < tile_count; ++i) {
    const Index image = quotient(first_tile + i, per_image), in_image = first_tile + i - image * per_image,
                tile_y = quotient(in_image, tiles_x);
    origins[i].image = image, origins[i].y = OUTPUTS * tile_y, origins[i].x = OUTPUTS * (in_image - tile_y * tiles_x);
    if (!transform_input(call, image, origins[i].y, origins[i].x, height, width, staging, inputs + i * CHANNELS, input_plane)) return 0;
  }
  vf32 check = {0};
  for (Index panel = first_panel; panel < end_panel; ++panel) {
    for (int point = 0; point < POINTS; ++point) {
      const f32* b = weights + (panel * POINTS + point) * CHANNELS * NR;
      MicrokernelArgs args = {0, b, 0, CHANNELS, CHANNELS, NR, 0, (const char*)(b + CHANNELS * NR), step};
      for (Index micro_tile = 0, row = 0; micro_tile < micro_tiles; ++micro_tile) {
        const Index rows = min_height + (micro_tile < tall_micro_tiles);
        args.a = inputs + point * input_plane + row * CHANNELS, args.c = acc + point * acc_plane + row * NR;
        MICROKERNELS->gemm[GEMM_F32][rows](&args);
        args.prefetch += CHANNELS / 2 * step, row += rows;
      }
    }
    for (Index i = 0; i < tile_count; ++i) {
      f32 results[OUTPUTS][OUTPUTS][NR];
      check += transform_output(acc + i * NR, acc_plane, results);
      for (Index y = origins[i].y; y < index_min(origins[i].y + OUTPUTS, height); ++y) {
        const Index row = (origins[i].image * height + y) * width + origins[i].x;
        epilogue(call, 0, panel, row, index_min(width - origins[i].x, OUTPUTS), results[y % OUTPUTS][0], (EpilogueArgs){0});
      }
    }
  }
  EACH_LANE(LANES) if (check[lane] != 0) return 0;
  return 1;
}
