"""Pushes runs unattended: in one sync, as a daemon, or while supervising a trainer."""
