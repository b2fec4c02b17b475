// One kernel launch, with its tensor maps.

#define MOST_TENSOR_AXES 5

typedef struct {
  _Alignas(128) unsigned char opaque[128];
} TensorMap;

enum { MAP_UINT8, MAP_UINT16, MAP_UINT32, MAP_UINT64 = 4, MAP_TFLOAT32 = 11 };
enum { NO_INTERLEAVE = 0, L2_PROMOTION_128B = 2, FILL_WITH_ZEROS = 0 };

// As tensor_maps.py has it encoded for a session.
static int encode(const PlanTensorMap* x, const Index* values, char* buffer, TensorMap* map, Error* error) {
  const int rank = x->rank, width = x->element_bytes;
  const int type = x->rounds_to_tf32 ? MAP_TFLOAT32 : width == 8 ? MAP_UINT64 : width == 4 ? MAP_UINT32 : width == 2 ? MAP_UINT16 : MAP_UINT8;
  const int swizzle = __builtin_ctz(x->box[0] * width / 16);  // 1, 2 and 3 stand for rows of 32, 64 and 128 bytes
  const Index *extents = values + 1, *strides = extents + rank, *corners = strides + rank - 1;
  unsigned traversal[MOST_TENSOR_AXES] = {1, 1, 1, 1, 1};
  if (x->im2col_strides) {
    int lower[MOST_TENSOR_AXES], upper[MOST_TENSOR_AXES];
    for (int i = 0; i < rank - 2; ++i) lower[i] = corners[i], upper[i] = corners[rank - 2 + i], traversal[i + 1] = x->im2col_strides[i];
    CU(TensorMapEncodeIm2col, map, type, rank, buffer + values[0], extents, strides, lower, upper, x->box[0], x->box[1], traversal,
       NO_INTERLEAVE, swizzle, L2_PROMOTION_128B, FILL_WITH_ZEROS);
  } else
    CU(TensorMapEncodeTiled, map, type, rank, buffer + values[0], extents, strides, x->box, traversal, NO_INTERLEAVE, swizzle,
       L2_PROMOTION_128B, FILL_WITH_ZEROS);
  Index spanned_bytes = extents[0] * width;
  for (int axis = 1; axis < rank; ++axis) spanned_bytes += (extents[axis] - 1) * strides[axis - 1];
  if (spanned_bytes < SMALL_TENSOR_BYTES && driver_version <= LAST_FAULTY_DRIVER) map->opaque[FAULTY_BIT / 8] &= ~(1 << FAULTY_BIT % 8);
  return 0;
}

// The driver and the kernel would each see only the low half of a number that is too large.
static int check_limits(const Command* command, const KernelImage* image, Error* error) {
  const Index* values = command->values;
  if (values[GRID_X] > INT32_MAX || values[GRID_Y] > 65535 || values[GRID_Z] > 65535)
    return fail(error, BAD_INPUT, "the inputs are too large for a GPU: %s would need a grid of %lld x %lld x %lld blocks", image->name,
                values[GRID_X], values[GRID_Y], values[GRID_Z]);
  for (const Index* x = values + FIRST_SCALAR; image->index_bits == 32 && x < values + FIRST_SCALAR + command->launch->scalar_count; ++x)
    if (*x != (int32_t)*x) return fail(error, BAD_INPUT, "the inputs are too large for %s, whose indices have 32 bits", image->name);
  return 0;
}

// `follows_ours` lets a kernel that waits for its predecessor itself start early.
static int launch(const Gpu* gpu, const Command* command, char** addresses, void* stream, int follows_ours, Error* error) {
  const PlanLaunch* x = command->launch;
  const Index* values = command->values;
  TensorMap maps[x->tensor_map_count + 1];
  void *parameters[x->buffer_count + x->tensor_map_count + x->scalar_count + 1], **next = parameters;
  for (int i = 0; i < x->buffer_count; ++i) *next++ = addresses + command->buffers[i];
  for (int i = 0; i < x->tensor_map_count; ++i) {
    const PlanTensorMap* layout = x->tensor_maps + i;
    TRY(encode(layout, values + layout->values_at, addresses[command->buffers[layout->buffer]], *next++ = maps + i, error));
  }
  // The driver copies as many bytes as the parameter has, and every target is little-endian.
  for (int i = 0; i < x->scalar_count; ++i) *next++ = (void*)(values + FIRST_SCALAR + i);

  // Only the architecture that passed the first-use check overlaps its kernels. A cluster's size is in the kernel.
  static const LaunchAttribute early = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  const int is_early = follows_ours && gpu->target->kernels[x->kernel]->is_dependent && gpu->target->capability == gpu->capability &&
                       driver_version >= PROGRAMMATIC_EDGES_SINCE;
  LaunchConfig config = {.block = {x->threads, 1, 1}, values[SHARED_BYTES], stream, &early, is_early};
  for (int axis = 0; axis < 3; ++axis) config.grid[axis] = values[GRID_X + axis] > 1 ? values[GRID_X + axis] : 1;  // as a session launches it
  return CHECKED(LaunchKernelEx, &config, gpu->kernels[x->kernel].function, parameters, 0);
}
