// Instantiates CUTLASS's persistent, warp-specialized Hopper GEMM. The macros come from peer.py.
#include <cutlass/cutlass.h>

#include <cutlass/device_kernel.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cutlass;
using TileShape = cute::Shape<cute::Int<TILE_M>, cute::Int<TILE_N>, cute::Int<TILE_K>>;
using ClusterShape = cute::Shape<cute::Int<CLUSTER>, cute::_1, cute::_1>;
constexpr int kAlignment = 16 / sizeof(ELEMENT);

using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, TileShape, ClusterShape, epilogue::collective::EpilogueTileAuto, float, float,
    void, layout::RowMajor, 8, half_t, layout::RowMajor, 8, epilogue::EPILOGUE>::CollectiveOp;
using Stages = gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::Sm90, arch::OpClassTensorOp, ELEMENT, layout::RowMajor, kAlignment, ELEMENT, layout::ColumnMajor,
    kAlignment, float, TileShape, ClusterShape, Stages, gemm::SCHEDULE>::CollectiveOp;
using Gemm = gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;

void* kernel() { return reinterpret_cast<void*>(device_kernel<Gemm>); }
