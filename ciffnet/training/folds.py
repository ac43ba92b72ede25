"""Going through a run's folds and phases, and training those that are not done."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache

import keras

from ciffnet.backend import process
from ciffnet.backend.engine import Engine
from ciffnet.config import Config
from ciffnet.data.splits import Split, describe
from ciffnet.runs import folder, networks
from ciffnet.runs.folder import Run
from ciffnet.training import results
from ciffnet.training.callbacks import Callbacks, continuing, tensorboard_in
from ciffnet.training.data import TrainingData
from ciffnet.training.forecast import Forecast
from ciffnet.training.phases import phases_of
from ciffnet.training.profiling import Profiler, lacks_profile
from ciffnet.training.selection import CHECKED_TRAINERS
from ciffnet.training.settings import lacks_siblings
from ciffnet.training.step import TrainStep
from ciffnet.training.trainer import Trainer
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.files import remove_drafts, write_text
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.records import Records
from tfrecords_tools.tables.output import to_csv


def train_folds(
    run: Run,
    sets: Sequence[Records],
    splits: Mapping[int, Split],
    last_phase: int,
    engine: Engine,
    backbone: keras.Model | None,
    callbacks: Callbacks,
    tensorboard: bool,
    with_control: bool,
) -> None:
    """Bring some folds of a run up to a phase.

    Args:
        run: The run, whose folds this process has claimed.
        sets: Its records, and then those of `--extra`.
        splits: The rows of each fold to train.
        last_phase: The phase to stop after.
        engine: The engine.
        backbone: The user's own model, if they gave one.
        callbacks: The user's Keras callbacks.
        tensorboard: Whether to log for TensorBoard too.
        with_control: Whether the control will follow, for the estimate of the time.
    """
    forecast = Forecast(run, splits, last_phase, with_control)
    kept_steps: dict[Hashable, TrainStep] | None = {} if len(splits) > 1 else None

    @cache  # This waits for the first phase that needs it, since checking the records takes a while.
    def opened() -> tuple[TrainingData, Profiler]:
        data = _open_data(run, sets, last_phase, engine, backbone)
        return data, Profiler(data)

    def train_phase(fold: int, number: int) -> None:
        data, profiler = opened()
        trainer = _trainer_class(run.config, number)(data, splits[fold], fold, number, kept_steps)
        trainer.on_finished = forecast.count
        with _callbacks_for(trainer, callbacks, tensorboard, len(splits) > 1) as own:
            found = trainer.train(own)
        if len(set(engine.exchange(int(found.summary["weights_digest"][:15], 16)))) > 1:
            raise RunError(
                f"{trainer.label}: the workers' weights differ. Do they have the same flags and records?"
            )
        profile = profiler.of_trained(trainer.network, fold) if found.predictions is not None else None
        if engine.chief:
            found.save(run, fold, number, profile)
        engine.exchange()
        if trainer.epochs or trainer.number == 1:  # Phase 1 may be a probe, which needs no epochs.
            logger.info(f"{trainer.label} is done: {found.describe()}.")

    for fold, split in splits.items():
        has_begun = False
        for number, phase in enumerate(phases_of(run.config)[:last_phase], 1):
            if _is_done(run, fold, number):
                if lacks_profile(run, fold, number):
                    opened()[1].add_to_stored(fold, number)
                continue
            if not has_begun:
                opened()
                _begin_fold(run, sets[0], fold, split, engine)
                has_begun = True
            if phase.epochs and not (number > 1 and lacks_siblings(run.config, sets[0])):
                train_phase(fold, number)
            else:
                _repeat_previous(run, fold, number, engine)
            if fold == max(splits):
                _forget_steps(kept_steps or {}, number)
            process.release_memory()


def _trainer_class(config: Config, number: int) -> type[Trainer]:
    if config.checks_phases and number in CHECKED_TRAINERS:
        return CHECKED_TRAINERS[number]
    return phases_of(config)[number - 1].trainer or Trainer


def _open_data(
    run: Run, sets: Sequence[Records], last_phase: int, engine: Engine, backbone: keras.Model | None
) -> TrainingData:
    for one in sets:
        one.verify()
    engine.announce(run.config)
    if run.config.has_context and last_phase > 1 and sets[0].manifest.patients == len(sets[0]):
        skipped = " Phases 2 and 3 are skipped." if lacks_siblings(run.config, sets[0]) else ""
        warn(f"no patient has two images (are there patient ids?), so context cannot be learnt.{skipped}")
    if engine.chief:
        # In the scope of several workers, building would wait for the others to take part.
        with engine.building() if engine.workers == 1 else nullcontext():
            networks.store_backbone(run, backbone)
    engine.exchange()
    return TrainingData(run, sets, engine, networks.read_spec(run))


def _is_done(run: Run, fold: int, phase: int) -> bool:
    """It also logs that, or that a finished phase will be extended."""
    summary, wanted = run.summary(fold, phase), run.config.epochs[phase - 1]
    if not summary:
        return False
    if summary["epochs"] >= wanted:
        logger.info(f"Fold {fold} phase {phase} is already done.")
        return True
    if summary["epochs"] and not run.checkpoint(fold, phase).exists():
        raise InputError(f"{run.checkpoint(fold, phase)} is not there, so the phase cannot be extended.")
    logger.info(
        f"Fold {fold} phase {phase}: going on to {wanted} epochs. What it replaces moves to superseded/."
    )
    return False


def _begin_fold(run: Run, records: Records, fold: int, split: Split, engine: Engine) -> None:
    for message in split.messages:
        logger.info(f"Fold {fold}: {message}")
    if engine.chief:
        remove_drafts(run.fold(fold))
        write_text(run.split(fold), to_csv(describe(split, records)))


@contextmanager
def _callbacks_for(
    trainer: Trainer, callbacks: Callbacks, tensorboard: bool, several_folds: bool
) -> Iterator[list[keras.callbacks.Callback]]:
    run, fold = trainer.run, f"fold{trainer.fold}"
    given = list(callbacks(trainer.fold, trainer.number) if callable(callbacks) else callbacks)
    ours = [tensorboard_in(run.tensorboard / fold)] if tensorboard and trainer.engine.chief else []
    with continuing(
        given, folder.has_results(run.path), fold if several_folds and not callable(callbacks) else ""
    ):
        yield [*given, *ours]


def _repeat_previous(run: Run, fold: int, phase: int, engine: Engine) -> None:
    if engine.chief:
        results.repeat_previous(run, fold, phase)
    engine.exchange()
    logger.info(
        f"Fold {fold} phase {phase} has nothing more to train, and keeps the result of phase {phase - 1}."
    )


def _forget_steps(kept_steps: dict[Hashable, TrainStep], phase: int) -> None:
    """Free the compiled steps up to a phase, once no fold is left to use them."""
    for key in [key for key, step in kept_steps.items() if step.network.phase <= phase]:
        del kept_steps[key]
    if process.is_ours() and not kept_steps:  # Clearing would make TensorFlow optimise the kept steps again.
        keras.backend.clear_session(free_memory=False)
