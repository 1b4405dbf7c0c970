// Names the kernels of one instruction set.
#include "cpu/kernels.h"

#define PDS_QUOTE(name) #name
#define PDS_NAME(name) PDS_QUOTE(name)

namespace pydevsync::cpu::PDS_ISA {

extern const LossKernels kAlong;
extern const LossKernels kAcross;
extern const InPlaceKernels kInPlace;
extern const TokenKernels kTokenStatistics;
extern const TokenKernels kDivergence;
extern const BulkKernels kBulk;
void sample_math(MathFunction, DType, void* values, int64_t size);
extern const Kernels kKernels{PDS_NAME(PDS_ISA), kAlong,      kAcross, kInPlace,
                              kTokenStatistics,  kDivergence, kBulk,   sample_math};

}  // namespace pydevsync::cpu::PDS_ISA
