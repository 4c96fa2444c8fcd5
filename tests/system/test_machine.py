"""This machine's own names."""

import socket

from mlxserve.system import machine


def test_a_mac_goes_by_its_bonjour_name_and_no_neighbours(tmp_path, monkeypatch):
    (tmp_path / "scutil").write_text("#!/bin/sh\necho Adas-MacBook\n")
    (tmp_path / "scutil").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: "DHCP-7.office.example")
    machine._bonjour_name.cache_clear()
    own = ["adas-macbook.local", "dhcp-7", "dhcp-7.local", "dhcp-7.office.example"]
    assert list(filter(machine.is_own_name, [*own, "other.local", "office.example"])) == own
