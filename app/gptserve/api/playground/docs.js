// Starts Swagger UI on /docs.

import { storedKey } from "./key.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", followTheme);
followTheme();

// Only the browser knows the server's address, which may have a proxy's prefix.
const servers = [{ url: new URL(".", location).href.slice(0, -1) }];
const description = await (await fetch("openapi.json")).json();

const swagger = SwaggerUIBundle({
  spec: { ...description, servers },
  dom_id: "#swagger",
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null, // By default, it may send the document's address to another host.
  onComplete() {
    if (storedKey()) swagger.preauthorizeApiKey("key", storedKey());
  },
});
