"""A sandbox server that forks running sandboxes into copies that share memory."""
