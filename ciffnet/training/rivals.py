"""The phases of the paper's rivals, with the batches and the trainer that only they need.

The models are in `models/rivals`. Nothing here is imported for CIFF-Net.
"""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops
from PIL import Image

from ciffnet.data.loading import Loaded, Source, locate
from ciffnet.data.sampling import Batch, Rng, SingleImages, class_weights, random_views
from ciffnet.data.splits import Split
from ciffnet.layers.base import Tensor
from ciffnet.models.network import Network, layers_of
from ciffnet.models.rivals.mb_dcnn import mask_loss
from ciffnet.models.rivals.shared import pair_loss
from ciffnet.models.rivals.taxonomies import mark_positives, path_loss
from ciffnet.training.initialization import start_at_prevalence
from ciffnet.training.phases import Phase
from ciffnet.training.results import Results
from ciffnet.training.trainer import Trainer
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.folds import balanced_split
from tfrecords_tools.records import Records


class Pairs(SingleImages):
    """Each image with a random `partner`, which in every second pair is of the other class.

    Random pairs of ISIC 2020 would share their class 97% of the time. Either image may come first, so that
    both places see the same prevalence.
    """

    @property
    def roles(self) -> dict[str, int]:
        return dict.fromkeys(("primary", "partner"), self.config.batch_size)

    @cached_property
    def class_weights(self) -> tuple[float, float]:
        partners = np.arange(len(self.rows)) % 2  # Half of them are positive.
        return class_weights(np.append(self.labels[self.rows], partners), self.config, oversampled=True)

    def draw_rows(self, rng: Rng) -> list[Batch]:
        rows, labels, size = self.rows, self.labels, self.config.batch_size
        batches = super().draw_rows(rng)
        classes = [rows[labels[rows] == label] for label in (0, 1)]
        for number, batch in enumerate(batches):
            wanted = labels[batch["primary"]] ^ (np.arange(size) + number) % 2
            partners = np.choose(wanted, [rng.choice(one, size) for one in classes])
            first, second = rng.permuted(np.array([batch["primary"], partners]), axis=0)
            batch |= {
                "primary": first,
                "label": labels[first].astype(np.float32),
                "partner": second,
                "partner_view": random_views(rng, size),
                "partner_label": labels[second].astype(np.float32),
            }
        return batches


class WithMasks(Source):
    """A source's images with their masks, from 0 to 1, as a fourth channel. Both get the same warp."""

    def __init__(self, source: Source, sets: Sequence[Records], size: int) -> None:
        self.source, self.sets, self.size = source, sets, size

    def load(self, rows: np.ndarray, views: np.ndarray) -> Loaded:
        stored = (Image.open(io.BytesIO(records.mask(row))) for records, row in locate(self.sets, rows))
        masks = np.array([one.resize((self.size,) * 2, Image.Resampling.BILINEAR) for one in stored])
        return self.source.load(rows, views) | {"mask": masks[..., None]}


def with_masks(split: Split, table: pd.DataFrame, fold: int) -> Split:
    """Keep the rows that have masks. If the held-out fold has none, hold out a tenth of the training rows."""
    masked = table["mask_hash"].to_numpy() != ""
    train, validation, held_out = (
        rows[masked[rows]] for rows in (split.single_images, split.validation, split.held_out)
    )
    if not len(train):
        raise InputError(
            f"This model learns from lesion masks, and fold {fold} has none to train on. Prepare the records "
            "into a new folder with --masks, or add --extra records that have them."
        )
    if not len(held_out):
        group = table.iloc[train].groupby(["record_set", "group"]).ngroup().to_numpy()
        kept = (balanced_split(group, table["target"].to_numpy()[train], 10, 0) > 0) | (group.max() == 0)
        train, held_out = train[kept], train[~kept]
    return replace(split, single_images=train, validation=validation, held_out=held_out)


class SegmentationTrainer(Trainer):
    """Trains a segmenter on the rows that have masks, and judges it by its mean Dice."""

    def prepare(self, network: Network) -> None:
        self.whole_split, self.split = self.split, with_masks(self.split, self.data.table, self.fold)
        super().prepare(network)
        self.source = WithMasks(self.source, self.data.sets, self.network.spec.size)

    def validate(self) -> dict[str, float]:
        return {"val_loss": 1 - (self._dice(self.split.validation) or 0)}

    def evaluate(self, chosen_epoch: int) -> Results:
        results, masked = Results.of(self, chosen_epoch), self.split.held_out
        scores = bool(self.network.extractors)
        if scores:  # An earlier phase has trained the classifier.
            self.split = replace(self.split, held_out=self.whole_split.held_out)
            results = super().evaluate(chosen_epoch)
        results.summary |= {"dice": self._dice(masked), "masks": len(masked), "scores": scores}
        return results

    def whole_model(self) -> keras.Model:
        return super().whole_model() if self.network.extractors else self.network.head

    def _dice(self, rows: np.ndarray) -> float | None:
        if not len(rows):
            return None
        predictor, segmenter = self.data.predictor, self.network.training_model
        model = predictor.with_fast_backbones(segmenter)

        def each_dice(images: Tensor) -> Tensor:
            outputs = model({"primary": images}, training=False)
            found, true = ops.cast(outputs["mask_logit"] > 0, "float32"), ops.round(outputs["mask"])
            shared, both = (ops.sum(x, (1, 2)) for x in (found * true, found + true))
            return ops.where(both > 0, 2 * shared / both, 1)

        forward = predictor.compiled("dice", layers_of(segmenter), each_dice)
        return float(
            np.concatenate(list(predictor.stream(forward, self.source, rows, 0 * rows, "Segmenting"))).mean()
        )


def _mark_positives(trainer: Trainer) -> None:
    if not trainer.is_inherited:
        mark_positives(trainer.network.layers["classifier"], trainer.data.sets[0].manifest.positive)


def _phase(sampler: type[SingleImages], epochs: int, learning_rate: float, **more: Any) -> Phase:
    return Phase(sampler, epochs, learning_rate, setting_groups=("extractor", "fusion"), **more)


_CLASSIFIER = ("backbone", "classifier")
_SEGMENTER = ("backbone", "pyramid", "decoder")
_GUIDED_CLASSIFIER = ("guide", "guided_backbone", "classifier")
PHASES = {
    "ci-net": (
        _phase(SingleImages, 15, 1e-4, initialize=start_at_prevalence),
        _phase(Pairs, 100, 1e-4, frozen=_CLASSIFIER, loss=partial(pair_loss, weight=0.1)),
    ),
    "taxonomies": (_phase(SingleImages, 120, 1e-6, initialize=_mark_positives, loss=path_loss),),
    "l-cnn": (
        _phase(Pairs, 50, 1e-4, loss=partial(pair_loss, weight=1.0)),
        _phase(Pairs, 50, 1e-4, frozen=_CLASSIFIER, loss=partial(pair_loss, weight=1.0)),
    ),
    "mb-dcnn": (
        _phase(SingleImages, 100, 1e-4, loss=mask_loss, trainer=SegmentationTrainer),
        _phase(SingleImages, 60, 1e-4, frozen=_SEGMENTER, initialize=start_at_prevalence),
        _phase(
            SingleImages,
            100,
            5e-5,
            frozen=(*_SEGMENTER, *_GUIDED_CLASSIFIER),
            copy_prefix="enhanced_",
            loss=mask_loss,
            trainer=SegmentationTrainer,
        ),
    ),
}
