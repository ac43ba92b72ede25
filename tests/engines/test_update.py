"""The arithmetic of training, against NumPy: two dense layers on vectors, whose gradients are written out."""

import keras
import numpy as np
import pytest
from ciffnet.models.stage import Stage
from ciffnet.training.tasks import Task
from scipy.special import expit

from ciffnet import api
from ciffnet.models import architectures
from ciffnet.models.network import Network
from ciffnet.runs import weights
from tests.making import odd_vectors

RNG = np.random.default_rng(0)
START = {
    "neck/hidden/kernel": RNG.normal(size=(4, 3)),
    "neck/hidden/bias": RNG.normal(size=3),
    "classifier/logit/kernel": RNG.normal(size=(3, 1)),
    "classifier/logit/bias": RNG.normal(size=1),
}
RATE, NECK_FACTOR, EPOCHS = 0.02, 0.25, 3
PLAIN = {"schedule": "plateau", "plateau_patience": 9, "weight_decay": 0.0, "monitor": "train"}


class TwoLayers(Network):
    @staticmethod
    def stages_for(config):
        return [Stage("images", ("neck", "classifier"), 1, RATE, add, rate_factors={"neck": NECK_FACTOR})]


def add(network):
    vectors, hidden = keras.Input((4,)), keras.Input((3,))
    features = keras.layers.Dense(3, "tanh", name="hidden")(vectors)
    network.add("neck", vectors, keras.ops.cast(features, "float32"))
    network.add("classifier", hidden, keras.layers.Dense(1, dtype="float32", name="logit")(hidden)[:, 0])
    for name, variable in weights.named(network.parts).items():
        variable.assign(START[name])


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder, (table, vectors) = tmp_path_factory.mktemp("vectors"), odd_vectors(12, 4)
    np.savez(folder / "vectors.npz", image_name=table["image_name"].to_numpy(str), features=vectors)
    return api.prepare(features=folder / "vectors.npz", table=table, out=folder / "records", folds=2)


def loss_and_gradients(now, x, labels, shares):
    """Of the cross-entropies' sum, each times its share."""
    hidden = np.tanh(x @ now["neck/hidden/kernel"] + now["neck/hidden/bias"])
    logits = (hidden @ now["classifier/logit/kernel"] + now["classifier/logit/bias"])[:, 0]
    at_logit = (shares * (expit(logits) - labels))[:, None]
    at_hidden = at_logit @ now["classifier/logit/kernel"].T * (1 - hidden**2)
    gradients = x.T @ at_hidden, at_hidden.sum(0), hidden.T @ at_logit, at_logit.sum(0)
    return shares @ (np.logaddexp(0, logits) - labels * logits), dict(zip(START, gradients, strict=True))


def cosine(done, ramp):
    return done / ramp if done < ramp else (1 + np.cos(np.pi * (done - ramp) / (1 - ramp))) / 2


def examples(batch, records):
    """The real inputs and labels. Cross-entropy is linear in the label, so mixup may mix the labels."""
    x, labels = records.vectors[batch["primary"]], records.rows["target"].to_numpy()[batch["primary"]]
    if "mix" in batch:
        own = batch["mix"]
        x = own[:, None] * x + (1 - own[:, None]) * np.roll(x, 1, axis=0)
        labels = own * labels + (1 - own) * np.roll(labels, 1)
    return x[batch["real"] == 1], labels[batch["real"] == 1]


def reference(records, epochs, config):
    """The weights that a run should keep, and each epoch's loss."""
    now, average = dict(START), dict(START)
    momentum, velocity = (dict.fromkeys(START, 0.0) for _ in range(2))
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
            for name, gradient in gradients.items():
                own_rate = rate * (NECK_FACTOR if name.startswith("neck") else 1)
                if name.endswith("kernel"):
                    now[name] = now[name] * (1 - own_rate * config.weight_decay)
                momentum[name] = 0.9 * momentum[name] + 0.1 * gradient
                velocity[name] = 0.999 * velocity[name] + 0.001 * gradient**2
                unbiased = np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
                now[name] = now[name] - own_rate * unbiased * momentum[name] / (
                    np.sqrt(velocity[name]) + 1e-7
                )
                kept = min(config.weight_average, (step - 1) / (step + 9))
                average[name] = kept * average[name] + (1 - kept) * now[name]
    return average, losses


@pytest.fixture
def compare(records, tmp_path, monkeypatch):
    """A function that trains with some settings, and holds the run to the reference."""
    monkeypatch.setitem(architectures.REGISTRY, "two-layers", TwoLayers)
    epochs, draw = [], Task.batches

    def noted(task, rng):
        epochs.append(draw(task, rng))
        return epochs[-1]

    monkeypatch.setattr(Task, "batches", noted)

    def train_and_compare(tolerance=2e-5, **settings):
        chosen = {
            "architecture": "two-layers",
            "epochs": (EPOCHS,),
            "learning_rates": (RATE,),
            "batch_size": 9,
        }
        run = api.train(records.path, tmp_path / "run", fold=0, **PLAIN | chosen | settings)
        expected, losses = reference(records, epochs, run.config)
        found = weights.load(run.phase(0, 1) / "weights.npz")
        assert len(epochs) == EPOCHS and len(epochs[0]) % 4 and not epochs[0][-1]["real"].all()
        for name, start in START.items():
            assert np.abs(expected[name] - start).max() > 5 * tolerance
            np.testing.assert_allclose(found[name], expected[name], atol=tolerance, err_msg=name)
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
