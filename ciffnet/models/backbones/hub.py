"""The files of a pretrained backbone, from Hugging Face or a folder."""

from pathlib import Path

from tfrecords_tools._support.errors import InputError

_ON_THE_HUB = "hf://"


def revision_of(place: str) -> str:
    """Find out which version of a model a download gives now.

    Args:
        place: `hf://OWNER/NAME`, or a folder.

    Returns:
        The hub's commit, or "" for anything that is not on the hub.
    """
    # The hub's cache keeps each commit's files in a folder that is named after it.
    return file(place, "config.json").parent.name if place.startswith(_ON_THE_HUB) else ""


def file(place: str, name: str, revision: str = "") -> Path:
    """Find one of a model's files, and download it if need be.

    Args:
        place: `hf://OWNER/NAME`, or a folder.
        name: The file's name.
        revision: The hub's commit. By default it is the latest.

    Returns:
        Its path.
    """
    if not place.startswith(_ON_THE_HUB):
        return Path(place, name)
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(place.removeprefix(_ON_THE_HUB), name, revision=revision or None))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        # The hub's client reports some refusals as a file that is not in its cache, as if it were offline.
        refusal = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if not isinstance(refusal, errors.HfHubHTTPError | errors.HFValidationError):
            raise  # The hub could not be reached.
        reason = " ".join(str(refusal).split())[:600]
        raise InputError(f"Hugging Face does not give {name} of {place}: {reason}") from None
