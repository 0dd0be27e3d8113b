"""The usual package tools, unconfigured but for the address of a private mirror with its own CA."""

import pytest
from e2b import ALL_TRAFFIC

from tests.network.internet import sh

FILES = "https://mirror.corp.test/files"
# Each makes what the mirror serves, and then installs it in the sandbox and runs it.
TOOLS = {
    "npm": (
        f"""mkdir package; echo 'console.log("hello")' > package/index.js
        echo '{{"name": "greeting", "version": "1.0.0"}}' > package/package.json
        tar czf greeting.tgz package
        echo '{{"name": "greeting", "dist-tags": {{"latest": "1.0.0"}}, "versions": {{"1.0.0": {{
            "name": "greeting", "version": "1.0.0", "dist": {{"tarball": "{FILES}/greeting.tgz"}}
        }}}}}}' > greeting""",
        f"""npm install --no-audit --no-update-notifier --registry {FILES} greeting >&2
        node -r greeting -e ''""",
    ),
    "apt": (
        r"""mkdir -p -m 755 deb/DEBIAN deb/etc; echo hello > deb/etc/greeting
        printf 'Package: greeting\nVersion: 1\nArchitecture: all\n' > deb/DEBIAN/control
        printf 'Maintainer: none\nDescription: none\n' >> deb/DEBIAN/control
        dpkg-deb --build deb greeting.deb
        { cat deb/DEBIAN/control; echo Filename: greeting.deb; stat -c 'Size: %s' greeting.deb
            echo SHA256: $(sha256sum < greeting.deb | cut -c -64); } > Packages""",
        f"""echo 'deb [trusted=yes] {FILES} ./' | sudo tee /etc/apt/sources.list >&2
        sudo apt-get update >&2; sudo apt-get install -y greeting >&2; cat /etc/greeting""",
    ),
    "git": (
        """git init -q project; cd project; echo hello > greeting; git add .
        git -c user.name=test -c user.email=test@a.test commit -qm first; git update-server-info""",
        f"git clone -q {FILES}/project/.git; cat project/greeting",
    ),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_installs_from_the_mirror(create, internet, tool):
    publish, install = TOOLS[tool]
    sh(f"cd {internet.files}; {publish}")
    sandbox = create(network={"allow_out": ["mirror.corp.test"], "deny_out": [ALL_TRAFFIC]})
    assert sandbox.commands.run(f"set -e; {install}").stdout == "hello\n"
