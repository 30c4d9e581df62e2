// npm's oidc-provider on loopback. issuer.py writes the settings and starts it.
import { readFileSync } from "node:fs";

const { library, url, keys, claims, redirect } = JSON.parse(readFileSync(process.argv[2]));
const { default: Provider } = await import(library);

const machine = { grant_types: ["client_credentials"], response_types: [], redirect_uris: [] };
const provider = new Provider(url, {
  jwks: { keys },
  cookies: { keys: ["for tests"] },
  clients: [
    ...Object.keys(claims).map((name) => ({ client_id: name, client_secret: "secret", ...machine })),
    { client_id: "console", client_secret: "secret", redirect_uris: [redirect] },
  ],
  claims: { openid: ["sub"], profile: ["groups", "name"] },
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub, ...claims[sub] }) }),
  extraTokenClaims: (_, token) => claims[token.clientId],
  ttl: { ClientCredentials: (_, token) => claims[token.clientId].lifetime ?? 600 },
  features: {
    clientCredentials: { enabled: true },
    resourceIndicators: { getResourceServerInfo: (_, audience) => ({ audience, scope: "", accessTokenFormat: "jwt" }) },
  },
});
provider.use(async (context, next) => {
  console.log(context.method, context.path);
  await next();
});
provider.listen(new URL(url).port, "127.0.0.1", () => console.log("listening"));
