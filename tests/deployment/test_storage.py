import sqlite3

import pytest

from hushfed import RunError
from hushfed.deployment.protocol import storage


def test_a_full_disk_is_told_from_a_damaged_file(tmp_path, monkeypatch):
    (damaged := tmp_path / "damaged.sqlite").write_text("no database" * 100)
    with pytest.raises(RunError, match="Restore it from a copy"):
        storage.open_database(damaged, "clients (name)")

    full = sqlite3.connect(file := tmp_path / "new.sqlite", isolation_level=None)
    full.execute("PRAGMA max_page_count = 1")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Free some space"):
        patch.setattr(storage, "connect", lambda *_, **__: full)
        storage.open_database(file, "clients (name)")
    storage.open_database(file, "clients (name)").close()
