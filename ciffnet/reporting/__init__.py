"""Renders the figures of `evaluation`: in the terminal, as HTML pages, and as a paper's files."""
