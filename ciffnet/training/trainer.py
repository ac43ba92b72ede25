"""One stage of one fold, from the files that earlier stages left to the files that it leaves."""

import copy
import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import keras
import numpy as np

from ciffnet.backend import allocator
from ciffnet.backend.base import Engine
from ciffnet.data.splits import Split
from ciffnet.inference.passes import Passes
from ciffnet.models import architectures
from ciffnet.models.network import Network
from ciffnet.runs import networks
from ciffnet.runs.folder import PICTURES, Run
from ciffnet.training import outcome
from ciffnet.training.caches import Caches
from ciffnet.training.loop import Loop
from ciffnet.training.profiling import Profiler
from ciffnet.training.setup import Ready, Setup
from ciffnet.training.starting import training_set
from tfrecords_tools._support.errors import RunError
from tfrecords_tools._support.files import remove_drafts
from tfrecords_tools._support.messages import logger
from tfrecords_tools.records import Records

# The same for every fold and phase, or a function of those two.
Callbacks = Sequence[keras.callbacks.Callback] | Callable[[int, int], Sequence[keras.callbacks.Callback]]


class Trainer:
    """Trains the stages of a run's folds. Each starts from files, so a restart changes nothing."""

    def __init__(
        self, run: Run, sets: Sequence[Records], engine: Engine, folds: int, callbacks: Callbacks
    ) -> None:
        self.run, self.engine, self.callbacks = run, engine, callbacks
        if engine.chief:
            # In the scope of several workers, building would wait for the others to take part.
            with engine.building() if engine.workers == 1 else nullcontext():
                networks.store_backbone(run)
        engine.exchange()
        passes = Passes(engine, run.config)
        self.config, self.caches = passes.config, Caches(run, sets, passes)
        self.setup = Setup(sets, passes, self.caches, folds, run.description.inputs)
        self._profiler = Profiler(run, self.setup, self.caches)

    def train(self, fold: int, phase: int, split: Split) -> None:
        if architectures.stages_of(self.config)[phase - 1].trains:
            self._train(fold, phase, split)
            _release_memory()
            return
        if self.engine.chief:
            outcome.repeat_previous(self.run, fold, phase)
        self.engine.exchange()
        logger.info(
            f"Fold {fold} phase {phase} has nothing more to train, and keeps the result of phase {phase - 1}."
        )

    def add_profile(self, fold: int, phase: int) -> None:
        """Give a finished phase the profile of its pictures, which earlier releases did not store."""
        pictures = self._profiler.of_stored(fold, phase)
        self.engine.exchange()  # Each worker must have seen that the file is lacking, before it appears.
        if self.engine.chief:
            remove_drafts(self.run.phase(fold, phase))
            pictures.save(self.run.phase(fold, phase) / PICTURES)
        self.engine.exchange()
        _release_memory()
        logger.info(f"Fold {fold} phase {phase} now has a profile of its pictures.")

    def forget_steps(self, phase: int) -> None:
        """Free what a phase keeps for the next fold, where there is none."""
        still_kept = self.setup.shared_steps.forget(phase)
        if not still_kept:  # Clearing would make TensorFlow optimise the kept steps' graphs again.
            keras.backend.clear_session(free_memory=False)
        _release_memory()

    def _train(self, fold: int, phase: int, split: Split) -> None:
        ready = self._started(fold, phase, split)
        validate = None
        if len(ready.split.validation):
            validate = partial((ready.mask_validator or ready.validator).losses, ready.split.validation)
        loop = Loop(ready.task, validate, fold, self.run.checkpoint(fold, phase))
        if (memory := ready.task.steps.memory) and loop.epochs:
            logger.info(f"{loop.label}: {memory.words}; about {memory.gb:.1f} GB at the peak.")
        callbacks = self.callbacks(fold, phase) if callable(self.callbacks) else self.callbacks
        loop.run(self._model_for_callbacks(ready.task.network), callbacks)
        found = outcome.measure(ready, loop, split)
        digests = self.engine.exchange(int(found.summary["weights_digest"][:15], 16))
        if len(set(digests)) > 1:
            raise RunError(
                f"{loop.label}: the workers' weights differ. Do they have the same flags and records?"
            )
        pictures = self._profiler.of_trained(ready.task.network, fold)
        if self.engine.chief:
            outcome.store(self.run, loop, found, pictures)
        self.engine.exchange()
        logger.info(f"{loop.label} is done: {found.in_words()}.")

    def _started(self, fold: int, phase: int, split: Split) -> Ready:
        """The stage with the weights from which its first epoch starts."""
        with self.engine.building(self.config.precision):
            seed = np.random.default_rng([self.config.seed, fold, phase]).integers(2**31)
            keras.utils.set_random_seed(int(seed))
            network = networks.load_network(self.run, fold, phase - 1)
            network.config = self.config
            if self.config.weights != "none":
                network.pretrained = lambda: networks.starting_backbone(self.run).get_weights()
            network.grow()
            inherited = networks.inherit(network, self.run, fold)
        ready = self.setup.ready(network, fold, split)
        start = network.stage.restart if inherited else network.stage.start
        if start:
            start(ready.task.network, training_set(self.setup, ready))
        return ready

    def _model_for_callbacks(self, network: Network) -> keras.Model:
        """From images to scores, with the backbone that a run on cached maps leaves out."""
        if not (self.callbacks and network.stage.scores):
            return keras.Model()  # It only holds the optimiser, for the schedule.
        if self.setup.caches_maps:
            network = copy.copy(network)
            network.parts = {"backbone": self.caches.frozen_backbone, **network.parts}
        return network.compose()


def _release_memory() -> None:
    gc.collect()
    allocator.release_memory()
