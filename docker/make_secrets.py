"""Draws the secrets of the compose services on the first start, and keeps them on later ones."""

import base64
import json
import os
import secrets
import sys
from pathlib import Path


def keep(file: Path, content: str) -> str:
    if not file.exists():
        draft = file.with_suffix(".draft")
        draft.write_text(content)
        draft.replace(file)
    return file.read_text()


def main(folder: Path) -> None:
    os.umask(0o077)
    password = keep(folder / "database-password", secrets.token_hex(24))
    keep(folder / "pgpass", f"*:*:*:*:{password}\n")
    keep(folder / "fernet-key", base64.urlsafe_b64encode(secrets.token_bytes(32)).decode())
    keep(folder / "api-key", secrets.token_hex(32))
    keep(folder / "jwt-key", secrets.token_hex(64))
    keep(folder / "logins.json", json.dumps({"admin": secrets.token_hex(12)}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
