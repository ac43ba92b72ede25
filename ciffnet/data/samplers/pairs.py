"""Pairs of images, for the architectures that learn whether two share a class."""

import numpy as np

from ciffnet.data.batches import Batch, Rng, class_weights, random_views
from ciffnet.data.samplers.base import Sampler
from ciffnet.data.samplers.shuffled import single_images


class Pairs(Sampler):
    """Each image with a random partner, which in every second pair is of the other class.

    Either may come first, so that both places see the same share of positives.
    """

    @property
    def roles(self) -> dict[str, int]:
        return dict.fromkeys(("primary", "partner"), self.config.batch_size)

    @property
    def class_weights(self) -> tuple[float, float]:
        partners = np.arange(len(self.rows)) % 2  # Half of them are positive.
        return class_weights(np.append(self.labels[self.rows], partners), self.config, sampled=True)

    def draw(self, rng: Rng) -> list[Batch]:
        rows, labels, size = self.rows, self.labels, self.config.batch_size
        batches = single_images(rows, labels, self.config, rng)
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
