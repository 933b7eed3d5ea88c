"""What an import found that matters only once the model is trained. A tape keeps it, and ``backward()`` warns of it."""

from collections.abc import Sequence

from tapegraph.opcodes.tape_data import TapeData

_METADATA_KEY = "training_notes"


def set_training_notes(data: TapeData, notes: Sequence[str]) -> None:
    if notes:
        data.metadata[_METADATA_KEY] = list(notes)


def training_notes(data: TapeData) -> list[str]:
    """A file may hold anything here, and only lines of plain text are fit to show."""
    stored = data.metadata.get(_METADATA_KEY)
    return [note for note in stored if isinstance(note, str) and note.isprintable()] if isinstance(stored, list) else []
