"""What a client does without training, and so without torch: withdraw, or name itself."""

import os
from contextlib import closing
from pathlib import Path

from hushfed.deployment import wire
from hushfed.deployment.diary import FINISHED, WITHDRAWN, Diary
from hushfed.deployment.invitation import Invitation, read_invitation
from hushfed.deployment.link import Link
from hushfed.deployment.peers import identity_line
from hushfed.errors import InputError, RunError

File = str | os.PathLike[str]
PATIENCE = 180.0
AFTER_WITHDRAWAL = (
    "This client sends nothing more. That does not undo what it has sent: its updates stay in the "
    "model and in every model trained from it, and their ε stays spent. The coordinator keeps its "
    "name, unit and number, so that its past rounds still count if it is invited again."
)


def withdraw(invitation: File, *, state: File | None = None, patience: float = PATIENCE) -> str:
    """End a client's part in a run, also while it runs. Says what that does and does not undo."""
    invite, diary = opened(invitation, state)
    with closing(Link(invite, diary.credential, patience, lambda _: None)) as link:
        if diary.pinned is None:
            raise InputError(f"No run was joined from {diary.folder}. Give the client's --state.")
        diary.mark(WITHDRAWN)  # First, so that it holds whatever the coordinator does.
        try:
            if not diary.has(FINISHED):
                link.send(wire.Withdraw())
        except RunError as error:
            return f"{AFTER_WITHDRAWAL} It has not confirmed this. {error}"
    return AFTER_WITHDRAWAL


def identity(invitation: File, state: File | None) -> str:
    invite, diary = opened(invitation, state)
    return identity_line(diary.identity, invite.client)


def opened(invitation: File, state: File | None) -> tuple[Invitation, Diary]:
    invite = read_invitation(Path(invitation))
    return invite, Diary(Path(state or f"{os.fspath(invitation)}.state"), invite)
