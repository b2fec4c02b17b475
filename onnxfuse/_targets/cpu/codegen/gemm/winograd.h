// 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3): 16 multiplications for each 2 x 2 output tile, in place of 36.
//
// A task transforms a block of 4 x 4 input tiles, and runs one GEMM for each of the 16 points and each panel of the
// transformed weights. The transforms subtract pixels, which turns an infinity into NaN and lets a huge pixel swamp
// its neighbours even where its own weight is tiny. So a task fails if a result is not finite or an input tile's
// dynamic range is too wide, and the direct convolution then runs instead. The generated functors:
//
//   load_pixel(call, image, y, x, tap_y, tap_x, staging) returns the channels under that tap, or null for padding.
//   epilogue is as in gemm.h.

#define POINTS 16
#define MAX_DYNAMIC_RANGE 64
#define EACH_OF_FOUR(i) UNROLLED for (int i = 0; i < 4; ++i)

// Whether the nonzero pixels, each measured by its largest channel, are within MAX_DYNAMIC_RANGE of each other.
INLINE int has_safe_range(const f32* pixels[4][4]) {
  f32 smallest = INFINITE, largest = 0;
  EACH_OF_FOUR(i) {
    vf32 magnitudes[4] = {0};
    for (int channel = 0; channel < CHANNELS; channel += LANES)
      EACH_OF_FOUR(j) magnitudes[j] = max_f32(abs_f32(load_f32(pixels[i][j] + channel, LANES)), magnitudes[j]);
    EACH_OF_FOUR(j) {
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
  const f32 *pixels[4][4], *const zeros = staging + POINTS * CHANNELS;
  EACH_OF_FOUR(i) EACH_OF_FOUR(j) {
    // A tile's last row or column is the last tap of its second output, which an odd size lacks.
    const int exists = (i < 3 || y + 1 < height) && (j < 3 || x + 1 < width);
    const f32* found =
        exists ? load_pixel(call, image, y + i / 3, x + j / 3, i - i / 3, j - j / 3, staging + (4 * i + j) * CHANNELS) : 0;
    pixels[i][j] = found ? found : zeros;
  }
  for (int channel = 0; channel < CHANNELS; channel += LANES) {
    vf32 d[4], half[4][4];
    EACH_OF_FOUR(j) {
      EACH_OF_FOUR(i) d[i] = load_f32(pixels[i][j] + channel, LANES);
      half[0][j] = d[0] - d[2], half[1][j] = d[1] + d[2], half[2][j] = d[2] - d[1], half[3][j] = d[1] - d[3];
    }
    EACH_OF_FOUR(i) {
      const vf32 *h = half[i], full[4] = {h[0] - h[2], h[1] + h[2], h[2] - h[1], h[1] - h[3]};
      EACH_OF_FOUR(j) store_f32(to + (4 * i + j) * plane + channel, full[j], LANES);
    }
  }
  return has_safe_range(pixels);
}

// Computes A^T m A for one tile. Returns NaN in the lanes that had a non-finite result, and zero in the others.
INLINE vf32 transform_output(const f32* acc, Index plane, f32 results[2][2][NR]) {
  vf32 check = {0};
  for (int column = 0; column < NR; column += LANES) {
    vf32 m[4], half[2][4];
    EACH_OF_FOUR(j) {
      EACH_OF_FOUR(i) m[i] = load_f32(acc + (4 * i + j) * plane + column, LANES);
      half[0][j] = m[0] + m[1] + m[2], half[1][j] = m[1] - m[2] - m[3];
    }
    UNROLLED for (int i = 0; i < 2; ++i) {
      const vf32 *h = half[i], y0 = h[0] + h[1] + h[2], y1 = h[1] - h[2] - h[3];
      store_f32(results[i][0] + column, y0, LANES), store_f32(results[i][1] + column, y1, LANES);
      check = multiply_add(y0 + y1, (vf32){0}, check);
    }
  }
  return check;
}

// Returns whether the task's results are valid, and stops early if they are not.
INLINE int run_winograd(const Call* call, Index task, const f32* weights, Index images, Index height, Index width,
                        Index block_tiles, Index nc_panels) {
  const Index tiles_x = (width + 1) / 2, per_image = (height + 1) / 2 * tiles_x, n_blocks = ceil_div(PANELS, nc_panels);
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
    origins[i].image = image, origins[i].y = 2 * tile_y, origins[i].x = 2 * (in_image - tile_y * tiles_x);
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
      f32 results[2][2][NR];
      check += transform_output(acc + i * NR, acc_plane, results);
      for (Index y = origins[i].y; y < index_min(origins[i].y + 2, height); ++y) {
        const Index row = (origins[i].image * height + y) * width + origins[i].x;
        epilogue(call, 0, panel, row, index_min(width - origins[i].x, 2), results[y % 2][0], (EpilogueArgs){0});
      }
    }
  }
  EACH_LANE(LANES) if (check[lane] != 0) return 0;
  return 1;
}
