// Reduces any number of arrays in one pass, and writes the result to any number of outputs.
//
// One thread owns each element and combines the inputs in order, so every output gets the same
// bits. With inputs and outputs on mapped peers this is the single-kernel all-reduce.
#include "cuda/bulk.h"
#include "cuda/table.h"

namespace pydevsync::cuda {
namespace {

// Holds the jobs of one launch.
struct Table {
  BlockTable blocks;
  int inputs;
  int outputs;
  bool mean;
  bool aligned[kMaxJobs];  // every array of the job, to 16 bytes
  int64_t counts[kMaxJobs];
  char* arrays[kMaxArrays];  // inputs + outputs for each job
};

// Reduces `kCount` adjacent elements of every input, and stores them in every output.
template <typename T, Op kOp, int kCount>
PDS_DEVICE void reduce_unit(const Table& table, char* const* arrays, int64_t element) {
  using U = Unit<T, kCount>;
  const auto at = [&](int i) { return reinterpret_cast<U*>(arrays[i] + element * sizeof(T)); };
  ComputeType<T> total[kCount];
  U unit = load(at(0));
#pragma unroll
  for (int i = 0; i < kCount; ++i) total[i] = widen(unit.at[i]);
#pragma unroll 4
  for (int input = 1; input < table.inputs; ++input) {
    unit = load(at(input));
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = combine<kOp>(total[i], widen(unit.at[i]));
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (kOp == Op::kSum && table.mean) total[i] /= static_cast<ComputeType<T>>(table.inputs);
    unit.at[i] = narrow<T>(total[i]);
  }
  for (int output = 0; output < table.outputs; ++output) store(at(table.inputs + output), unit);
}

// Reduces this block's units of the job to which the block belongs.
template <typename T, Op kOp>
__global__ void __launch_bounds__(kThreads) reduce_kernel(const __grid_constant__ Table table) {
  constexpr int kWidest = 16 / sizeof(T);
  const int job = table.blocks.job_of_block();
  char* const* arrays = table.arrays + job * (table.inputs + table.outputs);
  const int64_t count = table.counts[job];
  // Whole units come first, then each remaining element as a unit of its own.
  const int64_t whole_units = table.aligned[job] ? count / kWidest : 0;
#pragma unroll 1
  for (int k = 0; k < kUnitsPerThread; ++k) {
    const int64_t unit = table.blocks.first_unit(job) + k * kThreads;
    if (unit < whole_units) {
      reduce_unit<T, kOp, kWidest>(table, arrays, unit * kWidest);
    } else if (const int64_t element = unit + whole_units * (kWidest - 1); element < count) {
      reduce_unit<T, kOp, 1>(table, arrays, element);
    }
  }
}

// Queues the jobs of one dtype, with as many in each launch as its table holds.
template <typename T, Op kOp>
void reduce_jobs_of(DType dtype, cudaStream_t stream, const std::vector<ReduceJob>& jobs) {
  Table table{{}, jobs[0].inputs, jobs[0].outputs, jobs[0].op == Op::kMean, {}, {}, {}};
  const int arrays = table.inputs + table.outputs;
  const auto flush = [&] {
    launch(reduce_kernel<T, kOp>, table.blocks.blocks(), stream, table);
    table.blocks = {};
  };
  for (const ReduceJob& job : jobs) {
    if (job.dtype != dtype) continue;
    const int index = table.blocks.jobs;
    uintptr_t address_bits = 0;
    for (int i = 0; i < arrays; ++i) {
      table.arrays[index * arrays + i] = job.arrays[i];
      address_bits |= reinterpret_cast<uintptr_t>(job.arrays[i]);
    }
    table.aligned[index] = address_bits % 16 == 0;
    table.counts[index] = job.count;
    const int unit = table.aligned[index] ? 16 / sizeof(T) : 1;
    table.blocks.add(job.count / unit + job.count % unit);
    if (table.blocks.jobs == lesser(kMaxJobs, kMaxArrays / arrays)) flush();
  }
  flush();
}

}  // namespace

void reduce_many(cudaStream_t stream, const std::vector<ReduceJob>& jobs) {
  if (jobs.empty()) return;
  if (jobs[0].inputs + jobs[0].outputs > kMaxArrays) throw std::length_error("too many arrays");
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16}) {
    with_type(dtype, [&](auto type) {
      with_op(jobs[0].op, [&](auto op) {
        reduce_jobs_of<decltype(type), decltype(op)::value>(dtype, stream, jobs);
      });
    });
  }
}

}  // namespace pydevsync::cuda
