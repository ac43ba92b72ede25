"""Going through a run's folds and phases, and training those that are not done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ciffnet.backend.base import Engine
from ciffnet.checks.image_profile import PictureProfile
from ciffnet.data.splits import Split, describe
from ciffnet.models import architectures
from ciffnet.runs.folder import Run
from ciffnet.training.trainer import Callbacks, Trainer
from tfrecords_tools._support.errors import InputError
from tfrecords_tools._support.files import remove_drafts, write_text
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.delimited import to_csv
from tfrecords_tools.records import Records


@dataclass
class FoldTraining:
    """Brings the folds of `splits` up to the phase `last`. The first of `sets` is the run's own records."""

    run: Run
    sets: Sequence[Records]
    splits: Mapping[int, Split]
    last: int
    engine: Engine
    callbacks: Callbacks

    def train(self) -> None:
        for fold, split in self.splits.items():
            begun = False
            for phase in range(1, self.last + 1):
                if self._is_done(fold, phase):
                    if self._lacks_profile(fold, phase):
                        self._trainer.add_profile(fold, phase)
                    continue
                trainer = self._trainer
                if not begun:
                    self._begin(fold, split)
                    begun = True
                trainer.train(fold, phase, split)
                if fold == max(self.splits):
                    trainer.forget_steps(phase)

    def _is_done(self, fold: int, phase: int) -> bool:
        """It also says so, or says that a finished phase will be extended."""
        summary, wanted = self.run.summary(fold, phase), self.run.config.epochs[phase - 1]
        if not summary:
            return False
        if summary["epochs"] >= wanted:
            logger.info(f"Fold {fold} phase {phase} is already done.")
            return True
        checkpoint = self.run.checkpoint(fold, phase)
        if summary["epochs"] and not checkpoint.exists():
            raise InputError(f"{checkpoint} is not there, so the phase cannot be extended.")
        logger.info(
            f"Fold {fold} phase {phase}: going on to {wanted} epochs. What it replaces moves to superseded/."
        )
        return False

    def _lacks_profile(self, fold: int, phase: int) -> bool:
        scores_pictures = bool(self.run.description.records.size) and self.run.scores(fold, phase)
        stored = PictureProfile.read(self.run, fold, phase)
        return scores_pictures and not (stored and len(stored.pixels.colours))

    @cached_property
    def _trainer(self) -> Trainer:
        """It is made when the first phase needs it, since checking the records takes a while."""
        config, records = self.run.config, self.sets[0]
        for one in self.sets:
            one.verify()
        self.engine.announce(config)
        if architectures.uses_context(config, self.last) and records.manifest.patients == len(records):
            warn("no patient has two images (are there patient ids?), so context cannot be learnt.")
        return Trainer(self.run, self.sets, self.engine, len(self.splits), self.callbacks)

    def _begin(self, fold: int, split: Split) -> None:
        for remark in split.remarks:
            logger.info(f"Fold {fold}: {remark}")
        if self.engine.chief:
            remove_drafts(self.run.fold(fold))
            write_text(self.run.split(fold), to_csv(describe(split, self.sets[0])))
