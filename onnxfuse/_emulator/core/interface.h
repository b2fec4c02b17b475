/* What Python and the core share. native.py mirrors the structures and reads the enumerators from this
 * file, so each is written as NAME = number. */
#pragma once

#include <stdint.h>

#include "interrupts.h"

typedef uint32_t Mask; /* One bit a lane. */
typedef int64_t Stamp; /* Who made an access, and when: see clocks.h. */
typedef struct Warp Warp;
typedef struct Instruction Instruction;
typedef void Handler(Warp *warp, const Instruction *instruction, Mask mask);

/* A warp's registers are planes of one 32-bit word a lane. A 64-bit register is two planes, low then
 * high; a narrower one is a plane whose upper bits mean nothing; a predicate is a single word, a Mask.
 * Constants and special registers are planes too, so every operand is an offset in words. */
enum { LANES = 32 };
enum {
    PLANE_UNUSED = 0, /* What the operands that an instruction lacks point at. */
    PLANE_TID = 1,    /* x, y and z, as for the next seven */
    PLANE_NTID = 4,
    PLANE_CTAID = 7,
    PLANE_NCTAID = 10,
    PLANE_CLUSTER_CTAID = 13,
    PLANE_CLUSTER_NCTAID = 16,
    PLANE_CLUSTERID = 19,
    PLANE_NCLUSTERID = 22,
    PLANE_CLUSTER_CTARANK = 25,
    PLANE_CLUSTER_NCTARANK = 26,
    PLANE_LANEID = 27,
    PLANE_WARPID = 28,
    PLANE_DYNAMIC_SHARED_BYTES = 29,
    PLANE_CARRY = 30,
    PLANE_FLUSHED = 31, /* Three copies of operands, without their subnormals. */
    PLANE_FIRST_FREE = 34,
};

/* The top bits of an address say which tensor or variable it was derived from. */
enum { WINDOW_SHIFT = 48, SHARED_TAG_SHIFT = 24 };
enum { WINDOW_OF_SHARED = 0x7000, WINDOW_OF_LOCAL = 0x7100, WINDOW_OF_PARAM = 0x7200 };

enum {
    FLOW_NEXT = 0,
    FLOW_BRANCH = 1,
    FLOW_EXIT = 2,
    FLOW_BARRIER = 3,    /* Arrives at a named barrier. */
    FLOW_MEMBERS = 4,    /* Waits for the lanes in operand MEMBERS. */
    FLOW_WHOLE_WARP = 5, /* Waits for all 32 lanes. */
    FLOW_WAIT = 6,       /* Runs again later if its handler finds the warp blocked. */
};
enum { OPERANDS = 14, MEMBERS = 13 };

/* Modes of memory instructions. */
enum {
    SPACE_GLOBAL = 0,
    SPACE_SHARED = 1,
    SPACE_LOCAL = 2,
    SPACE_CONST = 3,
    SPACE_GENERIC = 4,
    SPACE_CLUSTER = 5, /* The shared memory of any block in the cluster. */
    SPACE_BITS = 7,
    ACCESS_SIGNED = 0x8,
    ACCESS_BYTES = 0x10,  /* Elements are of 8 bits... */
    ACCESS_HALVES = 0x20, /* ...or of 16; else each plane is one. */
    ACCESS_STRONG = 0x40, /* May overlap in time with other strong accesses. */
    ACCESS_RELEASE = 0x80,
    ACCESS_BLOCK_SCOPE = 0x100,
    ACCESS_NONCOHERENT = 0x200,
    ACCESS_DISCARDED = 0x400, /* A reduction: the thread never learns the old value. */
    ACCESS_TRANSPOSED = 0x800,
    ACCESS_ASYNCHRONOUS = 0x1000,
};
enum { COPY_IM2COL = 1, COPY_MULTICAST = 2, COPY_READ_ONLY = 4 };
enum {
    ATOMIC_ADD = 0,
    ATOMIC_INC = 1,
    ATOMIC_DEC = 2,
    ATOMIC_MIN = 3,
    ATOMIC_MAX = 4,
    ATOMIC_AND = 5,
    ATOMIC_OR = 6,
    ATOMIC_XOR = 7,
    ATOMIC_EXCH = 8,
    ATOMIC_CAS = 9,
};

