"""Attaching to an unedited script, under `hf-sentinel run` and `diagnose --rerun`. `trainers/startup/` calls this."""

import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from transformers import Trainer, TrainingArguments

from hf_sentinel import api, settings
from hf_sentinel.integrations import rehearsing
from hf_sentinel.integrations.callback import Sentinel, sentinel_of
from hf_sentinel.messages import log, one_line
from hf_sentinel.patches import Patches
from hf_sentinel.ranks import Ranks
from hf_sentinel.recording.folder import NAME, RunFolder
from hf_sentinel.rehearsal.run import end_process
from hf_sentinel.report import SentinelError
from hf_sentinel.rows.files import nothing_noted
from hf_sentinel.supervisor import agreement, resuming
from hf_sentinel.supervisor.job import Job, Rerun, Resume
from hf_sentinel.supervisor.resuming import CannotResume
from hf_sentinel.trainers import preparation, steering


class _Attached(Sentinel):
    attached = True


def to_arguments(args: TrainingArguments) -> None:
    """Redirect the outputs of a start that is thrown away, before its arguments are completed."""
    if job := Job.current():
        steering.publish_nothing(args)
        steering.never_push()
        if rerun := job.plan().rerun:
            steering.write_to(args, rerun.output_dir)
        elif rehearsal := job.plan().rehearsal:
            rehearsing.to_arguments(job, rehearsal, args)
        else:
            steering.do_without_a_gpu(args)


def to_process_group() -> None:
    if job := Job.current():
        agreement.announce(is_restart=job.plan().begins_again)


def to_new(trainer: Trainer, arguments: list[object]) -> None:
    """Watch a trainer whose constructor is about to run."""
    preparation.watch_new(trainer, arguments)


def to_trainer(trainer: Trainer) -> None:
    if not (job := Job.current()):
        return
    if not sentinel_of(trainer) and not settings.disabled():
        trainer.add_callback(_Attached())
    steering.steer_training(_train)
    if job.plan().preflight_only:
        steering.SetUpOnly(trainer, functools.partial(_preflight, job, trainer), without=Sentinel)


def to_update() -> None:
    """End a rehearsal or `--preflight-only` if an optimizer is about to step where we do not steer it."""
    if not (job := Job.current()):
        return
    if job.plan().rehearsal:
        rehearsing.before_update(job)
    elif not steering.SetUpOnly.is_under_way:
        rehearsing.refuse(job, "the command updates weights outside a Trainer's train(), and was ended there")


def _preflight(job: Job, trainer: Trainer, obstacle: Exception | None) -> NoReturn:
    config = (sentinel_of(trainer) or _Attached()).config
    try:
        (ranks := Ranks.announced()).connect(have_met=False)
        report = api.preflight_trainer(trainer, replace(config.options(), decodes_media=True), ranks=ranks)
    except Exception as error:
        job.refuse(one_line(error))
    if obstacle:
        why = one_line(obstacle) if config.excerpts else type(obstacle).__name__
        report.notes.append(f"train() failed here before its first batch, so its set-up is incomplete ({why})")
    job.save_preflight(report, is_first_rank=trainer.is_world_process_zero())
    _end_together(trainer)  # The supervisor prints the report and sets the exit code.


def _train(trainer: Trainer, train: steering.Train, checkpoint: object, is_trial: bool) -> object:
    if not (job := Job.current()):
        return train(None)
    if rerun := job.plan().rerun:
        _rerun(trainer, train, rerun)
    if rehearsal := job.plan().rehearsal:
        rehearsing.rehearse(job, rehearsal, trainer, train, checkpoint)
    output = os.path.realpath(trainer.args.output_dir)
    try:
        resume = _settle_the_start(job, trainer, output)
    except CannotResume as error:
        job.refuse(str(error))
    if resume and is_trial:
        job.refuse(f"a search chooses its trials anew, so none can continue from {resume.checkpoint}")
    try:
        with nothing_noted():
            return _resume(job, trainer, train, resume) if resume else train(None)
    finally:
        job.end_run()


def _settle_the_start(job: Job, trainer: Trainer, output: str) -> Resume | None:
    plan, run, args = job.plan(), job.begin_run(output), trainer.args
    resume, objection = job.take_resume(run, output, args.process_index), plan.objection
    if not resume and plan.requeued and args.local_process_index == 0:
        run_dir = (sentinel_of(trainer) or _Attached()).config.run_dir
        try:
            resume = resuming.after_a_requeue(plan.requeued, RunFolder(Path(run_dir or Path(output, NAME))), output)
        except CannotResume as error:
            objection = str(error)
    own = agreement.Beginning(resume=resume, set_aside=plan.set_aside.get(run, {}), objection=objection)
    if not (agreed := agreement.settle(own, run, is_restart=plan.begins_again)):
        return None
    job.restart_run(agreed.set_aside)
    if resume and agreed.resume:
        resuming.make_way(agreed.resume, resume)
    return agreed.resume


def _rerun(trainer: Trainer, train: steering.Train, rerun: Rerun) -> NoReturn:
    steering.write_to(trainer.args, rerun.output_dir)  # The script may have set the folder afterwards.
    trainer.add_callback(steering.UpToStep(rerun.step))
    train(rerun.checkpoint or False)
    _end_together(trainer)


def _end_together(trainer: Trainer) -> NoReturn:
    """End the process on all ranks, since the rest of the script, even a `finally`, might save or upload a model."""
    trainer.accelerator.wait_for_everyone()
    end_process(0)


def _resume(job: Job, trainer: Trainer, train: steering.Train, resume: Resume) -> object:
    def check(step: int) -> None:
        if step != resume.step:
            job.refuse(f"the trainer was given {resume.checkpoint}, but began at step {step}")

    log.info("resuming from %s", resume.checkpoint)
    trainer.add_callback(start := steering.OnBegin(check))
    try:
        with Patches() as patches:
            steering.keep_to_max_steps(trainer, patches)
            return train(resume.checkpoint)
    except Exception as error:
        if not start.begun and not isinstance(error, SentinelError):
            log.error("the resume failed", exc_info=error)
            job.refuse(f"the trainer could not resume from {resume.checkpoint} ({one_line(error)})")
        raise
    finally:
        trainer.remove_callback(start)
