// Packing, unpacking, splitting and concatenating are all this one copy, with or without a cast.
//
// Cost: each byte is read once and written once, 16 at a time where addresses and runs allow.
#include <map>
#include <utility>

#include "cuda/bulk.h"
#include "cuda/table.h"

namespace pydevsync::cuda {
namespace {

// Describes a copy whose runs and count are in units, which a thread moves in one instruction.
struct UnitJob {
  Runs to;
  Runs from;
  int64_t units;
  int unit;  // in bytes for a copy, in elements for a cast
};

struct CopyTable {
  BlockTable blocks;
  UnitJob jobs[kMaxJobs];
};

// Moves this thread's units of a job, from `first` on. All loads start before the first store.
template <typename To, typename From, typename Convert>
PDS_DEVICE void copy_units(const UnitJob& job, int64_t first, Convert convert_unit) {
  From values[kUnitsPerThread] = {};
#pragma unroll
  for (int k = 0; k < kUnitsPerThread; ++k) {
    const int64_t i = first + k * kThreads;
    if (i >= job.units) break;
    values[k] = load(reinterpret_cast<const From*>(job.from.data) + job.from.offset_of(i));
  }
#pragma unroll
  for (int k = 0; k < kUnitsPerThread; ++k) {
    const int64_t i = first + k * kThreads;
    if (i >= job.units) break;
    store(reinterpret_cast<To*>(job.to.data) + job.to.offset_of(i), convert_unit(values[k]));
  }
}

template <typename Word>
PDS_DEVICE void copy_words(const UnitJob& job, int64_t first) {
  copy_units<Word, Word>(job, first, [](Word word) { return word; });
}

// Copies the bytes of the job to which this block belongs.
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyTable table) {
  const int index = table.blocks.job_of_block();
  const UnitJob& job = table.jobs[index];
  const int64_t first = table.blocks.first_unit(index);
  if (job.unit == 16) return copy_words<Unit<uint32_t, 4>>(job, first);
  if (job.unit == 8) return copy_words<uint64_t>(job, first);
  if (job.unit == 4) return copy_words<uint32_t>(job, first);
  if (job.unit == 2) return copy_words<uint16_t>(job, first);
  copy_words<uint8_t>(job, first);
}

template <typename To, typename From, int kCount>
PDS_DEVICE void cast_units(const UnitJob& job, int64_t first) {
  copy_units<Unit<To, kCount>, Unit<From, kCount>>(job, first, [](Unit<From, kCount> from) {
    Unit<To, kCount> to;
#pragma unroll
    for (int i = 0; i < kCount; ++i) to.at[i] = convert<To>(from.at[i]);
    return to;
  });
}

// Casts the elements of the job to which this block belongs.
template <typename To, typename From>
__global__ void __launch_bounds__(kThreads) cast_kernel(const __grid_constant__ CopyTable table) {
  constexpr int kWidest = 16 / (sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From));
  const int index = table.blocks.job_of_block();
  const UnitJob& job = table.jobs[index];
  const int64_t first = table.blocks.first_unit(index);
  if (job.unit == 1) {
    cast_units<To, From, 1>(job, first);
  } else {
    cast_units<To, From, kWidest>(job, first);
  }
}

using Kernel = void (*)(CopyTable);

// Returns the kernel for a job's pair of dtypes.
Kernel kernel_for(const CopyJob& job) {
  Kernel kernel = copy_kernel;
  if (job.to_code == job.from_code) return kernel;
  with_type(DType{job.to_code}, [&](auto to) {
    with_type(DType{job.from_code}, [&](auto from) {
      using To = decltype(to);
      using From = decltype(from);
      if constexpr (!std::is_same_v<To, From>) kernel = cast_kernel<To, From>;
    });
  });
  return kernel;
}

// Calls add(job) with the job in its widest units. A long dense job whose length is odd keeps
// them, and its last few elements become a second job.
template <typename Add>
void in_units(CopyJob job, Add add) {
  const bool casts = job.to_code != job.from_code;
  int to_size = size_of_code(job.to_code);
  int from_size = size_of_code(job.from_code);
  if (!casts) {
    for (int64_t* length :
         {&job.count, &job.to.width, &job.to.pitch, &job.from.width, &job.from.pitch}) {
      *length *= to_size;
    }
    to_size = 1;
    from_size = 1;
  }
  const bool long_and_dense =
      job.to.width == job.count && job.from.width == job.count && job.count > 4 * kUnitsPerBlock;
  const auto allows = [&](const Runs& runs, int size, int unit) {
    return reinterpret_cast<uintptr_t>(runs.data) % (size * unit) == 0 &&
           (long_and_dense || (runs.width % unit == 0 && runs.pitch % unit == 0));
  };
  int unit = 16 / greater(to_size, from_size);
  while (unit > 1 && !(allows(job.to, to_size, unit) && allows(job.from, from_size, unit))) {
    unit = casts ? 1 : unit / 2;
  }
  const auto scaled = [&](Runs runs) {
    return Runs{runs.data, runs.width / unit, runs.pitch / unit};
  };
  add(UnitJob{scaled(job.to), scaled(job.from), job.count / unit, unit});
  if (const int64_t rest = job.count % unit) {
    const int64_t done = job.count - rest;
    add(UnitJob{{job.to.data + done * to_size, rest, rest},
                {job.from.data + done * from_size, rest, rest},
                rest,
                1});
  }
}

}  // namespace

void copy_many(cudaStream_t stream, const std::vector<CopyJob>& jobs) {
  std::map<Kernel, CopyTable> tables;
  for (const CopyJob& job : jobs) {
    const Kernel kernel = kernel_for(job);
    CopyTable& table = tables[kernel];
    in_units(job, [&](const UnitJob& part) {
      table.jobs[table.blocks.add(part.units)] = part;
      if (table.blocks.jobs < kMaxJobs) return;
      launch(kernel, table.blocks.blocks(), stream, table);
      table.blocks = {};
    });
  }
  for (const auto& [kernel, table] : tables) launch(kernel, table.blocks.blocks(), stream, table);
}

}  // namespace pydevsync::cuda
