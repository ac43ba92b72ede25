"""The arithmetic of training, on two dense layers whose gradients are written out in NumPy.

Adam is held to its formulas, and a user's optimiser to its own `apply`.
"""

from dataclasses import replace
from functools import partial

import keras
import numpy as np
import pytest
from keras.optimizers import SGD, AdamW, Nadam
from scipy.special import expit

from ciffnet import api, backend
from ciffnet.config import Config
from ciffnet.data.loading import Arrays
from ciffnet.data.metadata import Metadata
from ciffnet.data.sampling import SingleImages
from ciffnet.models import custom
from ciffnet.models.network import Network
from ciffnet.runs import weights
from ciffnet.training.phases import PHASES
from ciffnet.training.step import TrainStep
from tests.making import odd_vectors

RNG = np.random.default_rng(0)
START = [RNG.normal(size=shape) for shape in [(4, 3), (3,), (3, 1), (1,)]]  # two kernels, each with a bias
RATE, HIDDEN_FACTOR, EPOCHS = 0.02, 0.25, 3
PLAIN = {"schedule": "plateau", "plateau_patience": 9, "weight_decay": 0.0, "monitor": "train"}


def two_layers(config, spec, name, **options):
    """The `name` of the hidden layer decides which setting scales its learning rate."""
    shape = (1, 1, 4) if name == "backbone" else (4,)
    inner, inputs, vectors = keras.Input(shape), keras.Input(shape), keras.Input((3,), name="primary")
    hidden = keras.Model(inner, keras.layers.Dense(3, "tanh", **options)(inner), name=name)
    extractor = keras.Model(inputs, keras.layers.Reshape((3,), dtype="float32")(hidden(inputs)))
    logit = keras.layers.Dense(1, dtype="float32", name="classifier")(vectors)[:, 0]
    head = keras.Model({"primary": vectors}, {"logit": logit})
    extractor.set_weights(START[:2])
    head.set_weights(START[2:])
    return Network(config, spec, Metadata(config), 1, {"primary": extractor}, head)


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder, (table, vectors) = tmp_path_factory.mktemp("vectors"), odd_vectors(12, 4)
    np.savez(folder / "vectors.npz", image_name=table["image_name"].to_numpy(str), features=vectors)
    return api.prepare(features=folder / "vectors.npz", table=table, out=folder / "records", folds=2)


def loss_and_gradients(now, x, labels, shares):
    """Of the cross-entropies' sum, each times its share."""
    hidden = np.tanh(x @ now[0] + now[1])
    logits = (hidden @ now[2] + now[3])[:, 0]
    at_logit = (shares * (expit(logits) - labels))[:, None]
    at_hidden = at_logit @ now[2].T * (1 - hidden**2)
    gradients = x.T @ at_hidden, at_hidden.sum(0), hidden.T @ at_logit, at_logit.sum(0)
    return shares @ (np.logaddexp(0, logits) - labels * logits), gradients


def cosine(done, ramp):
    return done / ramp if done < ramp else (1 + np.cos(np.pi * (done - ramp) / (1 - ramp))) / 2


def examples(batch, records):
    """The real inputs and labels. Cross-entropy is linear in the label, so mixup may mix the labels."""
    x, labels = records.vectors[batch["primary"]], records.rows["target"].to_numpy()[batch["primary"]]
    if "mix" in batch:
        own = batch["mix"]
        x = own[:, None] * x + (1 - own[:, None]) * np.roll(x, 1, axis=0)
        labels = own * labels + (1 - own) * np.roll(labels, 1)
    return x[batch["sample_weight"] == 1], labels[batch["sample_weight"] == 1]


def reference(records, epochs, config):
    """The weights that a run should keep, and each epoch's loss."""
    now, average = list(START), list(START)
    momentum, velocity = [0.0] * 4, [0.0] * 4
    step, losses = 0, []
    train = records.rows["target"][records.rows["fold"] != 0]
    class_weights = [1, 1]
    if config.imbalance == "weights":
        class_weights = [
            (1 - config.positive_share) / (1 - train.mean()),
            config.positive_share / train.mean(),
        ]
    for epoch, batches in enumerate(epochs):
        losses.append(0.0)
        for first in range(0, len(batches), config.accumulate):
            together = batches[first : first + config.accumulate]
            x, labels = map(np.concatenate, zip(*(examples(one, records) for one in together), strict=True))
            shares = np.interp(labels, [0, 1], class_weights) / len(x)
            loss, gradients = loss_and_gradients(now, x, labels, shares)
            losses[-1] += loss * len(x) / len(train)
            step += 1
            rate = RATE
            if config.schedule == "cosine":
                middle_of_last_batch = first + len(together) - 0.5
                rate *= cosine((epoch + middle_of_last_batch / len(batches)) / EPOCHS, config.ramp)
            for n, gradient in enumerate(gradients):
                own_rate = rate * (HIDDEN_FACTOR if n < 2 else 1)
                if gradient.ndim == 2:
                    now[n] = now[n] * (1 - own_rate * config.weight_decay)
                momentum[n] = 0.9 * momentum[n] + 0.1 * gradient
                velocity[n] = 0.999 * velocity[n] + 0.001 * gradient**2
                unbiased = np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
                now[n] = now[n] - own_rate * unbiased * momentum[n] / (np.sqrt(velocity[n]) + 1e-7)
                kept = min(config.weight_average, (step - 1) / (step + 9))
                average[n] = kept * average[n] + (1 - kept) * now[n]
    return average, losses


