"""Records with neither images nor features, whose lesions are known by their kept columns alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ciffnet.config import Config
from ciffnet.data.sources.vectors import Vectors, feature_defaults, refuse_image_settings
from tfrecords_tools._support.errors import InputError
from tfrecords_tools.kept import matching
from tfrecords_tools.records import Records


class TableOnly(Vectors):
    """Every lesion has the one feature 0, which its columns follow as they follow any other's features."""

    @staticmethod
    def reads(records: Records) -> bool:
        return records.manifest.is_table_only

    @staticmethod
    def vectors_of(records: Records) -> np.ndarray:
        return np.zeros((len(records), 1), np.float32)

    @staticmethod
    def configure(records: Records, base: Config | None, settings: Mapping[str, Any]) -> Config:
        kept = records.manifest.kept
        inputs = Config().updated(settings).inputs or tuple(kept)
        count = len({name for wanted in inputs for name in matching(wanted, kept)})
        config = (base or feature_defaults(len(records), count).updated({"inputs": inputs})).updated(settings)
        refuse_image_settings(config, records)
        if not config.inputs:
            raise InputError(f"{records.path} holds only columns, so the setting inputs needs at least one.")
        return config
