"""An option means what its author meant, or is refused."""

import pytest

from hf_sentinel import InputError, settings
from hf_sentinel.monitor.config import Config


@pytest.mark.parametrize("name", ["preflight", "guard", "diagnose", "excerpts"])
def test_a_switch_that_is_given_as_text(name):
    assert [getattr(Config.resolve({name: text}), name) for text in ("False", "true")] == [False, True]
    with pytest.raises(InputError, match=f"{name}='never' cannot be read"):
        Config.resolve({name: "never"})


def test_excerpts_that_are_given_as_text_to_a_function(monkeypatch):
    monkeypatch.setenv("HF_SENTINEL_RECORD", "ids")
    assert [settings.excerpts(given) for given in ("False", "1", True, None)] == [False, True, True, False]


def test_max_skipped_is_no_share():
    assert [Config.resolve({"max_skipped": most}).max_skipped for most in (0, 1, 1e3)] == [0, 1, 1000]
    with pytest.raises(InputError, match="a number of rows"):
        Config.resolve({"max_skipped": 0.05})
