// npm's oidc-provider on loopback. issuer.py writes the settings and starts it.
import { readFileSync } from "node:fs";

const { library, url, keys, claims, redirect, way, userinfo } = JSON.parse(readFileSync(process.argv[2]));
const { default: Provider } = await import(library);

const machine = { grant_types: ["client_credentials"], response_types: [], redirect_uris: [] };
const provider = new Provider(url, {
  jwks: { keys },
  cookies: { keys: ["for tests"] },
  clients: [
    ...Object.keys(claims).map((name) => ({ client_id: name, client_secret: "secret", ...machine })),
    { client_id: "console", client_secret: "secret", redirect_uris: [redirect] },
    { client_id: "public", token_endpoint_auth_method: "none", redirect_uris: [redirect] },
  ],
  claims: { openid: ["sub"], profile: ["groups", "name"] },
  conformIdTokenClaims: userinfo,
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
// This library takes a secret either way. Others take only the way that the client was registered with, and no mixture.
provider.Client.prototype.compareClientSecret = function (secret) {
  const { headers, oidc } = Provider.ctx;
  const used = !headers.authorization ? "post" : oidc.body.client_id ? "both" : "basic";
  return secret === this.clientSecret && (this.clientId !== "console" || used === way);
};
provider.listen(new URL(url).port, "127.0.0.1", () => console.log("listening"));
