"""The package's own code paths, as pieces of work to time."""

from functools import cached_property
from itertools import count, cycle, islice
from typing import Any, cast

import numpy as np
import pandas as pd
import tensorflow as tf

from ciffnet.config import Config
from ciffnet.data import batches
from ciffnet.data.cache import FeatureCache
from ciffnet.data.feed import feed
from ciffnet.data.sources import Arrays, Images
from ciffnet.data.synthetic import draw_lesion
from ciffnet.models.builders import new_network
from ciffnet.models.network import Network
from ciffnet.runs.networks import precision
from ciffnet.runtime.cluster import cluster
from ciffnet.runtime.ensemble import Ensemble
from ciffnet.runtime.scoring import Encoder, encode_all
from ciffnet.training.tasks import Task
from experiments.benchmark.timing import Setup, Work
from tfrecords_tools.preparation import prepare
from tfrecords_tools.records import Records

PHASE_2_EPOCHS = 20


class Repeating(Images):
    """A few hundred stored images, standing in for any number of rows."""

    def take(self, rows: np.ndarray, views: np.ndarray) -> tf.Tensor:
        return super().take(rows % len(self.sets[0]), views)


class Ours:
    def __init__(self, setup: Setup, settings: dict[str, Any] | None = None) -> None:
        self.setup, self.rng = setup, np.random.default_rng(0)
        self.settings = {"backbone": setup.backbone, "weights": "none", "size": setup.size} | (settings or {})
        self.config = Config().updated(self.settings)
        sizes = setup.patient_sizes()
        patient = np.repeat(np.arange(len(sizes)), sizes)
        target = (self.rng.random(len(patient)) < 0.018).astype(int)
        self.table = pd.DataFrame({"patient": patient, "lesion": np.arange(len(patient)), "target": target})
        self.rows = np.arange(len(patient))
        self.source = Repeating([self.records], setup.size, self.config)

    @cached_property
    def records(self) -> Records:
        """Generated images for the first patients, whole."""
        folder, patient = self.setup.scratch / "sample", self.table["patient"]
        if not folder.exists():
            folder.mkdir(parents=True)
            kept = patient[patient <= patient[100 if self.setup.quick else 200]]
            for row in kept.index:
                skin = np.array([226, 188, 168])
                draw_lesion(row, False, skin, self.setup.size, np.random.default_rng(row)).save(
                    folder / f"{row}.png"
                )
            pd.DataFrame({"image_name": kept.index, "patient_id": kept}).to_csv(
                folder / "table.csv", index=False
            )
            prepare(folder, folder / "table.csv", folder / "records", size=self.setup.size)
        return Records(folder / "records")

    def network(self, phase: int, **changes: Any) -> Network:
        with cluster().strategy.scope(), precision(changes.get("precision", "float32")):
            return new_network(phase, self.settings | changes)

    def training(
        self, phase: int, steps: int, bare: bool = False, per_image: bool = False, **changes: Any
    ) -> Work:
        """Some steps of a whole epoch's plan. All have one shape, so each counts as the epoch's mean step."""
        network = self.network(phase, **changes)
        task = Task(network, self.source, self.rows, self.table, cluster())
        step, plan = task.step(), task.batches(self.rng)
        upcoming, loaded = cycle(plan), next(feed(plan[:1], task.source, task.roles, [0], 1))

        def work() -> float:
            if bare:
                for _ in range(steps):
                    step(loaded).numpy()
            else:
                task.run_epoch(step, list(islice(upcoming, steps)), "Timing")
            images = sum(len(plan[0][role]) for role in task.roles)
            return steps * (images if per_image else len(self.rows) / len(plan))

        return work

    def second_phase(self, lesions: int = 64, epochs: int = PHASE_2_EPOCHS) -> Work:
        """Build the cache of some patients, and train on it for all the epochs."""
        network, turn = self.network(2), count()
        rows = self.rows[self.table["patient"] <= self.table["patient"][lesions]]
        calls = cluster().backbone_calls(self.config)
        encoder = Encoder(
            cluster(), lambda x: encode_all([network], x, calls)[0], self.source, self.config.batch_size
        )
        step = Task(network, self.source, rows, self.table, cluster()).step()
        cache = FeatureCache(self.setup.scratch, self.config, True, cluster().exchange)

        def work() -> float:
            vectors = cache.views(
                next(turn), rows, encoder.stream, (1, network.features), np.float32, "Caching"
            )
            task = Task(network, Arrays([(rows, vectors[:, :, 0])]), rows, self.table, cluster())
            for _ in range(epochs):
                task.run_epoch(step, task.batches(self.rng), "Timing")
            return epochs * len(rows)

        return work

    def prediction(self, phase: int, **changes: Any) -> Work:
        ensemble = Ensemble([new_network(phase, self.settings | changes)], self.records)

        def work() -> float:
            cast(Images, ensemble.images).known_checksums.clear()
            return len(ensemble.probabilities(self.config.context))

        return work

    def input(self, steps: int) -> Work:
        plan = batches.single_images(self.rows, self.table["target"].to_numpy(), self.config, self.rng)[
            :steps
        ]
        return lambda: sum(
            len(shards[0]["primary"]) for shards in feed(plan, self.source, ["primary"], [0], 1)
        )
