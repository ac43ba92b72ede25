"""A `train` command's course: check all that can be checked, then claim the folds, write and train."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ciffnet import backend
from ciffnet.checks import drift
from ciffnet.data.diagnoses import has_diagnoses
from ciffnet.data.splits import Split, all_rows, make_split, with_masks
from ciffnet.evaluation.operating_point import store_calibration
from ciffnet.models import architectures
from ciffnet.runs import fine_tuning, folder, opening, planning
from ciffnet.runs.folder import Run
from ciffnet.runs.request import Request
from ciffnet.runs.results import has_control
from ciffnet.training.dry_run import estimate
from ciffnet.training.folds import FoldTraining
from ciffnet.training.trainer import Callbacks
from tfrecords_tools._support.errors import InputError, RunError
from tfrecords_tools._support.messages import logger, warn
from tfrecords_tools.input_columns import in_words


class Command:
    """Making one refuses whatever is wrong with the request or the devices, and writes nothing.

    Attributes:
        planned: The run that the request comes to.
        last: The last phase to train.
        control_start: If a control is to follow, the argument of `train` that says what it starts from.
    """

    def __init__(self, request: Request, folds: Sequence[int], phase: int | str, controls: bool) -> None:
        self.request, self.folds, self.sets = request, folds, [request.records, *request.extras]
        self.planned = planning.plan(request, bound=folder.has_results(request.path))
        self.last = max(folder.choose(phase, self.planned.phases, "--phase"))
        self._starts = {}
        if request.parent:
            self._starts = fine_tuning.choose_starts(self.planned, request.parent, request.records, folds)
        uses_context = architectures.uses_context(self.planned.config, self.last)
        for warning in drift.about_training(request, self.planned, uses_context):
            warn(warning)
        if columns := self.planned.description.inputs:
            logger.info(f"Inputs: {in_words(columns)}.")
        self.control_start = None
        if controls and uses_context:
            self.control_start = _control_start(self.planned)
        self._require_annotations()
        self.engine = backend.start(self.planned.config.cpu_replicas, many_workers=True)

    def dry_run(self) -> None:
        splits = list(self._splits(self.planned).values())
        self.engine.announce(self.planned.config)
        with self._explaining():
            estimate(self.planned, self.sets, splits, self.last, self.engine)

    def train(self, callbacks: Callbacks) -> Run:
        with self._explaining(), ExitStack() as claims:
            if self.engine.chief:
                claims.enter_context(opening.holding(self.request.path, self.folds))
                self._write_starts(opening.open_run(self.request, self.folds))
            self.engine.exchange()
            run = Run(self.request.path)
            FoldTraining(run, self.sets, self._splits(run), self.last, self.engine, callbacks).train()
            if self.engine.chief:
                store_calibration(run)
        return run

    def _splits(self, run: Run) -> dict[int, Split]:
        return {fold: make_split(self.sets[0], self.sets[1:], fold, run.config) for fold in self.folds}

    def _write_starts(self, run: Run) -> None:
        if self.request.parent:
            fine_tuning.store_starts(run, self.request.parent, self._starts)
        if self.request.origin:
            for fold in self.folds:
                opening.inherit_first_phase(run, self.request.origin, fold)

    def _require_annotations(self) -> None:
        stages = architectures.stages_of(self.planned.config)
        if any(stage.segment for stage in stages):
            table = all_rows(self.sets[0], self.sets[1:])
            for fold, split in self._splits(self.planned).items():
                if not len(with_masks(split, table).single_images):
                    raise InputError(
                        f"This model learns from lesion masks, and fold {fold} has none to train on. Prepare "
                        "the records into a new folder with --masks, or add --extra records that have them."
                    )
        needs_diagnoses = any("diagnosis" in stage.needs for stage in stages)
        if needs_diagnoses and not any(has_diagnoses(one.rows) for one in self.sets):
            raise InputError(
                "This model learns from diagnoses, and the records have none but their labels. Prepare them "
                "into a new folder from a table with a diagnosis column, or add --extra records that have "
                "them."
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn the engine's failures of hardware and network into messages."""
        try:
            yield
        except Exception as error:
            if self.engine.is_out_of_memory(error) or isinstance(error, MemoryError):
                raise RunError(
                    "Out of memory. Run the same command with --set memory_gb=N, where N is about a quarter "
                    "less than the memory named above: it resumes, with a plan that needs less. If that is "
                    "not enough, lower --batch-size, and make up for it with --set accumulate=N."
                ) from error
            if reason := self.engine.lost_worker(error):
                raise RunError(f"Lost a worker ({reason}). Start all of them again to resume.") from error
            raise


def control_settings(run: Run) -> dict[str, Any]:
    """The run's own, with the context taken out."""
    return run.config.model_dump() | architectures.find(run.config.architecture).without_context()


def _control_start(run: Run) -> dict[str, Path]:
    """The argument by which the control starts from all that the run did, less what context taught it."""
    if run.description.fine_tunes:
        parent = Run(run.description.fine_tunes)
        if parent.uses_context(trained := parent.trained()):
            if not has_control(parent, trained):
                raise InputError(
                    f"A fair control must be fine-tuned from that of {parent.path}, which has none for "
                    f"some folds. First run: ciffnet train --run {parent.path} --controls, with its --fold."
                )
            return {"fine_tune": parent.control}
    changes = architectures.find(run.config.architecture).without_context()
    changes_first_phase = changes.keys() & planning.inherited_settings(run.config)
    return {} if changes_first_phase else {"init_from": run.path}
