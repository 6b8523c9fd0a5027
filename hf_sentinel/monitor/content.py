"""What becomes of the recorded rows when an attempt ends, and the line that says where they are."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hf_sentinel.messages import log, survived, warn_of_fault
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording import moving, places
from hf_sentinel.recording.folder import living
from hf_sentinel.recording.moving import ContentMove
from hf_sentinel.recording.recorder import Recorder
from hf_sentinel.report.text import shell_word


class Content:
    def __init__(self, recorder: Recorder, ranks: Ranks, *, holds_rows: bool) -> None:
        self._holds_rows = holds_rows
        self._recorder, self._ranks, self._site, self._attempt = recorder, ranks, recorder.site, recorder.attempt

    def before_the_last_callbacks(self) -> None:
        """Move the rows out of the output folder, which a callback may upload, but keep them on its disk."""
        with survived(f"{self._recorder.folder.path} may hold rows of your data until train() returns"):
            if self._ranks.connected and self._recorder.is_first_on_its_disk:
                self._site.clear(self._attempt, [], self._recorder.began, to_shelter=True)

    def after_finishing(self) -> None:
        def clear(at_work: list[Path]) -> ContentMove:
            for rank in set(self._rank_folders()).difference(at_work):
                self._recorder.drop_needless(rank)
            return self._site.clear(self._attempt, at_work, self._recorder.began)

        self._move(clear)
        with suppress(OSError):
            self._recorder.room.give_way(self._recorder.folder, self._site.model_bytes)

    def after_a_stop_before_training(self) -> None:
        self._move(lambda at_work: self._site.withdraw(self._attempt, at_work))

    def after_failing(self, *, tells: bool) -> None:
        """Leave the record in the run folder, since the disk of the checkpoints may be the only one that survives."""
        recorder = self._recorder
        with survived("the record could not be tidied up"):
            if not recorder.working:
                return
            if recorder.path.parent != self._attempt:
                moving.publish(self._attempt)
                moving.publish_report(recorder.folder)
                moving.keep_the_cap()
            if tells and self._holds_rows and not (self._site.passing or places.stays_cached(self._attempt)):
                log.info(
                    "%s holds rows of your data, for the diagnosis. Leave it out of any upload until a run has "
                    "finished there.",
                    recorder.folder.path,
                )

    def _rank_folders(self) -> list[Path]:
        return places.matching(self._attempt, "rank-*")

    def _move(self, move: Callable[[list[Path]], ContentMove]) -> None:
        """Move the rows. Among connected ranks the first on each disk does it, so that none waits for another."""
        with survived(f"{self._recorder.folder.path} may still hold rows of your data"):
            if not self._ranks.connected:
                self._tell(move([record.path for record in living(self._attempt)]))
            elif self._recorder.is_first_on_its_disk:
                self._tell(move([]))

    def _tell(self, move: ContentMove) -> None:
        folder = self._recorder.folder
        if move.problem:
            warn_of_fault(f"rows that {folder.path} held were deleted, as the cache could not take them", move.problem)
        elif move.destinations:
            log.info(
                "the recorded rows and excerpts are in %s, so that the output folder can be published; "
                "`hf-sentinel diagnose %s` finds them",
                min(move.destinations) if len(move.destinations) == 1 else min(move.destinations).parent,
                shell_word(folder.output_dir),
            )
