"""Logs the time and then two random values, all the time. Answers with its log."""

import json
import os
import select
import sys
import time
import uuid

log = []
while True:
    log.append((time.time_ns(), os.urandom(16).hex(), uuid.uuid4().hex))
    if select.select([sys.stdin], [], [], 0.005)[0]:
        input()
        log.append((time.time_ns(), os.urandom(16).hex(), uuid.uuid4().hex))
        print(json.dumps(log), flush=True)
