"""A stdio server that starts at once and fails on demand. It notes its id and its child's in the file it is given."""

import json
import os
import signal
import subprocess
import sys
import time

NAMES = ["count", "die", "hang", "secret", "structured", "reject"]

signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
with open(sys.argv[1], "a") as file:
    print(os.getpid(), child.pid, file=file)
print("starting with", os.environ.get("SERVICE_TOKEN"), file=sys.stderr, flush=True)
if "crash" in sys.argv:
    sys.exit("no database")
total = 0
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request or "mute" in sys.argv:
        continue
    method, params = request["method"], request.get("params") or {}
    if method == "initialize":
        about = {"name": "faulty", "version": "1"}
        answer = {"result": {"protocolVersion": params["protocolVersion"], "capabilities": {}, "serverInfo": about}}
    elif method == "tools/list":
        names, more = (NAMES[2:], {}) if params.get("cursor") else (NAMES[:2], {"nextCursor": "2"})
        answer = {"result": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names], **more}}
    elif params["name"] == "die":
        sys.exit("out of memory")
    elif params["name"] == "hang":
        with open(sys.argv[1] + ".hangs", "w"):
            time.sleep(600)
    elif params["name"] == "reject":
        answer = {"error": {"code": -32602, "message": "Not like that"}}
    elif params["name"] == "structured":
        answer = {"result": {"content": [], "structuredContent": {"größe": [1, None]}}}
    else:
        total += 1
        text = str(total) if params["name"] == "count" else json.dumps(dict(os.environ))
        answer = {"result": {"content": [{"type": "text", "text": text}]}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
