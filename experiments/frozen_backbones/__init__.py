"""Choosing which frozen backbones stand side by side, with an estimate that the choice does not flatter."""
