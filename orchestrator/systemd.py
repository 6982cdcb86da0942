"""The unit that keeps a peer's daemon running on its host."""

from pathlib import Path

_UNIT = """\
# With rwpeer installed in /opt/rwpeer, and this folder at /var/lib/rwpeer/{name}:
#   useradd --system --home-dir /var/lib/rwpeer rwpeer
#   cp rwpeer-{name}.service /etc/systemd/system/ && systemctl enable --now rwpeer-{name}

[Unit]
Description=rwpeer {name}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
ExecStart=/usr/bin/env rwpeer serve %S/rwpeer/{name}
Environment=PATH=/opt/rwpeer/bin:/usr/local/bin:/usr/bin XDG_CACHE_HOME=%C/rwpeer
User=rwpeer
# These make the two folders that user's, and the only ones that it can write.
StateDirectory=rwpeer/{name}
StateDirectoryMode=0700
CacheDirectory=rwpeer
ProtectSystem=strict
PrivateTmp=yes
NoNewPrivileges=yes
Restart=always
RestartSec=5
# The daemon gets the signal first, to hand on the model.
KillMode=mixed
TimeoutStopSec=15

[Install]
WantedBy=multi-user.target
"""


def write_unit(folder: Path, name: str) -> None:
    (folder / f"rwpeer-{name}.service").write_text(_UNIT.format(name=name))
