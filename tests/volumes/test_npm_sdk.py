import subprocess

from tests.e2b.test_npm_sdk import PROJECT

PROGRAM = """
import assert from 'node:assert/strict'
import { Sandbox, Secret, Volume } from 'e2b'

const volume = await Volume.create(process.argv[1])
await volume.writeFile('/in/a', new Blob(['from Node']).stream(), { force: true })
const sandbox = await Sandbox.create({ volumeMounts: { '/data': volume } })
await sandbox.commands.run('rev /data/in/a > /data/in/b')
await sandbox.kill()
assert.deepEqual((await volume.list('/in')).map((entry) => entry.name), ['a', 'b'])
assert.equal(await volume.exists('/absent'), false)
console.log(await volume.readFile('/in/b'))
assert.equal(await Volume.destroy(volume.volumeId), true)

await Secret.create(process.argv[1], 'a value')
assert.equal((await Secret.update(process.argv[1], 'another')).version, 2)
assert.equal(await Secret.destroy(process.argv[1]), true)
"""


def test_volumes_and_secrets_work_from_node(server, name):
    argv = ["node", "--input-type=module", "--eval", PROGRAM, name]
    done = subprocess.run(argv, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, "edoN morf"), done.stderr
