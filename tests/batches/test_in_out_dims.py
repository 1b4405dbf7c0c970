"""``in_dims`` and ``out_dims`` state how a call is split and merged."""

import pytest
import torch
from torch import nn

from pydevsync import DataParallel
from support.trials import TOLERANCES, in_float64

pytestmark = pytest.mark.filterwarnings("error::pydevsync.DeviceWarning")


class Scorer(nn.Linear):
    def forward(self, queries, passages, extras=None):
        scores = (super().forward(queries)[:, None] * passages.view(len(queries), -1, 4)).sum(-1)
        if extras is not None:
            scores = scores * extras["table"].sum() + extras["by_time"].sum(0)[:, None]
        return {"scores": scores.T, "weight": self.weight * 2}


@pytest.mark.parametrize(
    "in_dims",
    [
        (0, 0, {"table": None, "by_time": 1}),
        {"queries": 0, 1: 0, "extras": {"table": None, "by_time": -1}},
    ],
    ids=["by position", "by name"],
)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_in_dims_and_out_dims_state_the_answer(devices, in_dims, by_keyword):
    model = Scorer(4, 4)
    extras = {"table": torch.randn(8), "by_time": torch.randn(8, 8)}
    call = {"queries": torch.randn(8, 4), "passages": torch.randn(32, 4), "extras": extras}
    expected = in_float64(model, *call.values())
    out_dims = {"scores": 1, "weight": None, "loss": 0}
    wrapped = DataParallel(
        model.to(devices[0]), devices[:2], in_dims=in_dims, out_dims=out_dims, check=False
    )
    actual = wrapped(**call) if by_keyword else wrapped(*call.values())
    torch.testing.assert_close(actual, expected, **TOLERANCES)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"in_dims": (0, "1")}, TypeError, r"in_dims\[1\] is '1', but must be a dimension"),
        ({"out_dims": 0.0}, TypeError, "out_dims is 0.0"),
        ({"in_dims": {"query": 0}}, ValueError, "entry for 'query', but the model's arguments"),
        ({"in_dims": (0, 0, 0, 0)}, ValueError, "entry for 3"),
        ({"in_dims": ((0, 0),)}, ValueError, r"args\[0\] is float32 .* its dims are \(0, 0\)"),
        ({"in_dims": (0, 1)}, ValueError, r"args\[0\] is to be cut .* but the batch has 4"),
        ({"out_dims": {"score": 1}}, ValueError, r"has the items \['scores', 'weight'\]"),
    ],
)
def test_bad_dims(devices, options, error, message):
    with pytest.raises(error, match=message):
        model = Scorer(4, 4).to(devices[0])
        DataParallel(model, devices[:2], **options)(torch.randn(6, 4), torch.randn(12, 4))
