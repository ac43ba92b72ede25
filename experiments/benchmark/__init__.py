"""Our speed against what a competent user would write, as ratios from one run. See docs/performance.md."""
