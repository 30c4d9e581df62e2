"""A stand-in for the end user that a request names, which only the holder of the secret can match to them."""

import hmac

from dandyroll_policies.config import Config

_LONGEST_USER = 1024


def pseudonym(config: Config, tenant: str, user: str) -> str | None:
    """Sixteen hex digits, which differ between tenants. None for a tenant that records no pseudonyms."""
    if not (user and tenant in config.tenants and config.tenants[tenant].pseudonyms):
        return None
    message = f"{tenant}\0{user[:_LONGEST_USER]}".encode(errors="surrogatepass")
    return hmac.digest(config.pseudonym_secret.encode(), message, "sha256")[:8].hex()
