// Written by `squeezr init`. On any trouble the tool's output stays as it is.
import { execFile } from "node:child_process";

const [program, ...args] = HOOK_COMMAND;
const TOOLS = new Set(["bash", "grep", "glob", "read", "webfetch"]);

function ask(event, cwd) {
  return new Promise((resolve) => {
    const options = { cwd, timeout: 30_000, maxBuffer: 32 << 20, windowsHide: true };
    const hook = execFile(program, args, options, (error, reply) => resolve(error ? "" : reply));
    hook.stdin.on("error", () => {});
    hook.stdin.end(JSON.stringify(event));
  });
}

export const Squeezr = async ({ directory }) => ({
  "tool.execute.after": async (call, result) => {
    try {
      if (!TOOLS.has(call.tool)) return;
      const event = { tool: call.tool, args: call.args, output: result.output, exit: result.metadata?.exit };
      const reply = await ask(event, directory);
      if (reply) result.output = JSON.parse(reply).output;
    } catch {}
  },
});
