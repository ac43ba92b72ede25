"""Making each phase's profile of its training images, from one sample of the run's record sets."""

from functools import cached_property

import numpy as np

from ciffnet.backend import process
from ciffnet.checks.image_profile import ImageProfile, PixelProfile, sample_rows
from ciffnet.checks.image_quality import LARGEST_SIDE, Quality, measure_quality
from ciffnet.data.cache import cached_form
from ciffnet.data.loading import Arrays, Images, Source
from ciffnet.models.network import Network
from ciffnet.runs import networks
from ciffnet.runs.folder import IMAGE_PROFILE, Run
from ciffnet.training.data import TrainingData
from ciffnet.training.phases import phases_of
from tfrecords_tools._support.files import remove_drafts
from tfrecords_tools._support.messages import logger


def lacks_profile(run: Run, fold: int, phase: int) -> bool:
    """Whether a finished phase scores images, and yet has no complete profile of them."""
    stored = ImageProfile.read(run, fold, phase)
    return bool(
        run.description.records.size
        and run.scores(fold, phase)
        and not (stored and len(stored.pixels.colours))
    )


class Profiler:
    """Profiles the training images for the image check.

    All workers take part. It changes no weight, and draws on none of training's random streams.
    """

    def __init__(self, data: TrainingData) -> None:
        self.data, self.run = data, data.run

    def of_trained(self, network: Network, fold: int) -> ImageProfile | None:
        """Profile a phase that has just finished. A run on features has no images to profile."""
        if not self.run.description.records.size:
            return None
        return self._of_previous_phase(network, fold) or self._compute(network, fold, self.data.source)

    def add_to_stored(self, fold: int, phase: int) -> None:
        """Give a finished phase the profile that it lacks. Its cache may be gone, and is not made again."""
        engine = self.data.engine
        with engine.building(self.data.config.precision):
            network = networks.load_network(self.run, fold, phase)
        profile = self._of_previous_phase(network, fold) or self._compute(
            network, fold, self._uncached_source
        )
        engine.exchange()  # Each worker must have seen that the file is lacking, before it appears.
        if engine.chief:
            remove_drafts(self.run.phase(fold, phase))
            profile.save(self.run.phase(fold, phase) / IMAGE_PROFILE)
        engine.exchange()
        process.release_memory()
        logger.info(f"Fold {fold} phase {phase} now has a profile of its images.")

    def _of_previous_phase(self, network: Network, fold: int) -> ImageProfile | None:
        """Return the previous phase's profile, if this phase leaves the vectors as they were."""
        is_unchanged = phases_of(self.run.config)[network.phase - 1].sampler.cached_features
        return ImageProfile.read(self.run, fold, network.phase - 1) if is_unchanged else None

    def _compute(self, network: Network, fold: int, source: Source) -> ImageProfile:
        predictor, rows = self.data.predictor, self._rows
        batches = predictor.stream(
            predictor.extractor(network, "primary"), source, rows, 0 * rows, "Profiling the images"
        )
        return ImageProfile.of(self._pixels, np.concatenate(list(batches)), self.data.table.iloc[rows], fold)

    @cached_property
    def _rows(self) -> np.ndarray:
        return sample_rows(self.data.table)

    @cached_property
    def _uncached_source(self) -> Source:
        data, rows = self.data, self._rows
        if not data.caches_maps:
            return data.stored
        _, dtype = cached_form(data.spec.output_shape, data.config)
        batches = data.encode_maps(data.stored, rows, 0 * rows, "Encoding a sample of the images")
        return Arrays([(rows, np.concatenate([batch.astype(dtype) for batch in batches])[None])])

    @cached_property
    def _pixels(self) -> PixelProfile:
        images = Images(self.data.sets, self.data.config)
        side = min(LARGEST_SIDE, images.size, *(one.manifest.size for one in self.data.sets))
        qualities: dict[int, Quality] = {}
        images.on_decode = lambda row, pixels: qualities.update({row: measure_quality(pixels, side)})
        images.keys(self._rows)  # This decodes them on all cores, and keeps none.
        in_order = [qualities[row] for row in self._rows.tolist()]
        return PixelProfile.of(side, in_order, self.data.table.iloc[self._rows], images.size)
