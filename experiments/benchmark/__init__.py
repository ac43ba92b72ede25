"""Our speed against what a competent user would write, as ratios from one run. docs/results.md has them.

Each row runs in its own process, with random weights and generated images. After one untimed turn each, ours
and the baselines take turns in rotation. On a shared machine, three turns can be 30% off, and one 100%.

- PyTorch runs timm's model on batches that are in memory: eager, float32 and channels-last, with fused Adam,
  the same stochastic depth, denormals flushed, the allocator tuned and its best number of threads. It
  predicts in inference mode at its best batch size. Ours also pays for decoding and for MKSA. It needs the
  `pytorch` extra, here or in the environment that `--pytorch` names.
- The Keras baselines use tf.data, graph mode and prefetching, and share our allocator's settings.
- The paper's literal form encodes 1 + 10 images for each lesion. No competent user would write it so: it only
  shows what sharing the passes saves. Its batch does not fit, so it accumulates gradients over 4 lesions.
- Our training steps all have one shape, so each counts as the mean step of a whole epoch's plan.
- `prepare` takes JPEGs of 6000×4000 to 384 px, against OpenCV's reduced-size read, area resize and encode.
  Ours uses a bicubic filter and takes checksums, and spends three quarters of its time decoding.
- `one_patient` and `first_batch` are our time over the baseline's, so lower is better. With `submission`,
  they time whole commands, and run only when named.
- The memory rows run only when named. Their speed is over that of the plain step on a batch that fits.

On a CPU, phase 1 gains from fused BatchNorm, faster forms of some convolutions, oneDNN, and keeping the
allocator's large buffers. Frozen BatchNorm is folded into its convolution.
"""
