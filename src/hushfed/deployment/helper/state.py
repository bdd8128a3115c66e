"""The helper's key and its record of each run, in one file so that neither outlives the other."""

import os
from pathlib import Path
from threading import Lock

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from hushfed.deployment.protocol.storage import open_database
from hushfed.runs.database import transaction
from hushfed.secagg.helper import BadSeeds, Batch, Helper, Masks, Progress

TABLES = (
    "secrets (key BLOB NOT NULL, token BLOB NOT NULL)",
    "runs (run BLOB PRIMARY KEY, terms BLOB NOT NULL)",
    "stages (run BLOB, stage INTEGER, answered INTEGER, batch BLOB, answer BLOB, buffers BLOB, "
    "PRIMARY KEY (run, stage))",
)


class HelperState:
    def __init__(self, folder: Path) -> None:
        self._database, self._lock = open_database(folder / "helper.sqlite", *TABLES), Lock()
        self._database.execute(
            "INSERT INTO secrets SELECT ?, ? WHERE NOT EXISTS (SELECT 1 FROM secrets)",
            (X25519PrivateKey.generate().private_bytes_raw(), os.urandom(32)),
        )
        key, token = self._database.execute("SELECT key, token FROM secrets").fetchone()
        self._helper = Helper(X25519PrivateKey.from_private_bytes(key))
        self.key, self.token = self._helper.key.public_key().public_bytes_raw(), bytes(token)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def answer(self, batch: Batch) -> Masks | BadSeeds:
        """The terms, the answer and the noise's buffers are on disk before it returns."""
        database, terms, stage = self._database, batch.round.terms, batch.round.stage
        with self._lock, transaction(database):
            database.execute(
                "INSERT OR IGNORE INTO runs VALUES (?, ?)", (terms.run, terms.to_bytes())
            )
            (pinned,) = database.execute(
                "SELECT terms FROM runs WHERE run = ?", (terms.run,)
            ).fetchone()
            stored = database.execute(
                "SELECT answered, batch, answer, buffers FROM stages WHERE run = ? AND stage = ?",
                (terms.run, stage),
            ).fetchone()
            before = Progress(*stored or ())
            reply, after = self._helper.answer(batch, pinned, before)
            if after is not before:
                database.execute(
                    "REPLACE INTO stages VALUES (?, ?, ?, ?, ?, ?)", (terms.run, stage, *after)
                )
        return reply
