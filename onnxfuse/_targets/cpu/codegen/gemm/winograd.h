// A 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3): 16 products for each patch of 2 x 2 results, in place of 36.
//
// A task transforms a block of patches, and takes each panel of the transformed weights through the 16 points.
// Its differences would turn an infinity into NaN, and they let a huge pixel drown its neighbours even where its own
// weight is tiny. So it reports any result that is not finite, and any patch whose pixels differ too much in size.
//
//   pixel(call, image, y, x, tap_y, tap_x, spare) gives the channels that a tap of that result sees, or 0 for padding.
//   epilogue is the product's.

#define POINTS 16
#define WIDEST_RANGE 64
#define EACH_OF_FOUR(i) UNROLLED for (int i = 0; i < 4; ++i)

// Whether the pixels, each sized by its largest channel, are within WIDEST_RANGE of each other or else zero.
INLINE int is_even(const f32* pixels[4][4]) {
  f32 least = INFINITE, most = 0;
  EACH_OF_FOUR(i) {
    vf32 sizes[4] = {0};
    for (int channel = 0; channel < CHANNELS; channel += LANES)
      EACH_OF_FOUR(j) sizes[j] = larger(abs_f32(load_f32(pixels[i][j] + channel, LANES)), sizes[j]);
    EACH_OF_FOUR(j) {
      ACROSS(sizes[j], larger);
      const f32 size = sizes[j][0];
      most = size > most ? size : most, least = size > 0 && size < least ? size : least;
    }
  }
  return most <= WIDEST_RANGE * least;
}

// Whether the patch is even.
INLINE int transform_patch(const Call* call, Index image, Index y, Index x, Index height, Index width, f32* spare, f32* to,
                           Index plane) {
  const f32 *pixels[4][4], *const zeros = spare + POINTS * CHANNELS;
  EACH_OF_FOUR(i) EACH_OF_FOUR(j) {
    // The last line of a patch is the last tap of its second result, which an odd size may lack.
    const int exists = (i < 3 || y + 1 < height) && (j < 3 || x + 1 < width);
    const f32* found = exists ? pixel(call, image, y + i / 3, x + j / 3, i - i / 3, j - j / 3, spare + (4 * i + j) * CHANNELS) : 0;
    pixels[i][j] = found ? found : zeros;
  }
  for (int channel = 0; channel < CHANNELS; channel += LANES) {
    vf32 d[4], half[4][4];
    EACH_OF_FOUR(j) {
      EACH_OF_FOUR(i) d[i] = load_f32(pixels[i][j] + channel, LANES);
      half[0][j] = d[0] - d[2], half[1][j] = d[1] + d[2], half[2][j] = d[2] - d[1], half[3][j] = d[1] - d[3];
    }
    EACH_OF_FOUR(i) {
      const vf32 *h = half[i], whole[4] = {h[0] - h[2], h[1] + h[2], h[2] - h[1], h[1] - h[3]};
      EACH_OF_FOUR(j) store_f32(to + (4 * i + j) * plane + channel, whole[j], LANES);
    }
  }
  return is_even(pixels);
}

// Gives NaN in the lanes that had a result which is not finite, and zero in the others.
INLINE vf32 transform_sums(const f32* sums, Index plane, f32 results[2][2][PANEL]) {
  vf32 check = {0};
  for (int column = 0; column < PANEL; column += LANES) {
    vf32 m[4], half[2][4];
    EACH_OF_FOUR(j) {
      EACH_OF_FOUR(i) m[i] = load_f32(sums + (4 * i + j) * plane + column, LANES);
      half[0][j] = m[0] + m[1] + m[2], half[1][j] = m[1] - m[2] - m[3];
    }
    UNROLLED for (int i = 0; i < 2; ++i) {
      const vf32 *h = half[i], left = h[0] + h[1] + h[2], right = h[1] - h[2] - h[3];
      store_f32(results[i][0] + column, left, LANES), store_f32(results[i][1] + column, right, LANES);
      check = multiply_add(left + right, (vf32){0}, check);
    }
  }
  return check;
}

// Whether the task's results can be trusted. It gives up as soon as it knows that they cannot.
INLINE int run_winograd(const Call* call, Index task, const f32* weights, Index images, Index height, Index width,
                        Index block_patches, Index block_panels) {
  const Index across = (width + 1) / 2, per_image = (height + 1) / 2 * across, columns = ceil_quotient(PANELS, block_panels);
  const Index top = quotient(task, columns) * block_patches, patches = at_most(images * per_image - top, block_patches);
  const Index start = modulo(task, columns) * block_panels, stop = at_most(start + block_panels, PANELS);
  const Index tiles = ceil_quotient(patches, TILE_ROWS), step = at_most(ceil_quotient(2 * PANEL * sizeof(f32), tiles), 64);
  const Index short_height = quotient(patches, tiles), tall_tiles = patches - tiles * short_height;
  // The odd vector keeps the planes in different sets of the cache.
  const Index input_plane = block_patches * CHANNELS + LANES, sum_plane = block_patches * PANEL + LANES;
  f32* const inputs = (f32*)call->scratch;
  f32* const sums = inputs + POINTS * input_plane;
  f32* const spare = sums + POINTS * sum_plane;
  struct { Index image, y, x; } places[MOST_PATCHES];

  __builtin_memset(spare + POINTS * CHANNELS, 0, CHANNELS * sizeof(f32));
  for (Index i = 0; i < patches; ++i) {
    const Index image = quotient(top + i, per_image), own = top + i - image * per_image, line = quotient(own, across);
    places[i].image = image, places[i].y = 2 * line, places[i].x = 2 * (own - line * across);
    if (!transform_patch(call, image, places[i].y, places[i].x, height, width, spare, inputs + i * CHANNELS, input_plane)) return 0;
  }
  vf32 check = {0};
  for (Index panel = start; panel < stop; ++panel) {
    for (int point = 0; point < POINTS; ++point) {
      const f32* right = weights + (panel * POINTS + point) * CHANNELS * PANEL;
      Tile tile = {0, right, 0, CHANNELS, CHANNELS, PANEL, 0, (const char*)(right + CHANNELS * PANEL), step};
      for (Index number = 0, row = 0; number < tiles; ++number) {
        const Index rows = short_height + (number < tall_tiles);
        tile.left = inputs + point * input_plane + row * CHANNELS, tile.sums = sums + point * sum_plane + row * PANEL;
        ROUTINES->multiply[FLOATS][rows](&tile);
        tile.ahead += CHANNELS / 2 * step, row += rows;
      }
    }
    for (Index i = 0; i < patches; ++i) {
      f32 results[2][2][PANEL];
      check += transform_sums(sums + i * PANEL, sum_plane, results);
      for (Index y = places[i].y; y < at_most(places[i].y + 2, height); ++y) {
        const Index row = (places[i].image * height + y) * width + places[i].x;
        epilogue(call, 0, panel, row, at_most(width - places[i].x, 2), results[y % 2][0], (Totals){0});
      }
    }
  }
  EACH_LANE(LANES) if (check[lane] != 0) return 0;
  return 1;
}
