"""The speed of the default recipe (B3, 384 px, batches of 32) on this machine's accelerator.

It needs no network, data or KerasHub, and under JAX no TensorFlow. Its rows:

- `agreement`: the loss and gradient of one step against the CPU's. If they differ, the command fails.
- `phase1`, `predict`: input included, beside timm's model under `torch.compile(mode="reduce-overhead")`, with
  channels-last, autocast and fused Adam, which has no input to wait for.
- `phase2`, `phase3`: the later phases.
- `shared`: phase 3 with a shared extractor, beside phase 1. Under JAX, run `phase1` first, so that only one
  step is left to compile.

A timed row gives images a second, the peak memory, the time to compile, and the share of time that the device
waits. That share compares the step with its input to the same step on a batch that is on the device already.
"""
