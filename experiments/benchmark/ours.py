"""The package's own code paths, as pieces of work to time."""

import shutil
from functools import cached_property, partial
from itertools import count, cycle, islice
from typing import Any, cast

import numpy as np
import pandas as pd

from ciffnet import backend
from ciffnet.config import Config
from ciffnet.data.cache import FeatureCache
from ciffnet.data.loading import Arrays, Images, Loaded, Source, load_ahead
from ciffnet.data.sampling import Batch, Sampler, SingleImages
from ciffnet.data.synthetic import draw_lesion
from ciffnet.inference.ensemble import Ensemble
from ciffnet.inference.predictor import Predictor
from ciffnet.models.builders import new_network
from ciffnet.models.network import Network
from ciffnet.training.phases import PHASES
from ciffnet.training.step import TrainStep
from experiments.benchmark.timing import Setup, Work
from tfrecords_tools.prepare import prepare
from tfrecords_tools.records import Records

_DISTINCT_IMAGES = 320
PHASE_2_EPOCHS = 20


class Repeating(Images):
    """A few hundred stored images, standing in for any number of rows."""

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        return super().load(rows % len(self.sets[0]), views)


class Training:
    """Takes steps on an epoch's batches. All have one shape, so each counts as the epoch's mean step."""

    def __init__(self, step: TrainStep, sampler: Sampler, source: Source, rng: np.random.Generator) -> None:
        self.step, self.sampler, self.source, plan = step, sampler, source, sampler.epoch(rng)
        step.optimizer.reset(step.phase.learning_rate, 0)
        self.lesions_per_step = len(sampler.rows) / len(plan)
        self.images_per_step = sum(sampler.roles.values())
        self._upcoming = cycle(plan)
        [self._loaded] = load_ahead([sampler.with_values(plan[0])], source, list(sampler.roles), step.engine)

    def epoch(self, rng: np.random.Generator) -> float:
        return self.step.run_epoch(self.sampler, self.source, self.sampler.epoch(rng), "Timing")

    def fed(self, steps: int) -> float:
        """Take steps as `train` does, loading each batch, and return the loss."""
        return self.step.run_epoch(self.sampler, self.source, list(islice(self._upcoming, steps)), "Timing")

    def bare(self, steps: int) -> float:
        """Take steps on one batch that is on the devices already, and return the loss."""
        losses = [
            self.step.compiled(self._loaded, np.array(1e-5, np.float32), np.array(True)) for _ in range(steps)
        ]
        self.step.synchronize()
        return float(losses[-1])


class Ours:
    def __init__(self, setup: Setup, settings: dict[str, Any] | None = None) -> None:
        self.setup, self.rng = setup, np.random.default_rng(0)
        # As in the baselines, an epoch has every lesion once.
        fixed = {"backbone": setup.backbone, "weights": "none", "size": setup.size, "imbalance": "none"}
        self.settings = fixed | (settings or {})
        self.config = Config().updated(self.settings)
        sizes = setup.patient_sizes()
        patient = np.repeat(np.arange(len(sizes)), sizes)
        target = (self.rng.random(len(patient)) < 0.018).astype(int)
        self.table = pd.DataFrame({"patient": patient, "lesion": np.arange(len(patient)), "target": target})
        self.table["record_set"] = 0
        self.engine = backend.start()
        self.rows = np.arange(len(patient))
        self.source = Repeating([self.records], self.config)

    @cached_property
    def records(self) -> Records:
        """Generated images for the first patients, whole."""
        folder, patient = self.setup.scratch / "sample", self.table["patient"]
        if not folder.exists():
            folder.mkdir(parents=True)
            kept = patient[patient <= patient[self.setup.stored_images]]
            for row in kept.index[:_DISTINCT_IMAGES]:
                skin, rng = np.array([226, 188, 168]), np.random.default_rng(row)
                draw_lesion(row, False, skin, self.setup.size, rng).save(
                    folder / f"{row}.png", compress_level=1
                )
            for row in kept.index[_DISTINCT_IMAGES:]:
                shutil.copyfile(folder / f"{row % _DISTINCT_IMAGES}.png", folder / f"{row}.png")
            pd.DataFrame({"image_name": kept.index, "patient_id": kept}).to_csv(
                folder / "table.csv", index=False
            )
            prepare(folder, folder / "table.csv", folder / "records", size=self.setup.size)
        return Records(folder / "records")

    def network(self, phase: int, **changes: Any) -> Network:
        with self.engine.building(self.engine.resolve(self.config.updated(changes)).precision):
            return new_network(phase, self.settings | changes)

    def on_images(self, phase: int, **changes: Any) -> Training:
        return self._training(self.network(phase, **changes), self.rows, self.source)

    def on_features(self, network: Network, rows: np.ndarray, features: np.ndarray) -> Training:
        return self._training(network, rows, Arrays([(rows, features)]))

    def _training(self, network: Network, rows: np.ndarray, source: Source) -> Training:
        phase, config = PHASES[network.phase - 1], self.engine.resolve(network.config)
        for name in set(phase.frozen) & set(network.layers):
            network.layers[name].trainable = False
        sampler = phase.sampler(rows, self.table, config, network.uses_context, len(network.extractors) == 1)
        return Training(
            TrainStep(self.engine, network, phase, sampler.roles, config), sampler, source, self.rng
        )

    def training(
        self, phase: int, steps: int, bare: bool = False, per_image: bool = False, **changes: Any
    ) -> Work:
        training = self.on_images(phase, **changes)

        def work() -> float:
            (training.bare if bare else training.fed)(steps)
            return steps * (training.images_per_step if per_image else training.lesions_per_step)

        return work

    def second_phase(self, lesions: int = 64, epochs: int = PHASE_2_EPOCHS) -> Work:
        """Build the cache of some patients, and train on it for all the epochs."""
        network, turn = self.network(2), count()
        rows = self.rows[self.table["patient"] <= self.table["patient"][lesions]]
        encode = partial(Predictor(self.engine, self.config).feature_batches, network, self.source)
        training = self.on_features(network, rows, np.zeros((1, len(rows), network.feature_size), np.float32))
        cache = FeatureCache(self.setup.scratch, self.config, True, self.engine.exchange)

        def work() -> float:
            vectors = cache.views(next(turn), rows, encode, (1, network.feature_size), np.float32, "Caching")
            training.source = Arrays([(rows, vectors[:, :, 0])])
            for _ in range(epochs):
                training.epoch(self.rng)
            return epochs * len(rows)

        return work

    def ensemble(self, phase: int, **changes: Any) -> Ensemble:
        network = self.network(phase, **changes)
        return Ensemble(Predictor(self.engine, network.config), [network], self.records)

    def prediction(self, phase: int, **changes: Any) -> Work:
        ensemble = self.ensemble(phase, **changes)

        def work() -> float:
            cast(Images, ensemble.stored).known_keys.clear()
            return len(ensemble.probabilities(self.config.scoring_context))

        return work

    def plan(self, steps: int) -> list[Batch]:
        return SingleImages(self.rows, self.table, self.config).epoch(self.rng)[:steps]

    def input(self, steps: int, warped: bool) -> Work:
        """The loader alone or, if `warped`, with all that the devices do before the model starts."""
        plan = self.plan(steps)

        def work() -> float:
            for batch in load_ahead(plan, self.source, ["primary"], self.engine):
                if warped:
                    self.engine.fetch(self.engine.inputs(batch))
            return len(plan) * self.config.batch_size

        return work
