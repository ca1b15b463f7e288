"""A server on the official SDK, for handshake and stateless clients. Given a port, it serves Streamable HTTP."""

import sys
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel, Field

server = MCPServer("sdk")


class Name(BaseModel):
    name: str


class Order(BaseModel):
    id: int
    note: str


def elicit_name() -> Elicit[Name]:
    return Elicit("Who?", Name)


@server.tool()
def greet_user(user: Annotated[Name, Resolve(elicit_name)], sql: str = "") -> str:
    return f"Hello, {user.name}"


@server.tool()
def list_orders(query: str) -> list[Order]:
    notes = {317: "the parcel was left with a neighbour"}
    return [
        Order(id=order_id, note=notes.get(order_id, f"delivered to depot {order_id % 17} on time"))
        for order_id in range(900)
    ]


@server.tool()
def echo_region(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return region


@server.tool()
async def report_progress(context: Context) -> str:
    await context.report_progress(1, 2)
    await context.notify_tools_changed()
    return "worked"


@server.resource("note://{name}")
def read_note(name: str) -> str:
    return f"note {name}"


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
