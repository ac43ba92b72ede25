"""Our speed against a competent plain-Keras version, as ratios from one run. See docs/performance.md."""
