"""Setting a stage up for one fold: its rows, its source, its steps and its judges.

Training and the dry run both go through here. They differ only in what stands behind the caches.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from ciffnet.data.alignment import Aligned
from ciffnet.data.metadata import Metadata
from ciffnet.data.siblings import BLACK
from ciffnet.data.sources import Source, WithMasks, stored_inputs
from ciffnet.data.splits import Split, all_rows, with_masks
from ciffnet.inference.encoding import Encoder
from ciffnet.inference.passes import Passes
from ciffnet.models.backbone_spec import BackboneSpec
from ciffnet.models.network import Network
from ciffnet.training.steps import SharedSteps
from ciffnet.training.tasks import Task, cached_source, sampler_for, training_rows
from ciffnet.training.validation import MaskValidator, Validator
from tfrecords_tools.input_columns import InputColumn
from tfrecords_tools.records import Records


class CachedInputs(Protocol):
    spec: BackboneSpec

    def maps(self) -> Source: ...

    def vectors(self, fold: int, rows: np.ndarray, encoder: Encoder) -> np.ndarray: ...


class Ready(NamedTuple):
    """A stage that can start.

    Attributes:
        split: The fold's or, for a stage that segments, its rows that have masks.
        vectors: For a stage on cached features, those of its rows and then of the black image.
    """

    task: Task
    split: Split
    validator: Validator
    mask_validator: MaskValidator | None
    vectors: np.ndarray | None


class Setup:
    """What all the folds and stages of one command share. The first of `sets` is the run's own records."""

    def __init__(
        self,
        sets: Sequence[Records],
        passes: Passes,
        caches: CachedInputs,
        folds: int,
        columns: Sequence[InputColumn] = (),
    ) -> None:
        self.sets, self.passes, self.caches, self.config = sets, passes, caches, passes.config
        self.table = all_rows(sets[0], sets[1:])
        self.stored = stored_inputs(sets, self.config, columns)
        self.metadata = Metadata(self.config, columns).of(*sets)
        self.shared_steps = SharedSteps(passes.engine, folds)
        self.caches_maps = self.config.freeze_backbone and not caches.spec.is_identity

    @cached_property
    def source(self) -> Source:
        """What extractors are given: what the records hold, or a frozen backbone's maps of it."""
        return self.caches.maps() if self.caches_maps else self.stored

    def ready(self, network: Network, fold: int, split: Split) -> Ready:
        """Go on with the result's `task.network`, which is an earlier fold's with this one's weights."""
        stage = network.stage
        own = with_masks(split, self.table) if stage.segment else split
        rows = training_rows(stage, own)
        sampler = sampler_for(network, rows, self.table)
        steps = self.shared_steps.starting_from(network, sampler.roles)
        own_rows = self.sets[0].rows
        steps.weight_decay = self.config.weight_decay_for(own_rows["target"][own_rows["fold"] != fold].sum())
        source, mask_validator, vectors = self.source, None, None
        if self.config.align_sources and rows.max() >= len(self.sets[0]):
            source = Aligned(source, np.union1d(rows, split.train), self.table)
        validator = Validator(steps.network, self.passes, source, self.stored, self.table, self.metadata)
        if stage.segment:
            source = WithMasks(source, self.sets, self.config)
            mask_validator = MaskValidator(steps.network, self.passes, source)
        if sampler.cached_features:
            cached = np.append(rows, BLACK)
            vectors = self.caches.vectors(fold, cached, validator.encoder)
            source = cached_source(steps, cached, vectors, len(self.sets[0]))
        task = Task(steps, sampler, source, self.sets[0].manifest.positive, self.metadata)
        return Ready(task, own, validator, mask_validator, vectors)