/* Modes of arithmetic. */
enum {
    ROUND_RN = 0,
    ROUND_RZ = 1,
    ROUND_RM = 2,
    ROUND_RP = 3,
    ROUND_BITS = 3,
    FLUSH_SOURCES = 0x4,
    FLUSH_RESULT = 0x8,
    SATURATE = 0x10,
    TO_INTEGRAL = 0x20,
    KEEP_FINITE = 0x40,
};
enum { CARRY_IN = 1, CARRY_OUT = 2, CARRY_SUBTRACT = 4 };
enum { IS_LESS = 1, IS_EQUAL = 2, IS_GREATER = 4, IS_UNORDERED = 8 };
enum { IS_ZERO = 1, IS_SUBNORMAL = 2, IS_NORMAL = 4, IS_INFINITE = 8, IS_NAN = 16 };
enum { KIND_U = 0, KIND_S = 1, KIND_F = 2, KIND_BF = 3 };

/* Modes of collectives. */
enum { SHUFFLE_UP = 0, SHUFFLE_DOWN = 1, SHUFFLE_BFLY = 2, SHUFFLE_IDX = 3 };
enum { VOTE_ALL = 0, VOTE_ANY = 1, VOTE_UNI = 2, VOTE_BALLOT = 3, VOTE_POPC = 4 };
enum { BARRIER_ALIGNED = 1, BARRIER_ARRIVES = 2 };
enum { BYTE_U8 = 0, BYTE_S8 = 1, BYTE_E4M3 = 2, BYTE_E5M2 = 3 };

struct Instruction {
    Handler *run;
    Handler *inner;    /* What op_with_modifiers wraps. */
    int64_t immediate; /* An address offset, a branch target or a count. */
    uint32_t guard;
    Mask guard_flip;
    uint32_t mode;
    uint8_t flow;
    uint8_t counted; /* One PTX instruction may decode to several of these. */
    uint16_t size;
    uint32_t operands[OPERANDS];
};

/* The latest accesses to each granule of a stretch of memory. A granule is as wide as the kernel's
 * narrowest store, so every store covers whole granules. */
typedef struct {
    Stamp *writer, *first_reader, *last_reader;
    uint64_t was_read; /* Until then the readers' pages stay untouched, and so cost nothing. */
} Shadow;

/* The memory behind one pointer argument or module variable. */
typedef struct {
    uint64_t base, size;
    uint8_t *data;
    uint8_t *written; /* One bit a byte; null where that is not tracked. */
    uint64_t first_bit;
    Shadow *shadow; /* Null where nothing can write during this launch. */
    uint64_t shadow_offset;
    uint32_t writable, constant;
    const char *name;
    uint64_t sectors;
} Window;

/* A GPU's is opaque, so this layout is our own. Axes go from the innermost out. */
enum { TENSOR_MAP_BYTES = 128, TENSOR_MAP_MARK = 0x746d6170 };
typedef struct __attribute__((packed)) {
    uint64_t address, strides[4];
    uint32_t extents[5], box[5], mark;
    int32_t lower[3], upper[3]; /* An im2col map's corners. Its box is channels by pixels. */
    uint8_t pixel_strides[3], rank, element_bytes, swizzle_bytes, rounds_to_tf32, is_im2col;
} TensorMap;

typedef struct {
    uint32_t start, size;
    const char *name;
} SharedVariable;

typedef struct {
    uint64_t warp_instructions, tensor_core_instructions, load_sectors, store_sectors, bank_conflicts;
} Counters;

typedef struct {
    const char *kind;
    uint32_t instruction, block, thread;
    char detail[256];
} Finding;

typedef struct {
    const Instruction *code;
    const uint32_t *constants; /* Pairs: the offset of a plane, and the word that fills it. */
    const uint8_t *parameters;
    Window *windows;
    const SharedVariable *shared_variables;
    const uint32_t *cluster_order;
    Counters *profile;          /* For each instruction; may be null. */
    uint64_t instruction_limit; /* For each block. */
    uint32_t constant_count, window_count, shared_variable_count, cluster_count;
    uint32_t grid[3], block[3], cluster[3];
    uint32_t register_words, local_bytes, shared_bytes, dynamic_shared_bytes;
    uint32_t global_granule_shift, shared_granule_shift;
    uint32_t checks, dependent, parameter_bytes;
    uint32_t entry_registers; /* For each thread, where the kernel has setmaxnreg. */
    Counters counters;
    Finding finding;
} Launch;

/* Runs every block. On return, finding.kind is null unless the launch was stopped. */
void run_launch(Launch *launch, const Python *python);
