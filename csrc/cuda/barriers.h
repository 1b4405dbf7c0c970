// Work on one stream that touches the memory of others. Only events order it: nothing spins, and
// the host does not wait.
#pragma once

#include <functional>
#include <vector>

#include "common/bulk.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// Queues `work` on the first place, after all that the others have queued and before all that they
// will. With n places that takes 3n - 2 calls. If `work` throws, the others still wait for it.
void between_barriers(const std::vector<Place>& places, const std::function<void()>& work);

// Dense jobs without a cast, on the source's stream. It needs no peer access.
void copy_between(Place to, Place from, const std::vector<CopyJob>& jobs);

}  // namespace pydevsync::cuda
