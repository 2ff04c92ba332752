"""An MCP server over stdio that speaks only version 2026-07-28, and notes in a file how it is ended."""

import json
import signal
import sys
import time
from pathlib import Path

RESULTS = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
    "tools/list": {"tools": [{"name": "find", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "Found 1."}], "structuredContent": {"ids": [417]}},
}
ending = Path(sys.argv[1])
was_called = False

for request in map(json.loads, sys.stdin):
    reply = {"error": {"code": -32601, "message": "Method not found"}}
    if request["method"] in RESULTS:
        reply = {
            "result": {
                "resultType": "complete",
                "ttlMs": 0,
                "cacheScope": "private",
                **RESULTS[request["method"]],
            }
        }
    was_called |= request["method"] == "tools/call"
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)

if was_called:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(ending.write_text("input closed, then SIGTERM") * 0))
    time.sleep(600)
