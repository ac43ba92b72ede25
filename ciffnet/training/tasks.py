"""One fold's work in one stage: drawing an epoch's batches, and taking a step on each."""

import keras
import numpy as np
import pandas as pd

from ciffnet.backend.step import Step
from ciffnet.data.alignment import record_set_weights
from ciffnet.data.batches import Batch
from ciffnet.data.diagnoses import allowed_classes
from ciffnet.data.loader import load_ahead
from ciffnet.data.samplers import Sampler
from ciffnet.data.siblings import values_of
from ciffnet.data.sources import Arrays, Resident, Source
from ciffnet.data.splits import Split
from ciffnet.models.network import Network
from ciffnet.models.stage import Stage
from ciffnet.training.steps import Steps
from tfrecords_tools._support.terminal import progress
from tfrecords_tools.labels import Positive

_RESIDENT_SHARE = 0.25  # of an accelerator's memory, which cached vectors may take


def training_rows(stage: Stage, split: Split) -> np.ndarray:
    return split.train if stage.sampler.whole_patients else split.single_images


def sampler_for(network: Network, rows: np.ndarray, table: pd.DataFrame) -> Sampler:
    """That of the network's present stage."""
    return network.stage.sampler(
        rows, table, network.config, network.uses_context, len(network.extractors) == 1
    )


def cached_source(steps: Steps, rows: np.ndarray, vectors: np.ndarray, capacity: int) -> Source:
    """The `rows`' cached vectors: on the accelerators if they fit there, and else gathered on the host."""
    resident = Resident(rows, vectors, capacity)
    fits = resident.bytes <= _RESIDENT_SHARE * 1e9 * float(steps.config.memory_gb)
    return resident if steps.engine.accelerators and fits else Arrays([(rows, vectors)])


class Task:
    """Trains the network of `steps` on what `sampler` draws and `source` loads.

    Attributes:
        metadata: Of all rows of the table, if the network takes any.
        per_row: What a batch gets for each primary beside its label, for all rows of the table.
    """

    def __init__(
        self,
        steps: Steps,
        sampler: Sampler,
        source: Source,
        positive: Positive = "melanoma",
        metadata: np.ndarray | None = None,
    ) -> None:
        self.steps, self.sampler, self.source = steps, sampler, source
        self.network, self.engine, self.config = steps.network, steps.engine, steps.config
        self.metadata = np.empty((len(sampler.table), 0), np.float32) if metadata is None else metadata
        self.per_row: Batch = {}
        if not sampler.whole_patients and (self.config.extra_weights or self.config.align_sources):
            self.per_row["weight"] = record_set_weights(sampler.rows, sampler.table, self.config)
        if "diagnosis" in self.network.stage.needs:
            self.per_row["diagnosis"] = allowed_classes(sampler.table, positive)
        constants = {"class_weights": np.array(sampler.class_weights, np.float32)}
        if isinstance(source, Resident):
            constants["resident"] = source.table()
        self.constants = self.engine.put({}, constants)

    def batches(self, rng: np.random.Generator) -> list[Batch]:
        """Draw one epoch."""
        config, metadata, drawn = self.config, self.network.metadata, self.sampler.draw(rng)
        for batch in drawn:
            batch |= {name: values[batch["primary"]] for name, values in self.per_row.items()}
            if metadata.width:
                for role in self.steps.roles:
                    batch[f"{role}_known"] = metadata.draw_known(
                        len(batch[role]), config.metadata_dropout, rng
                    )
            if config.mixup and self.sampler.allows_mixup:
                batch["mix"] = rng.beta(config.mixup, config.mixup, len(batch["label"])).astype(np.float32)
        return drawn

    def _completed(self, planned: Batch, primaries: float) -> Batch:
        """A batch as its step takes it. An epoch's metadata could take gigabytes, so it is added here."""
        batch = {**planned, "real": planned["real"] / primaries}
        for role in self.steps.roles:
            if (known := batch.pop(f"{role}_known", None)) is not None:
                values = values_of(batch[role], self.metadata)
                batch[f"{role}_metadata"] = self.network.metadata.only(known, values)
        return batch

    def run_epoch(
        self,
        step: Step,
        planned: list[Batch],
        label: str,
        hooks: keras.callbacks.CallbackList | None = None,
        rates: np.ndarray | None = None,
    ) -> float:
        """Train on each batch once, at its rate in `rates` if given. Return the real primaries' mean loss.

        `hooks` are told of each batch's loss, for which the host must wait.
        """
        counts = np.array([batch["real"].sum() for batch in planned])
        updates = np.arange(len(planned)) // min(self.config.accumulate, len(planned))
        together = np.bincount(updates, counts).astype(np.float32)[
            updates
        ]  # the primaries in a batch's update
        due = np.append(np.diff(updates) > 0, True)
        shares = map(self._completed, planned, together)
        optimizer = step.optimizer
        rate, total, unread = float(optimizer.learning_rate.numpy()), 0.0, []
        with progress(label, len(planned)) as advance:
            for n, batch in enumerate(load_ahead(shares, self.source, self.steps.roles, self.engine)):
                if rates is not None:
                    rate = rates[n]
                if hooks:  # They see the rate on the optimiser, and may change it there.
                    if rates is not None:
                        optimizer.learning_rate.assign(rate)
                    hooks.on_train_batch_begin(n)
                    rate = float(optimizer.learning_rate.numpy())
                unread.append((step(batch, self.constants, rate, due[n]), together[n]))
                if hooks or len(unread) == self.engine.batches_between_waits or n + 1 == len(planned):
                    total += sum(float(loss) * float(primaries) for loss, primaries in unread)
                    advance(len(unread))
                    unread.clear()
                if hooks:
                    hooks.on_train_batch_end(n, {"loss": total / counts[: n + 1].sum()})
                if not np.isfinite(total):
                    break
        step.settle()
        if rates is not None:
            optimizer.learning_rate.assign(rate)
        return total / float(counts.sum())
