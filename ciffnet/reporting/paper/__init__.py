"""`evaluate --out`: a paper's tables, figures and provenance."""
