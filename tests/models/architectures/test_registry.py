"""An architecture is one file: this one defines a toy, and takes it through every command."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ciffnet.data.sampling.shuffled import single_images
from ciffnet.models.stage import Stage
from keras import layers

from ciffnet import api
from ciffnet.data import sampling
from ciffnet.models import architectures
from ciffnet.models.network import Network
from tfrecords_tools.records import Records


def add_probe(network):
    """Its layers have no names, and its vectors are narrower than the backbone's map."""
    maps, vectors = keras.Input(network.spec.map_shape), keras.Input((5,))
    network.parts["neck"] = keras.Model(maps, layers.Dense(5)(layers.GlobalMaxPooling2D()(maps)))
    logit = layers.Dense(1)(layers.Dropout(0.2)(layers.Dense(3)(vectors)))
    network.parts["classifier"] = keras.Model(vectors, layers.Reshape(())(logit))


class ProbeThenTune(Network):
    @staticmethod
    def stages_for(config):
        return [
            Stage("images", ("neck", "classifier"), epochs=1, learning_rate=1e-2, build=add_probe),
            Stage("images", ("backbone", "neck", "classifier"), epochs=2, learning_rate=1e-3),
        ]


def test_a_registered_toy_trains_resumes_predicts_evaluates_and_exports(cohort, tmp_path, monkeypatch):
    monkeypatch.setitem(architectures.REGISTRY, "toy", ProbeThenTune)
    records, recipe = Records(cohort / "records"), {"architecture": "toy", "backbone": "tiny", "fold": 0}
    unbroken = api.train(records.path, tmp_path / "unbroken", controls=True, **recipe)
    assert unbroken.config.epochs == (1, 2) and not unbroken.control.exists()
    api.train(records.path, tmp_path / "run", epochs=(1, 1), **recipe)
    run = api.train(run=tmp_path / "run", epochs=(1, 2), fold=0)
    held_out = run.predictions(2).set_index("image_name")["target"]
    np.testing.assert_allclose(held_out, unbroken.predictions(2)["target"], atol=1e-6)
    assert np.abs(held_out.to_numpy() - run.predictions(1)["target"]).max() > 1e-3

    scores = api.predict(run.path, records=records.path).set_index("image_name")["target"]
    np.testing.assert_allclose(scores[held_out.index], held_out, atol=1e-5)
    result = api.evaluate(run.path, resamples=100)
    assert (result["phase"], result["verdict"]["answer"]) == (2, "untested")
    serve = tf.saved_model.load(api.export(run.path, tmp_path / "model")).signatures["serving_default"]
    served = serve(images=tf.io.decode_jpeg(records.jpeg(0))[None])["probability"]
    np.testing.assert_allclose(served, scores[records.rows["image_name"][0]], atol=1e-5)
    with pytest.raises(api.InputError, match="--phase must be 1, 2 or all"):
        api.train(run=run.path, phase=3)


class OnePerPatient(sampling.Sampler):
    """Each epoch takes one random image of each patient."""

    drawn = []

    @property
    def roles(self):
        return {"primary": self.config.batch_size}

    def draw(self, rng):
        rows = self.table.iloc[rng.permutation(self.rows)].drop_duplicates("patient").index.to_numpy()
        self.drawn.append(rows)
        return single_images(rows, self.labels, self.config, rng)


class ProbeOnPatients(Network):
    @staticmethod
    def stages_for(config):
        return [
            Stage("one per patient", ("neck", "classifier"), epochs=2, learning_rate=1e-2, build=add_probe)
        ]


def test_a_registered_kind_of_batch_is_what_its_stage_trains_on(cohort, tmp_path, monkeypatch):
    monkeypatch.setitem(sampling.REGISTRY, "one per patient", OnePerPatient)
    monkeypatch.setitem(architectures.REGISTRY, "toy", ProbeOnPatients)
    recipe = {"architecture": "toy", "backbone": "tiny", "fold": 0, "batch_size": 5}
    run = api.train(cohort / "records", tmp_path / "run", **recipe)
    patients = run.images.query("fold != 0")["patient_id"].unique()
    assert [sorted(run.images["patient_id"][rows]) for rows in OnePerPatient.drawn] == [sorted(patients)] * 2
    assert np.load(run.checkpoint(0, 1))["optimizer/iterations"] == 2 * -(-len(patients) // 5)
    assert len(run.predictions(1)) == (run.images["fold"] == 0).sum()


def test_a_misspelt_part_is_refused(cohort, tmp_path, monkeypatch):
    class Misspelt(Network):
        @staticmethod
        def stages_for(config):
            return [Stage("images", ("neck", "clasifier"), epochs=1, learning_rate=1e-2, build=add_probe)]

    monkeypatch.setitem(architectures.REGISTRY, "toy", Misspelt)
    with pytest.raises(api.InputError, match="trains clasifier, but .* backbone, neck, classifier"):
        api.train(cohort / "records", tmp_path / "run", architecture="toy", backbone="tiny", fold=0)
