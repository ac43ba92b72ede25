"""The largest inputs that are accepted. docs/inputs.md states them."""

TABLE_BYTES = 1 << 30
WORKBOOK_BYTES = 256 << 20  # Its cells take about ten times as much memory.
SHEET_CELLS = 10_000_000
IMAGE_BYTES = 1 << 30
IMAGE_PIXELS = 150_000_000
LESIONS_PER_PATIENT = 20_000
PATIENT_BYTES = 2_000_000_000  # one protocol buffer holds at most 2 GiB
SMALLEST_SIZE = 16
LARGEST_SIZE = 2048
FEATURE_DIMENSIONS = 65_536
FEATURE_BYTES = 8 << 30
FEATURE_TABLE_BYTES = 256 << 20
