from pathlib import Path

from keiki.client.pytest_plugin import forked

START = """
set -e
export PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
initdb --no-sync --auth=trust db
pg_ctl --pgdata=db --log=db.log --options='-k /tmp -c jit=off' start
psql -h 127.0.0.1 postgres -c 'create table users as select generate_series(1, 10000) as id'
setsid --fork python3 app.py &>app.log
until curl -fs 127.0.0.1:8000; do sleep 0.05; done
"""


@forked(template="postgres")
def stack(sandbox):
    """PostgreSQL with 10,000 users, and the app connected to it."""
    sandbox.files.write("app.py", Path(__file__).with_name("app.py").read_text())
    sandbox.commands.run(START)