@pytest.fixture
def compare(records, tmp_path, monkeypatch):
    """A function that trains with some settings, and holds the run to the reference."""
    monkeypatch.setattr("ciffnet.models.ciffnet.build", lambda *given: two_layers(*given[:2], "mksa"))
    monkeypatch.setattr("ciffnet.training.phases.PHASES", (replace(PHASES[0], initialize=None), *PHASES[1:]))
    epochs, draw = [], SingleImages.epoch

    def noted(sampler, rng):
        epochs.append(draw(sampler, rng))
        return epochs[-1]

    monkeypatch.setattr(SingleImages, "epoch", noted)

    def train_and_compare(tolerance=2e-5, **settings):
        chosen = {"epochs": (EPOCHS, 0, 0), "learning_rates": (RATE,) * 3, "mksa_rate": HIDDEN_FACTOR}
        chosen |= {"batch_size": 9, "probe": False}
        run = api.train(records.path, tmp_path / "run", fold=0, phase=1, **PLAIN | chosen | settings)
        expected, losses = reference(records, epochs, run.config)
        stored = weights.load(run.phase(0, 1) / "weights.npz")
        found = {one.shape: one for one in stored.values()}
        assert len(epochs) == EPOCHS and len(epochs[0]) % 4 and not epochs[0][-1]["sample_weight"].all()
        for start, end in zip(START, expected, strict=True):
            assert np.abs(end - start).max() > 5 * tolerance
            np.testing.assert_allclose(found[end.shape], end, atol=tolerance)
        np.testing.assert_allclose(run.history(0, 1)["loss"], losses, atol=tolerance)
        return epochs

    return train_and_compare


EVERYTHING = {"weight_decay": 2.0, "weight_average": 0.3, "accumulate": 4, "schedule": "cosine", "ramp": 0.3}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 2.0},
        {"weight_average": 0.4},
        {"accumulate": 4},
        {"schedule": "cosine", "ramp": 0.3},
        {"imbalance": "weights", "positive_share": 0.3},
        EVERYTHING | {"cpu_replicas": 2},
        EVERYTHING | {"xla": True},
        EVERYTHING | {"xla": True, "cpu_replicas": 2},
    ],
    ids=lambda settings: "-".join(settings) or "adam",
)
def test_the_weights_and_losses_are_numpys(compare, settings):
    compare(**settings)


def test_mixup_mixes_each_input_and_label_with_the_one_before_by_a_beta_share(compare):
    shares = np.concatenate([batch["mix"] for epoch in compare(mixup=0.5) for batch in epoch])
    assert shares.var() == pytest.approx(1 / (4 * (2 * 0.5 + 1)), rel=0.2)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_gives_the_same_update_to_its_rounding(compare, precision):
    compare(tolerance=3e-3, precision=precision, accumulate=2, cpu_replicas=2)


