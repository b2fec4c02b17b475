// Instantiates the forward kernel of CUTLASS's Hopper FMHA example. The macros come from peer.py.
#include <cutlass/cutlass.h>

#include <cute/tensor.hpp>
#include <cutlass/device_kernel.h>

#include <collective/fmha_fusion.hpp>
#include <kernel/fmha_kernel_builder.hpp>

using namespace cutlass;
using TileShape = cute::Shape<cute::Int<QUERIES>, cute::Int<KEYS>, cute::Int<HEAD>>;
using Strides = cute::tuple<int, cute::_1, cute::tuple<int, int>>;
using Consumers = fmha::kernel::Option<fmha::kernel::Tag::kNumMmaWarpGroups, cute::Int<CONSUMERS>>;
using Attention = fmha::kernel::FmhaBuilder<
    half_t, float, float, TileShape, Strides, Strides, Strides, fmha::collective::MASK,
    gemm::KernelTmaWarpSpecializedCooperative, Consumers>::Kernel;

void* kernel() { return reinterpret_cast<void*>(device_kernel<Attention>); }
