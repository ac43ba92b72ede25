import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np

from ciffnet import api
from ciffnet.runs.folder import Run


@contextmanager
def workers(records, run):
    with ExitStack() as stack:
        ports = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)
        ]
    command = [sys.executable, "-m", "ciffnet.train", "--records", records, "--run", run, "--fold", "0"]
    command += ["--backbone", "tiny", "--epochs", "2,6,2", "--set", "width=8", "--set", "monitor=fold"]
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    processes = [
        subprocess.Popen(
            command,
            env=os.environ
            | {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}})},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for n in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stderr.close()


def test_two_workers_agree_score_each_image_once_and_resume(cohort, tmp_path):
    records, path = cohort / "records", tmp_path / "run"
    with workers(records, path) as (chief, other):
        said = ""
        while "phase 2 epoch 2/" not in said:
            assert (line := chief.stderr.readline()), said
            said += line
        other.kill()
        log = chief.communicate(timeout=180)[1]
        assert chief.returncode == 1 and "Lost a worker" in log and "Traceback" not in log
    with workers(records, path) as processes:
        logs = [process.communicate(timeout=300)[1] for process in processes]
        assert [process.returncode for process in processes] == [0, 0], logs
    run = Run(path)
    for log in logs:
        assert "MultiWorkerMirroredStrategy with 2" in log
        assert "phase 2: resuming after epoch" in log
        assert re.findall(r"phase (\d) is done: held-out AUC ([\d.]*\d)", log) == [
            (str(n), f"{run.summary(0, n)['auc']:.2f}") for n in (2, 3)
        ]
    held_out = run.images.query("fold == 0")["image_name"]
    assert all(run.predictions(n)["image_name"].tolist() == held_out.tolist() for n in (1, 2, 3))
    alone = api.predict(path, records=records).set_index("image_name")["target"]
    np.testing.assert_allclose(run.predictions(3)["target"], alone[held_out], atol=1e-5)
