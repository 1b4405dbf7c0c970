// Turns the lists of numbers that pydevsync/_backends/native_bulk.py passes into jobs.
#pragma once

#include "common/arguments.h"
#include "common/bulk.h"
#include "common/fingerprint.h"

namespace pydevsync {

using Addresses = std::vector<Address>;
// addresses, codes, and (index, width, pitch) for each array that is not dense
using SideArgs =
    std::tuple<Addresses, std::vector<int>, std::vector<std::tuple<size_t, int64_t, int64_t>>>;

// Returns one job for each array that is not empty.
inline std::vector<CopyJob> copy_jobs(const SideArgs& to, const SideArgs& from,
                                      const Sizes& counts) {
  std::vector<CopyJob> jobs(counts.size());
  const auto fill = [&](const SideArgs& side, Runs CopyJob::* runs, int CopyJob::* code) {
    const auto& [addresses, codes, slices] = side;
    for (size_t i = 0; i < jobs.size(); ++i) {
      jobs[i].count = counts[i];
      jobs[i].*runs = {pointer<char>(addresses.at(i)), counts[i], counts[i]};
      jobs[i].*code = codes.at(i);
    }
    for (const auto& [i, width, pitch] : slices) {
      jobs.at(i).*runs = {pointer<char>(addresses[i]), width, pitch};
    }
  };
  fill(to, &CopyJob::to, &CopyJob::to_code);
  fill(from, &CopyJob::from, &CopyJob::from_code);
  size_t kept = 0;
  for (const CopyJob& job : jobs) {
    if (job.count) jobs[kept++] = job;
  }
  jobs.resize(kept);
  return jobs;
}

// a list of addresses for each input and each output, the number of inputs, dtypes, counts, op
using ReduceArgs = std::tuple<std::vector<Addresses>, int, std::vector<int>, Sizes, int>;

// Holds the jobs of one reduction, and the array addresses to which they point.
struct ReduceTable {
  std::vector<char*> arrays;
  std::vector<ReduceJob> jobs;  // point into `arrays`; none is empty

  explicit ReduceTable(const ReduceArgs& args) {
    const auto& [lists, inputs, dtypes, counts, op] = args;
    arrays.reserve(lists.size() * counts.size());
    for (size_t i = 0; i < counts.size(); ++i) {
      if (!counts[i]) continue;
      jobs.push_back({arrays.data() + arrays.size(), inputs,
                      static_cast<int>(lists.size()) - inputs, counts[i], DType{dtypes.at(i)},
                      Op{op}});
      for (const Addresses& list : lists) arrays.push_back(pointer<char>(list.at(i)));
    }
  }
  ReduceTable(const ReduceTable&) = delete;
};

// addresses, sizes in bytes, and the address of one zeroed sum for each array
using FingerprintArgs = std::tuple<Addresses, Sizes, Address>;

// Returns one job for each array that is not empty.
inline std::vector<FingerprintJob> fingerprint_jobs(const FingerprintArgs& args) {
  const auto& [addresses, sizes, sums] = args;
  std::vector<FingerprintJob> jobs;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (!sizes[i]) continue;
    jobs.push_back({pointer<char>(addresses.at(i)), sizes[i], ceil_div(sizes[i], kWordBytes),
                    pointer<uint64_t>(sums) + i});
  }
  return jobs;
}

}  // namespace pydevsync
