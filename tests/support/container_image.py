"""A container image, made with no engine and no registry."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile

from tests.support.stores import TOOLS, installed

PAUSE = ["/bin/busybox", "sleep", "2147483647"]


def busybox_image(name):
    """As `docker save` would write it. Its default command is the pods' pause."""
    [busybox] = installed(TOOLS, "containerd/**/bin/busybox")
    programs = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
    modes = {"bin": 0o755, "etc": 0o755, "root": 0o700, "tmp": 0o1777}
    entries = [{"name": path, "type": tarfile.DIRTYPE, "mode": mode} for path, mode in modes.items()]
    entries += [
        {"name": f"bin/{p}", "type": tarfile.SYMTYPE, "linkname": "busybox"} for p in sorted(programs)
    ]
    files = {"bin/busybox": busybox.read_bytes(), "etc/passwd": b"root:x:0:0:root:/root:/bin/sh\n"}
    layer = _tar(files, entries)
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Env": ["PATH=/usr/bin:/bin"], "Cmd": PAUSE},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    descriptions = {
        "config.json": json.dumps(config).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    return _tar({"layer.tar": layer, **descriptions})


def _tar(files, entries=()):
    """`entries` are the attributes of members that have no content."""
    members = [(entry, b"") for entry in entries]
    members += [({"name": name, "size": len(data), "mode": 0o755}, data) for name, data in files.items()]
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for attributes, data in members:
            archive.addfile(_tar_member(**attributes), io.BytesIO(data))
    return buffer.getvalue()


def _tar_member(**attributes):
    member = tarfile.TarInfo()
    for name, value in attributes.items():
        setattr(member, name, value)
    return member
