// Starts Swagger UI on /docs.

import { storedKey } from "./key.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", followTheme);
followTheme();

const swagger = SwaggerUIBundle({
  url: new URL("openapi.json", location).href,
  dom_id: "#swagger",
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  validatorUrl: null, // By default, it may send the document's address to another host.
  onComplete() {
    if (storedKey()) swagger.preauthorizeApiKey("key", storedKey());
  },
});
