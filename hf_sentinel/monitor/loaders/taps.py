"""The taps of one attempt, one for each split."""

from collections.abc import Callable, Mapping

from torch.utils.data import DataLoader

from hf_sentinel.messages import survived
from hf_sentinel.monitor.loaders.fetching import Noting
from hf_sentinel.monitor.loaders.iterators import watch_new_iterators
from hf_sentinel.monitor.loaders.tap import Hooks, Tap
from hf_sentinel.patches import Patches

UNSEEN_LOADER = object()
"""A tap on this knows no rows, and judges each batch as it enters its step."""


class Taps:
    def __init__(
        self, datasets: Mapping[str, object], hooks: Hooks, noting: Callable[[str], Noting], ranks: int
    ) -> None:
        self._datasets, self._hooks, self._noting, self._ranks = datasets, hooks, noting, ranks
        self._taps: dict[str, Tap] = {}
        self._patches = Patches()

    def on(self, loader: object, split: str) -> Tap:
        """The split's tap, made anew if its loader is. Workers have hooks only if they start after this call."""
        if not self._taps:
            watch_new_iterators(self._noting_for, self._patches)
        known = self._taps.pop(split, None)
        if known is None or known.outer is not loader:
            known = self._new_tap(UNSEEN_LOADER, split)
            with survived("this loader cannot be watched, so its batches get no row numbers"):
                known = self._new_tap(loader, split)
            known.outer = loader
        self._taps[split] = known
        return known

    def _new_tap(self, loader: object, split: str) -> Tap:
        return Tap(loader, split, self._datasets.get(split), self._hooks, self._noting(split), self._ranks)

    def of(self, loader: object) -> Tap | None:
        return next((tap for tap in self._taps.values() if tap.outer is loader), None)

    def _noting_for(self, loader: DataLoader) -> Noting | None:
        """A resumed run builds another loader over the same dataset."""
        dataset = getattr(loader, "dataset", self)
        return next((tap.noting for tap in reversed(self._taps.values()) if tap.dataset is dataset), None)

    def close(self) -> None:
        """Nothing of ours then keeps a loader, and so its workers, alive."""
        self._patches.undo()
        self._taps.clear()
