"""The peer: `python peer_worker.py train|predict MODEL SIZE BATCH PRECISION`.

It is timm's model under `torch.compile(mode="reduce-overhead")`, which replays CUDA graphs, with
channels-last, autocast and fused Adam. Its one batch is on the device already. It imports nothing of ours.
For each line on its input it takes that many steps, and then prints one line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

# The type checker need not find these optional packages.
torch, timm = import_module("torch"), import_module("timm")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP_STEPS = 4  # CUDA graphs are recorded only after the first steps.


def make_step(training: bool, name: str, size: int, batch: int, precision: str) -> Callable[[], Any]:
    layout = torch.channels_last
    model = timm.create_model(name, pretrained=False, num_classes=1, drop_path_rate=0.2)
    model = model.to(DEVICE, memory_format=layout).train(training)
    compiled = torch.compile(model, mode="reduce-overhead")
    images = torch.randn(batch, 3, size, size, device=DEVICE).contiguous(memory_format=layout)
    labels = torch.zeros(batch, 1, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "mixed_float16")

    def logits() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        half = torch.float16 if precision == "mixed_float16" else torch.bfloat16
        with torch.autocast(DEVICE, half, enabled=precision != "float32"):
            return compiled(images).float()

    def train() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    def predict() -> Any:
        with torch.inference_mode():
            return logits().sigmoid().sum()

    return train if training else predict


def serve(job: str, name: str, size: str, batch: str, precision: str) -> None:
    torch.backends.cudnn.benchmark = True
    step = make_step(job == "train", name, int(size), int(batch), precision)

    def take(steps: int) -> None:
        for _ in range(steps):
            last = step()
        last.item()  # The only wait for the device.

    started = time.perf_counter()
    take(WARM_UP_STEPS)
    facts = {"device": DEVICE, "start_seconds": time.perf_counter() - started}
    facts |= {"torch": torch.__version__, "timm": timm.__version__}
    for line in sys.stdin:
        take(int(line))
        peak = torch.cuda.max_memory_reserved() / 1e9 if DEVICE == "cuda" else None
        print(json.dumps(facts | {"peak_gb": peak}), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
