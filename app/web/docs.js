/** @file The entry point of the API reference: Swagger UI, authorized with the stored API key. */
import { fetchJson } from "./api.js";
import { getAuthorizationHeaders } from "./key.js";

try {
  const spec = await fetchJson("openapi.json");
  const token = getAuthorizationHeaders().Authorization?.replace("Bearer ", "");
  const swaggerUi = SwaggerUIBundle({
    spec,
    dom_id: "#reference",
    validatorUrl: null,
    onComplete: () => token && swaggerUi.preauthorizeApiKey("key", token),
  });
} catch (error) {
  document.body.textContent = error.message;
}
