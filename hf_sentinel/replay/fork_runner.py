"""A runner whose trials take place in a throwaway process."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from hf_sentinel import process
from hf_sentinel.hosts import throwaway
from hf_sentinel.replay.trial import R, Result, Runner, Trial


@dataclass
class ForkRunner(Runner[R]):
    """Calls `work` in a throwaway process, since it runs the user's code. Raises `Unchecked` if that process fails."""

    work: Callable[[Iterable[Trial[R]]], Iterable[Result]]
    seconds: float

    def run_each(self, trials: Iterable[Trial[R]]) -> Iterator[Result]:
        sent = trials if process.can_fork() else list(trials)  # A generator cannot be copied.
        return throwaway.results_of([lambda: self.work(sent)], self.seconds)
