"""ISIC files to patient-grouped TFRecords. The supported Python interface is `ciffnet.api`."""
