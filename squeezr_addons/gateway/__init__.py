"""The MCP gateway: several servers behind one endpoint, relayed as raw JSON-RPC so that unknown fields survive."""
