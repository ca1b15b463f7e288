// Runs inside a JavaScript client, and sends its model requests to the proxy.
//
// The client keeps its own base URLs, from which it derives headers, caching and request options. A request is
// redirected only to the route whose upstream is that request's own origin. Any other request is unchanged.

const { routes, variables } = SQUEEZR_CONFIG;
const MODEL_PATH = /(?:\/messages|\/chat\/completions|\/responses|:(?:streamG|g)enerateContent|\/api\/chat)$/;

function findProxyUrl(input, options) {
  if (input instanceof Request || options?.method?.toUpperCase() !== "POST" || !URL.canParse(input)) return null;
  const url = new URL(input);
  if (!routes[url.origin] || !MODEL_PATH.test(url.pathname)) return null;
  // An AWS signature covers the body, so a rewrite would invalidate it.
  if (new Headers(options.headers).get("authorization")?.startsWith("AWS4-")) return null;
  return routes[url.origin] + url.pathname + url.search;
}

// Resets the variables that load this script, so that the commands which the agent runs do not inherit them.
function restoreVariables() {
  for (const [name, value] of Object.entries(variables)) {
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
}

function redirectFetch(owner) {
  const originalFetch = owner.fetch;
  const fetchThroughProxy = (input, options) => {
    if (MODEL_PATH.test(String(input).split("?")[0])) restoreVariables();
    return originalFetch(findProxyUrl(input, options) ?? input, options);
  };
  owner.fetch = Object.assign(fetchThroughProxy, originalFetch);
}
