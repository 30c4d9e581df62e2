"""The gateway: proxy, ledger, audit and command line."""
