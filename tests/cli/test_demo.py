import re
import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from ciffnet import api
from tests.making import python, without_progress

QUIET = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    done = python("-m", "ciffnet", "demo", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "synthetic" in done.stdout and "$ ciffnet train" in done.stdout
    (folder / "output.txt").write_text(done.stdout + done.stderr)
    return folder / "demo"


def test_the_output_fits_two_screens_and_warns_only_of_the_blurred_image(demo):
    output = (demo.parent / "output.txt").read_text()
    assert len(without_progress(output)) <= 100 and output.count("Warning") == 1
    assert re.search("Warning: 1 of .* images failed the image check.*\n.*TEST_000063: .*blurred", output)
    assert "Patient context helps" in output
    page = (demo / "patient.html").read_text(encoding="utf-8")
    assert "⚠ blurred" in page and "▲ raised" in page


def test_context_gains_a_tenth_and_another_patients_gains_nothing(demo):
    result = api.evaluate(demo / "run", resamples=200)
    aucs = {name: one["auc"] for name, one in result["controls"].items()}
    assert aucs["model"] - aucs["phase_1"] >= 0.10 and aucs["swapped"] - aucs["phase_1"] < 0.04
    assert result["verdict"]["answer"] == "helps" and aucs["MIL-RL"] > 0.6 and aucs["DC-SMIL"] > 0.6
    assert pd.read_csv(demo / "submission.csv")["image_name"].equals(
        pd.read_csv(demo / "test/table.csv")["image_name"]
    )
    assert (demo / "saved_model/saved_model.pb").exists()
    assert "skin_tone" in set(pd.read_csv(demo / "paper/subgroups.csv")["column"])


@pytest.mark.parametrize("width", [1280, 360])
def test_the_pages_load_in_a_browser_by_themselves(demo, width):
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET.split())]
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.set_viewport_size({"width": width, "height": 800})
        events = []
        page.on(
            "request",
            lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url),
        )
        page.on("console", lambda message: events.append(message.text))
        for name in ("patient.html", "report.html"):
            page.goto((demo / name).as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            lesions = page.eval_on_selector_all(
                ".lesion", "all => all.map(e => getComputedStyle(e).backgroundImage)"
            )
            assert len(lesions) > 10 and all("data:image/jpeg" in image for image in lesions)
        assert page.eval_on_selector_all("img", "all => all.filter(e => e.naturalWidth).length") == 10
        assert page.inner_text(".verdict").startswith("Patient context helps") and not events
