"""The patient page says what `predict --details` and `evaluate` do."""

import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ciffnet import api
from ciffnet.evaluation.run_scores import Attention
from ciffnet.reporting import patient
from ciffnet.reporting.patient import percent
from tests.evaluation.making import FIXTURES
from tests.making import odd_vectors

STORED = FIXTURES / "v1"


def text_of(html):
    return " ".join(re.sub("<[^>]+>", "", html).split())


def test_all_lesions_stand_in_order_of_risk_with_the_flags_accuracy_and_contexts_effect(study, tmp_path):
    run, page = study / "runs/seed0", tmp_path / "patient.html"
    options = {"records": study / "records", "details": True, "prevalence": 0.02}
    details = api.predict(run, **options, report=page, patient="7")
    alone = api.predict(run, **options, context=0).set_index("image_name")["risk"]
    own = details[details["patient_id"] == "7"].sort_values("target", ascending=False)
    html = page.read_text(encoding="utf-8")
    cards = [text_of(card) for card in re.findall(r'<article class="card.*?</article>', html, re.S)]
    assert len(cards) == len(own) and sum(" from " in card for card in cards)
    for card, lesion in zip(cards, own.itertuples(), strict=True):
        flag = " flagged" if lesion.flagged else ""
        assert card.startswith(f"risk {percent(lesion.risk)}{flag} {lesion.rank}. {lesion.image_name} ")
        if " from " in card:
            way = "raised" if lesion.risk > alone[lesion.image_name] else "lowered"
            assert f"{way} from {percent(alone[lesion.image_name])}" in card

    calls, text = api.evaluate(run)["at_sensitivity"], text_of(html)
    assert f"flags caught {100 * calls['sensitivity']:.0f} in 100" in text
    assert f"other lesions, {100 * calls['specificity']:.0f} in 100" in text
    # Of 1,000 lesions, 20 are melanomas.
    flagged = 20 * calls["sensitivity"] + 980 * (1 - calls["specificity"])
    assert f"1 flagged lesion in {flagged / (20 * calls['sensitivity']):.0f} is a melanoma" in text
    assert f"{own['flagged'].sum()} of {len(own)} lesions" in text and "Research software" in text


def test_no_accuracy_is_claimed_for_flags_where_the_scores_only_tell_the_folds_apart(tmp_path):
    table, _ = odd_vectors(60, 4)
    table["fold"] = (table["patient_id"] % 2).astype(int)
    table.loc[(table["fold"] == 1) & (table.index % 2 == 0), "target"] = 0  # The folds' prevalences differ.
    noise = np.random.default_rng(0).normal(size=(len(table), 200))
    api.prepare(features=noise, table=table, out=tmp_path / "records")
    run = api.train(tmp_path / "records", tmp_path / "run", phase=1).path
    by_fold = pd.read_csv(run / "oof.csv").groupby("fold")["score"]
    assert by_fold.max().min() < by_fold.min().max()

    assert any("more between folds" in note for note in api.evaluate(run, resamples=100)["notes"])
    api.predict(run, records=tmp_path / "records", report=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Do not rely on these flags" in page and "flags caught" not in page


@pytest.mark.parametrize(
    ("risk", "words"), [(0.0004, "under 0.1%"), (0.0214, "2.1%"), (0.0999, "10%"), (0.999, "over 99%")]
)
def test_a_risk_claims_neither_certainty_nor_many_digits(risk, words):
    assert percent(risk) == words


def test_one_patient_is_named_in_plain_words(tmp_path):
    page, table = tmp_path / "patient.html", pd.DataFrame({"image_name": ["a", "b"], "patient_id": "patient"})
    for shade, name in enumerate(table["image_name"]):
        Image.new("RGB", (32, 32), (200 * shade, 90, 60)).save(tmp_path / f"{name}.png")
    api.predict(STORED / "run", images=tmp_path, table=table, report=page)
    assert (
        "<h1>Lesions of one patient" in page.read_text() and "patient patient" not in page.read_text().lower()
    )


def test_siblings_have_no_weights_where_the_fusion_gives_none(study, tmp_path, monkeypatch):
    monkeypatch.setattr(patient, "Attention", lambda siblings, weights: Attention(siblings, weights * np.nan))
    api.predict(study / "runs/seed0", records=study / "records", report=tmp_path / "page.html", patient="7")
    changes = text_of((tmp_path / "page.html").read_text(encoding="utf-8").split("What context changed")[1])
    assert len(set(re.findall(r"SYNTHETIC_\d+", changes))) > 3
    assert "attention" not in changes and not re.search(r"\bnan\b", changes)
