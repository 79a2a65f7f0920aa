"""`uninstall`: finding what we have put on this machine, and removing it."""
