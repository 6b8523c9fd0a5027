"""A batch is recognised by its content."""

import pytest
import torch

from hf_sentinel.monitor.loaders.matching import Matcher
from hf_sentinel.monitor.note import BatchNote


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_large_batch_is_known_by_every_value_in_any_layout(dtype):
    matcher, pixels = Matcher(4), torch.zeros(2, 600_000, dtype=dtype)
    pixels[0, 5] = 1
    matcher.add(BatchNote({"pixels": pixels}, ids=[3, 4]))
    (changed := pixels.clone())[1, -1] = 1
    assert matcher.note_for({"pixels": changed}).ids is None
    assert matcher.note_for({"pixels": pixels.T.contiguous().T}).ids == [3, 4]
