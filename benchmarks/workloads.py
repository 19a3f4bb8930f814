"""Real programs for the accuracy benchmark, as shell scripts that each run for a few seconds in a scratch directory."""

import sys
import sysconfig

from harness import PROGRAMS, build_program

_LIBRARY = sysconfig.get_path("stdlib")
_DATABASE = """
import sqlite3
database = sqlite3.connect("test.db")
database.execute("create table item(id integer primary key, body text)")
database.execute("create index by_body on item(body)")
for batch in range(900):
    with database:
        rows = ((str(hash((batch, row))) * 6,) for row in range(100))
        database.executemany("insert into item(body) values (?)", rows)
    if batch % 30 == 0:
        database.execute("select count(distinct substr(body, 1, 6)) from item").fetchone()
"""

# The schedule and the estimator were tuned on these, and never on the others.
TUNED_ON = ("compile", "archive", "redis", "periodic", "sqlite")


def scripts(directory):
    periodic = build_program("periodic", directory)
    (directory / "database.py").write_text(_DATABASE)
    redis = "redis-server --bind 127.0.0.1 --port 16399 --save '' >/dev/null"
    return {
        "compile": f"for i in $(seq 22); do for f in {PROGRAMS}/*.c; do gcc -O2 -pthread $f -o a.out; done; done",
        "archive": "for i in 1 2; do tar czf a.tgz -C /usr include/linux include/c++ include/x86_64-linux-gnu"
        " --ignore-failed-read; mkdir out; tar xzf a.tgz -C out; rm -r out a.tgz; done",
        "redis": f"{redis} & sleep 0.2; redis-benchmark -p 16399 -q -n 60000 -c 8 -t set,get,lpush,lrange_100"
        " >/dev/null; redis-cli -p 16399 shutdown nosave; wait",
        "periodic": f"{periodic} 4000 4",
        "git": f"mkdir repo; cd repo; git init -q; for d in asyncio email encodings unittest xml idlelib; do"
        f" cp -r {_LIBRARY}/$d .; git add -A; git -c user.name=a -c user.email=a@example.com commit -qm $d;"
        " git gc -q; git fsck 2>/dev/null; git grep -c import >/dev/null; done; cd ..; rm -rf repo",
        "sqlite": f"{sys.executable} database.py; rm test.db",
        "python": f"for i in 1 2 3 4 5 6 7 8 9 10; do {sys.executable} -c 'import numpy, pyarrow, asyncio, json;"
        " json.dumps(list(range(500000)))'; done",
    }
