"""A SavedModel's folder: the graph, its description and its model card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ciffnet.evaluation.calibration import Calibration
from ciffnet.inference.description import describe, model_card
from ciffnet.runs.folder import Run, describe_choice
from tfrecords_tools._support.errors import InputError, listing
from tfrecords_tools._support.files import atomic_write, require_unused, write_json, write_text
from tfrecords_tools._support.messages import logger

DESCRIPTION = "export.json"
CARD = "README.md"
_PARTS = ("saved_model.pb", "variables/variables.index", "variables/variables.data-*", CARD)


def write_folder(run: Run, chosen: Mapping[int, int], calibration: Calibration | None, path: Path) -> None:
    """Write the folder, or repair one that holds the same model and has lost a part."""
    description = describe(run, chosen, calibration)
    stored = _stored_description(path)
    repair = stored == description
    if repair:
        lost = [part for part in _PARTS if not any(file.stat().st_size for file in path.glob(part))]
        if not lost:
            logger.info(f"{path} already holds this model.")
            return
        logger.info(f"{path} has lost {listing(lost)}, so the model is written again.")
    else:
        require_unused(path)
    logger.info(f"Exporting {describe_choice(chosen)}.")
    from ciffnet.inference.saved_model import serving
    from ciffnet.runs.networks import load_networks

    known = run.description.records
    with atomic_write(path, repair=repair) as draft:
        serving.save(load_networks(run, chosen), known.size, known.geometry, calibration, draft)
        write_json(draft / DESCRIPTION, description)
        if not ((path / CARD).is_file() and (path / CARD).stat().st_size):  # Its owner may have added to it.
            write_text(draft / CARD, model_card(run, chosen, description))


def _stored_description(path: Path) -> Any:
    file = path / DESCRIPTION
    try:
        return json.loads(file.read_bytes()) if file.is_file() else None
    except ValueError as error:
        raise InputError(
            f"{file} is damaged: it is not JSON ({error}). Remove {path}, or choose another --out."
        ) from None
