"""A handshake-protocol MCP server that fails as its arguments specify. It uses no SDK, so that it starts quickly."""

import json
import os
import signal
import subprocess
import sys
import time

NAME = os.environ.get("NAME", "scripted")
READ_ONLY = {"annotations": {"readOnlyHint": True}}
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("do", "run_command", f"only_{NAME}")]
TOOLS += [{"name": "read_state", "inputSchema": {"type": "object"}, "x-unknown": [1]} | READ_ONLY]
if os.environ.get("TOOLS"):
    with open(os.environ["TOOLS"]) as file:
        TOOLS += json.load(file)
received_lines = []


def write_line(text):
    sys.stdout.write(text + "\n")
    sys.stdout.flush()


def send_message(**message):
    write_line(json.dumps({"jsonrpc": "2.0", **message}))


def build_text_result(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def handle_tool_call(request):
    """Perform the `action` argument. Without one, respond with the number of tool calls so far."""
    arguments = request["params"].get("arguments", {})
    request_id = request["id"]
    match arguments.get("action"):
        case "exit":
            os._exit(3)
        case "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            send_message(method="notifications/message", params={"level": "info", "data": "frozen"})
            time.sleep(600)
        case "ignore":
            return write_line(arguments.get("output", ""))
        case "truncate":
            return write_line(f'{{"jsonrpc":"2.0","id":{request_id},"result":{{"content":[')
        case "huge":
            return send_message(result=build_text_result("x" * 50_000_000), id=request_id)
        case "raw":
            return write_line(f'{{"jsonrpc":"2.0","id":{request_id},"x-outer":1,"result":{arguments["result"]}}}')
        case "log":
            write_line("Listening on stdio...")
        case "spawn":
            child = subprocess.Popen(["sleep", "600"])
            return send_message(id=request_id, result=build_text_result([os.getpid(), child.pid]))
        case "history":
            return send_message(id=request_id, result=build_text_result(received_lines))
        case "fail":
            return send_message(id=request_id, result=build_text_result(arguments["error"]) | {"isError": True})
        case "elicit":
            send_message(id=1, method="elicitation/create", params={"message": NAME})
            return send_message(id=request_id, result=build_text_result(json.loads(sys.stdin.readline())))
        case "progress":
            for step in range(arguments["steps"]):
                time.sleep(arguments.get("pause", 0))
                token = request["params"]["_meta"]["progressToken"]
                send_message(method="notifications/progress", params={"progressToken": token, "progress": step})
    result = build_text_result(str(sum('"tools/call"' in line for line in received_lines))) | arguments.get("extra", {})
    return send_message(id=request_id, result=arguments.get("response", result))


def build_page(key, items, cursor):
    start_index = int(cursor or 0)
    page_size = max(2, len(items) // 2)
    return {key: items[start_index : start_index + page_size]} | (
        {"nextCursor": str(start_index + page_size)} if start_index + page_size < len(items) else {}
    )


def build_result(method, params):
    match method:
        case "initialize":
            capabilities = {"tools": {}, "resources": {}, "prompts": {}}
            server_info = {"name": NAME, "version": "1"}
            return {
                "protocolVersion": params["protocolVersion"],
                "capabilities": capabilities,
                "serverInfo": server_info,
            }
        case "ping":
            return {}
        case "tools/list":
            return build_page("tools", TOOLS, params.get("cursor"))
        case "prompts/list":
            return {"prompts": [{"name": "greet"}]}
        case "prompts/get":
            return {"messages": [], "description": f"{params['name']} of {NAME}"}
        case "resources/list":
            return build_page(
                "resources",
                [{"uri": f"{NAME}://{index}", "name": str(index)} for index in range(3)],
                params.get("cursor"),
            )
        case "resources/read" if params["uri"].startswith(NAME):
            ttl_fields = {"ttlMs": 60_000} if "cacheable" in params["uri"] else {}
            return {"contents": [{"uri": params["uri"], "text": f"{NAME} {len(received_lines)}"}]} | ttl_fields
    return None


if __name__ == "__main__":
    for line in sys.stdin:
        received_lines.append(line)
        message = json.loads(line)
        if message.get("method") == "tools/call":
            handle_tool_call(message)
        elif "method" in message and "id" in message:
            result = build_result(message["method"], message.get("params", {}))
            error = {"code": -32601, "message": "Method not found"}
            send_message(id=message["id"], **({"error": error} if result is None else {"result": result}))
