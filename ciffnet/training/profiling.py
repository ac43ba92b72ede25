"""Making each phase's profile of the pictures, from one sample of the run's record sets."""

from functools import cached_property

import numpy as np

from ciffnet.checks.image_profile import PictureProfile, PixelProfile, sample_rows
from ciffnet.checks.image_quality import LARGEST_SIDE, Quality, measure_quality
from ciffnet.data.sources import Images, Source
from ciffnet.inference.encoding import Reader
from ciffnet.models.network import Network
from ciffnet.runs import networks
from ciffnet.runs.folder import Run
from ciffnet.training.caches import Caches
from ciffnet.training.setup import Setup


class Profiler:
    """All workers take part. It changes no weight, and draws on none of training's random streams."""

    def __init__(self, run: Run, setup: Setup, caches: Caches) -> None:
        self.run, self.setup, self.caches, self.passes = run, setup, caches, setup.passes

    def of_trained(self, network: Network, fold: int) -> PictureProfile | None:
        """For a stage that has just finished. None if it scores no pictures."""
        if not (self.run.description.records.size and network.stage.scores):
            return None
        return self._of_phase_before(network, fold) or self._made(network, fold, self.setup.source)

    def of_stored(self, fold: int, phase: int) -> PictureProfile:
        """For a phase that was stored without one. Its cache may be gone, and is not made again."""
        with self.passes.engine.building(self.passes.config.precision):
            network = networks.load_network(self.run, fold, phase)
        network.config = self.passes.config
        return self._of_phase_before(network, fold) or self._made(network, fold, self._uncached)

    def _of_phase_before(self, network: Network, fold: int) -> PictureProfile | None:
        """That profile, if this stage leaves the vectors as they were."""
        stage = network.stage
        if network.phase > 1 and (stage.sampler.cached_features or not stage.trains):
            return PictureProfile.read(self.run, fold, network.phase - 1)
        return None

    def _made(self, network: Network, fold: int, source: Source) -> PictureProfile:
        reader = Reader(self.passes.engine, source, self.passes.config.batch_size)
        extractor, rows = self.passes.extractor(network, "primary"), self._rows
        vectors = np.concatenate(list(reader.stream(extractor, rows, 0 * rows, "Profiling the pictures")))
        return PictureProfile.of(self._pixels, vectors, self.setup.table.iloc[rows], fold)

    @cached_property
    def _rows(self) -> np.ndarray:
        return sample_rows(self.setup.table)

    @cached_property
    def _uncached(self) -> Source:
        stored = self.setup.stored
        return self.caches.maps_in_memory(stored, self._rows) if self.setup.caches_maps else stored

    @cached_property
    def _pixels(self) -> PixelProfile:
        images = Images(self.setup.sets, self.passes.config)
        side = min(LARGEST_SIDE, images.size, *(one.manifest.size for one in self.setup.sets))
        qualities: dict[int, Quality] = {}
        images.on_decode = lambda row, pixels: qualities.update({row: measure_quality(pixels, side)})
        images.checksums(self._rows)  # This decodes them on all cores, and keeps none.
        in_order = [qualities[row] for row in self._rows.tolist()]
        return PixelProfile.of(side, in_order, self.setup.table.iloc[self._rows], images.size)
