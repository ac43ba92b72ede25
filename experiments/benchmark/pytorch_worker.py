"""The PyTorch baseline: `python pytorch_worker.py train|predict MODEL SIZE BATCH IMAGES CORES`.

It imports nothing of ours, so any interpreter with torch and timm can run it. For each line on its input it
works through at least IMAGES images that are already in memory, and prints one line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from itertools import product

# The type checker need not find these optional packages.
torch, timm = import_module("torch"), import_module("timm")

PREDICTION_BATCHES = (1, 2, 4, 8, 16)  # Small batches keep the activations in the CPU's caches.


def make_step(training: bool, name: str, size: int, largest: int) -> Callable[[int], object]:
    """A function that trains on, or scores, a given number of images."""
    model = timm.create_model(name, pretrained=False, num_classes=1, drop_path_rate=0.2)
    model = model.to(memory_format=torch.channels_last).train(training)
    images = torch.randn(largest, 3, size, size).contiguous(memory_format=torch.channels_last)
    labels, optimizer = torch.zeros(largest, 1), torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def train(batch: int) -> object:
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(model(images[:batch]), labels[:batch])
        loss.backward()
        optimizer.step()
        return loss.item()

    def predict(batch: int) -> object:
        with torch.inference_mode():
            return model(images[:batch]).sigmoid().tolist()

    return train if training else predict


def serve(job: str, name: str, size: int, batch: int, images: int, cores: int) -> None:
    # TensorFlow flushes denormal numbers too. Random weights can give them, and they are slow.
    torch.set_flush_denormal(True)
    batches = {batch} if job == "train" else {batch, *PREDICTION_BATCHES}
    step = make_step(job == "train", name, size, max(batches))

    def rate(choice: tuple[int, int]) -> float:
        """Images per second with that many threads and that batch size, after one untimed step."""
        torch.set_num_threads(choice[0])
        step(choice[1])
        started, steps = time.perf_counter(), max(batch // choice[1], 1)
        for _ in range(steps):
            step(choice[1])
        return steps * choice[1] / (time.perf_counter() - started)

    choices = sorted(product({min(torch.get_num_threads(), cores), cores}, batches))
    threads, best = max(choices, key=rate) if len(choices) > 1 else choices[0]
    torch.set_num_threads(threads)
    steps = -(-images // best)
    turn = {"images": steps * best, "batch": best, "threads": threads, "model": name}
    for _ in sys.stdin:
        for _ in range(steps):
            step(best)
        print(json.dumps(turn | {"torch": torch.__version__, "timm": timm.__version__}), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
