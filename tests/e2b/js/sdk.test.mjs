// Run by test_npm_sdk.py, which points the SDK at a server.
import assert from 'node:assert/strict'
import { test } from 'node:test'
import { CommandExitError, NotFoundError, Sandbox, TimeoutError } from 'e2b'

const decode = (bytes) => new TextDecoder().decode(bytes)

test('a fork carries files and processes, then diverges', async () => {
  const source = await Sandbox.create({ metadata: { 'a b': 'c&d' } })
  await source.files.write('state', 'before')
  const cat = await source.commands.run('cat state -', { background: true, stdin: true })
  const copies = await source.fork({ count: 2, timeoutMs: 300_000 })
  for (const copy of copies) {
    assert.ok(copy instanceof Sandbox, String(copy))
    const attached = await copy.commands.connect(cat.pid)
    await copy.commands.sendStdin(cat.pid, copy.sandboxId)
    await copy.commands.closeStdin(cat.pid)
    assert.ok((await attached.wait()).stdout.endsWith(copy.sandboxId))
    await copy.files.write('state', 'after')
  }
  await source.commands.closeStdin(cat.pid)
  assert.equal((await cat.wait()).stdout, 'before')
  assert.equal(await source.files.read('state'), 'before')
  const listed = await Sandbox.list({ query: { metadata: { 'a b': 'c&d' } } }).nextItems()
  assert.equal(listed.length, 3)
})

test('files round-trip in every form', async () => {
  const { files } = await Sandbox.create()
  const data = Uint8Array.from({ length: 300_000 }, (_, index) => index * 7)
  for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
    await files.write('d/data', data.buffer, options)
    assert.deepEqual(await files.read('d/data', { format: 'bytes', ...options }), data)
  }
  await files.write([{ path: '/tmp/é; x', data: '' }, { path: 'd/text', data: 'text' }])
  assert.equal(await files.read('/tmp/é; x'), '')
  assert.deepEqual((await files.list('d')).map((entry) => entry.size), [300_000, 4])
  assert.equal(await files.makeDir('d'), false)
  await assert.rejects(files.read('missing'), NotFoundError)

  let report
  const changed = new Promise((resolve) => (report = resolve))
  const watcher = await files.watchDir('d', report)
  await files.remove('d/text')
  const { name, type } = await changed
  assert.deepEqual([name, type], ['text', 'remove'])
  await watcher.stop()
})

test('commands and terminals report their ends', async () => {
  const sandbox = await Sandbox.create()
  await assert.rejects(
    sandbox.commands.run('echo no >&2; exit 3'),
    (error) => error instanceof CommandExitError && error.exitCode === 3 && error.stderr === 'no\n',
  )
  await assert.rejects(sandbox.commands.run('sleep 600', { timeoutMs: 200 }), TimeoutError)

  let shown = ''
  const onData = (bytes) => void (shown += decode(bytes))
  const terminal = await sandbox.pty.create({ cols: 90, rows: 20, onData })
  await sandbox.pty.sendInput(terminal.pid, new TextEncoder().encode('stty size; exit\n'))
  await terminal.wait()
  assert.match(shown, /20 90/)

  const sleeper = await sandbox.commands.run('sleep 600', { background: true })
  await sandbox.kill()
  await assert.rejects(sleeper.wait(), TimeoutError)
  assert.equal(await sandbox.isRunning(), false)
})

test('a sandbox pauses, resumes and becomes a snapshot', async () => {
  const sandbox = await Sandbox.create()
  await sandbox.files.write('state', 'kept')
  assert.equal(await sandbox.pause(), true)
  assert.equal((await sandbox.getInfo()).state, 'paused')
  await sandbox.connect()
  assert.equal(await (await fetch(await sandbox.downloadUrl('state'))).text(), 'kept')
  const { snapshotId } = await sandbox.createSnapshot({ name: 'from-node' })
  assert.equal(await (await Sandbox.create(snapshotId)).files.read('state'), 'kept')
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true)
})
