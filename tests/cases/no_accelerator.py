"""A GPU program for `pydevsync run` on a machine with no accelerator, where an index means CUDA.

The report at exit must name the lines that are marked as repaired, and no other.
"""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

x = torch.ones(2)

# These work in torch without a GPU.
torch.cuda.manual_seed_all(0)
torch.cuda.empty_cache()
torch.cuda.set_device(-1)
with torch.cuda.device_of(x), torch.cuda.stream(None):
    assert torch.cuda.memory_allocated() == 0
assert torch.device("cuda", 1).index == 1
assert not torch.cuda.is_available() and torch.cuda.device_count() == 0

copies = [x.to(0), x.to(np.int64(1)), x.to(device=2), x.to(x.get_device())]  # repaired
copies += [torch.ones(2, device=0), torch.ones(2, device=torch.device(0))]  # repaired
copies += [x.pin_memory(), torch.ones(2, pin_memory=True)]  # repaired
copies += [x.to(torch.cuda.current_device())]  # repaired
for tensor in copies:
    assert tensor.is_cpu and tensor.tolist() == [1, 1] and tensor.data_ptr() != x.data_ptr()

model = nn.Linear(2, 2).to(0, torch.float64)  # repaired
assert model.to(device=1).weight.dtype == torch.float64  # repaired
assert nn.DataParallel(model, device_ids=[0, 1])(x.double()).is_cpu
assert torch.Generator(0).device.type == "cpu"  # repaired
torch.accelerator.set_device_index(1)  # repaired
torch.accelerator.synchronize()  # repaired
torch.accelerator.reset_peak_memory_stats()  # repaired
assert torch.accelerator.max_memory_allocated(0) == 0  # repaired
assert nn.parallel.data_parallel(torch.add, x, [0, 1], module_kwargs={"other": 1})[0]  # repaired

# A worker that is forked has the repairs too.
loader = DataLoader(
    [x, x], num_workers=1, multiprocessing_context="fork", collate_fn=lambda batch: batch[0].cuda()
)
assert [batch.tolist() for batch in loader] == [[1, 1], [1, 1]]