class BothWays:
    """Trains by ciffnet's step, and beside it by Keras's optimisers on NumPy's gradients."""

    def __init__(self, records, make_optimizer, is_own=True, layer=None, **settings):
        settings |= {"optimizer": make_optimizer()} if is_own else {}
        config = Config().updated(custom.as_settings(settings)[0] | {"batch_size": 9})
        engine = backend.start(config.cpu_replicas)
        self.records, self.config = records, engine.resolve(config)
        with engine.building(self.config.precision):
            network = two_layers(self.config, None, "backbone", **layer or {})
        rows = np.arange(40)
        self.sampler = SingleImages(rows, records.rows, self.config)
        self.source = Arrays([(rows, records.vectors[None, rows, None, None])])
        self.step = TrainStep(engine, network, PHASES[0], self.sampler.roles, self.config)
        self.reset(make_optimizer)

    def reset(self, make_optimizer):
        self.step.optimizer.reset(RATE, 0)
        for variable, value in zip(self.step.optimizer.trained, START, strict=True):
            variable.assign(value)
        self.expected = [keras.Variable(value, dtype="float32") for value in START]
        self.optimizers = [(make_optimizer(RATE), slice(4))]
        if (factor := self.config.backbone_rate) != 1:
            self.optimizers = [(make_optimizer(RATE * factor), slice(2)), (make_optimizer(RATE), slice(2, 4))]

    def ours(self, seed):
        batches = self.sampler.epoch(np.random.default_rng(seed))
        return self.step.run_epoch(self.sampler, self.source, batches, "")

    def theirs(self, seed, l2=0.0):
        batches, total = self.sampler.epoch(np.random.default_rng(seed)), 0
        for first in range(0, len(batches), self.config.accumulate):
            together = (examples(one, self.records) for one in batches[first:][: self.config.accumulate])
            x, labels = map(np.concatenate, zip(*together, strict=True))
            now = [one.numpy() for one in self.expected]
            loss, (at_kernel, *others) = loss_and_gradients(now, x, labels, np.full(len(x), 1 / len(x)))
            total += (loss + l2 * (now[0] ** 2).sum()) * len(x)
            gradients = [keras.ops.array(one, "float32") for one in (at_kernel + 2 * l2 * now[0], *others)]
            for optimizer, own in self.optimizers:
                optimizer.apply(gradients[own], self.expected[own])
        return total / len(self.sampler.rows)

    def assert_alike(self, tolerance=2e-5, l2=0.0):
        for seed in range(EPOCHS):
            assert self.ours(seed) == pytest.approx(self.theirs(seed, l2), abs=tolerance)
        for start, found, expected in zip(START, self.step.optimizer.trained, self.expected, strict=True):
            assert np.abs(expected.numpy() - start).max() > 5 * tolerance
            np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=tolerance)


WITH_MOMENTUM = partial(SGD, momentum=0.9)
OWN_OPTIMIZERS = {
    "momentum": (WITH_MOMENTUM, {}),
    "nadam": (Nadam, {}),
    "adamw": (partial(AdamW, weight_decay=1.0), {"cpu_replicas": 2, "backbone_rate": 0.25}),
    "clipnorm": (partial(WITH_MOMENTUM, clipnorm=0.1), {"cpu_replicas": 2}),
    "global_clipnorm": (partial(WITH_MOMENTUM, global_clipnorm=0.2), {"cpu_replicas": 2, "accumulate": 2}),
    "accumulate": (Nadam, {"accumulate": 2}),
    "backbone_rate": (WITH_MOMENTUM, {"backbone_rate": 0.25}),
    "everything": (Nadam, {"cpu_replicas": 2, "accumulate": 2, "backbone_rate": 0.25, "xla": True}),
}


@pytest.mark.parametrize("case", OWN_OPTIMIZERS)
def test_a_users_optimiser_moves_the_weights_as_its_own_apply_does_in_each_fold(records, case):
    make_optimizer, settings = OWN_OPTIMIZERS[case]
    both = BothWays(records, make_optimizer, **settings)
    both.assert_alike()
    both.reset(make_optimizer)  # The next fold reuses the step, and must inherit nothing.
    both.assert_alike()


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_overflow_in_float16_leaves_no_trace_in_a_users_optimiser(records, replicas):
    both = BothWays(records, Nadam, precision="mixed_float16", cpu_replicas=replicas)
    both.ours(9), both.theirs(9)
    optimizer = both.step.optimizer
    watched = [*optimizer.trained, *(one for name, one in optimizer.state().items() if "custom" in name)]
    before = [one.numpy() for one in watched]
    optimizer.loss_scale.assign(2.0**60)
    assert np.isfinite(both.ours(0)) and optimizer.loss_scale.numpy() == 2.0**55
    assert len(before) > 12 and all(map(np.array_equal, before, (one.numpy() for one in watched)))
    optimizer.loss_scale.assign(2.0**10)
    both.assert_alike(tolerance=3e-3)


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("settings", [{}, {"cpu_replicas": 2, "accumulate": 2, "xla": True}], ids=["", "all"])
def test_a_weights_regulariser_and_constraint_act_in_the_step(records, is_own, settings):
    most = keras.constraints.MaxNorm(1.0)
    layer = {"kernel_regularizer": keras.regularizers.L2(0.05), "kernel_constraint": most}
    both = BothWays(records, WITH_MOMENTUM if is_own else keras.optimizers.Adam, is_own, layer, **settings)
    both.expected[0].constraint = most
    assert np.linalg.norm(START[0], axis=0).max() > 1.5
    both.assert_alike(l2=0.05)


def test_a_constraint_holds_where_backbone_rate_scales_a_users_optimisers_step(records):
    layer = {"kernel_constraint": keras.constraints.MaxNorm(0.5)}
    both = BothWays(records, WITH_MOMENTUM, layer=layer, backbone_rate=0.1)
    both.ours(0)
    assert np.linalg.norm(both.step.optimizer.trained[0].numpy(), axis=0).max() < 0.5 + 1e-6
