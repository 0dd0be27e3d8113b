import re

import pytest
from e2b import Template


class Builds:
    """Builds under one name, which is deleted after the test."""

    def __init__(self, name):
        self.name, self.log = name, []

    def __call__(self, template, tag=None, **options):
        self.log = []
        name = f"{self.name}:{tag}" if tag else self.name
        return Template.build(template, name, on_build_logs=self._note, **options)

    def _note(self, entry):
        self.log.append(entry.message)

    @property
    def cached(self):
        """The numbers of the steps that the last build reused."""
        return [int(found[1]) for line in self.log if (found := re.match(r"CACHED \[(\d+)", line))]


@pytest.fixture
def build(server, request, monkeypatch):
    monkeypatch.setattr(Template, "_logs_refresh_frequency", 0.02)
    builds = Builds(re.sub(r"\W", "-", request.node.name.lower()))
    yield builds
    Template.delete(builds.name)
